//! Verifies a server's certificate chain by Go's rules.
//!
//! webpki does the checking. Where it is stricter than Go, it is given a copy of the certificate with a flag
//! cleared, and signatures are still checked against the original bytes.
//!
//! | Case | webpki alone | Go, and this file |
//! |---|---|---|
//! | The server's certificate is itself in the CA bundle | Looks for its issuer | Checks its dates, usage and name |
//! | The server's certificate has `CA:TRUE` | Refuses it | Ignores the flag |
//! | The extended key usage is "any" | Refuses it | Accepts it |
//! | A policy extension is critical | Refuses it | Accepts it |
//! | The name is a wildcard such as `*.example` | Ignores the name | Matches it |
//! | A CA has an RSA key of 1024 to 2047 bits | Refuses what it signed | Accepts what it signed |
//! | A trusted certificate has expired, or is no CA | Accepts what it signed | Refuses what it signed |

use std::cell::Cell;

use aws_lc_rs::signature::{self, UnparsedPublicKey};
use rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, ServerName, SignatureVerificationAlgorithm,
    UnixTime, alg_id,
};
use webpki::{EndEntityCert, Error, ExtendedKeyUsageValidator, KeyPurposeIdIter, KeyUsage, VerifiedPath};

use super::extensions::{has_wildcard_for, without_ca_flag, without_critical_policies};
use super::provider::provider;

const ANY_EXTENDED_KEY_USAGE: &[usize] = &[2, 5, 29, 37, 0];

/// Why a server's certificate is refused.
pub enum ChainError {
    /// The server's certificate, or an intermediate that it sent, is invalid.
    Presented(Error),
    /// The chain ends in a trusted certificate that is not valid as a CA.
    Root(Error),
}

pub fn verify(
    presented: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
    trusted: &[CertificateDer<'_>],
    name: &ServerName<'_>,
    now: UnixTime,
) -> Result<(), ChainError> {
    let originals: Vec<_> = std::iter::once(presented).chain(intermediates).collect();
    let mut copies: Vec<_> =
        originals.iter().map(|certificate| without_critical_policies(certificate)).collect();
    copies[0] = without_ca_flag(&copies[0]);
    let leaf = EndEntityCert::try_from(&copies[0]).map_err(ChainError::Presented)?;
    if trusted.contains(presented) {
        check_without_issuer(&copies[0], now).map_err(ChainError::Presented)?;
    } else {
        let anchor = |certificate| Some((certificate, webpki::anchor_from_trusted_cert(certificate).ok()?));
        let (roots, anchors): (Vec<_>, Vec<_>) = trusted.iter().filter_map(anchor).unzip();
        let root_error = Cell::new(None);
        let check_path = |path: &VerifiedPath<'_>| {
            let index = anchors.element_offset(path.anchor()).ok_or(Error::UnknownIssuer)?;
            check_root(roots[index], now).inspect_err(|error| root_error.set(Some(error.clone())))
        };
        let all = provider().signature_verification_algorithms.all.iter();
        let algorithms: Vec<_> =
            all.map(|&inner| OverOriginal { inner, copies: &copies, originals: &originals }).collect();
        let algorithms: Vec<_> =
            algorithms.iter().map(|it| it as &dyn SignatureVerificationAlgorithm).collect();
        leaf.verify_for_usage(&algorithms, &anchors, &copies[1..], now, ServerUsage, None, Some(&check_path))
            .map_err(|error| root_error.take().map_or(ChainError::Presented(error), ChainError::Root))?;
    }
    match name {
        ServerName::DnsName(host) if has_wildcard_for(presented, host.as_ref()) => Ok(()),
        _ => leaf.verify_is_valid_for_subject_name(name).map_err(ChainError::Presented),
    }
}

/// Runs the checks that webpki makes before it looks for an issuer: dates, key usage, and the absence of `CA:TRUE`.
fn check_without_issuer(certificate: &CertificateDer<'_>, now: UnixTime) -> Result<(), Error> {
    match EndEntityCert::try_from(certificate)?.verify_for_usage(&[], &[], &[], now, ServerUsage, None, None)
    {
        Ok(_) | Err(Error::UnknownIssuer) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Checks that a trusted certificate is a CA, is in date, and may issue certificates for servers.
fn check_root(certificate: &CertificateDer<'_>, now: UnixTime) -> Result<(), Error> {
    let certificate = without_critical_policies(certificate);
    match check_without_issuer(&certificate, now) {
        Err(Error::CaUsedAsEndEntity) => check_without_issuer(&without_ca_flag(&certificate), now),
        // webpki can parse these only as trust anchors, so nothing more is checked. X.509 v1 has no CA flag.
        Err(Error::UnsupportedCertVersion | Error::UnsupportedCriticalExtension) => Ok(()),
        Ok(()) => Err(Error::EndEntityUsedAsCa),
        Err(error) => Err(error),
    }
}

/// A signature algorithm that is given part of a modified copy, and verifies the same part of the original.
#[derive(Debug)]
struct OverOriginal<'a> {
    inner: &'static dyn SignatureVerificationAlgorithm,
    copies: &'a [CertificateDer<'a>],
    originals: &'a [&'a CertificateDer<'a>],
}

impl SignatureVerificationAlgorithm for OverOriginal<'_> {
    fn verify_signature(&self, key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        let signed = self.copies.iter().zip(self.originals).find_map(|(copy, original)| {
            original.get(copy.element_offset(message.first()?)?..)?.get(..message.len())
        });
        let signed = signed.ok_or(InvalidSignature)?;
        // AWS-LC accepts keys from 1024 bits, as Go does, only with these two RSA algorithms.
        let rsa = match self.signature_alg_id() {
            alg_id::RSA_PKCS1_SHA256 => &signature::RSA_PKCS1_1024_8192_SHA256_FOR_LEGACY_USE_ONLY,
            alg_id::RSA_PKCS1_SHA512 => &signature::RSA_PKCS1_1024_8192_SHA512_FOR_LEGACY_USE_ONLY,
            _ => return self.inner.verify_signature(key, signed, signature),
        };
        UnparsedPublicKey::new(rsa, key).verify(signed, signature).map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.inner.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.inner.signature_alg_id()
    }
}

/// Accepts the extended key usages "server authentication" and "any".
struct ServerUsage;

impl ExtendedKeyUsageValidator for ServerUsage {
    fn validate(&self, usages: KeyPurposeIdIter<'_, '_>) -> Result<(), Error> {
        let is_any = |usage: &Vec<usize>| usage == ANY_EXTENDED_KEY_USAGE;
        match KeyUsage::server_auth().validate(usages) {
            Err(Error::RequiredEkuNotFoundContext(found)) if found.present.iter().any(is_any) => Ok(()),
            result => result,
        }
    }
}
