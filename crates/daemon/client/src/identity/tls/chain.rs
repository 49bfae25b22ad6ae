//! Verifies a server's certificate by Go's rules. webpki makes every check; this file decides what it is shown.
//!
//! | Certificate | webpki alone | Go, and we |
//! |---|---|---|
//! | The server's is itself among the trusted ones | Looks for its issuer | Checks its dates, usage and name |
//! | The server's has `CA:TRUE` | Refuses it | Ignores the flag |
//! | Its extended key usage is "any" | Refuses it | Accepts it |
//! | A trusted one has expired, or is no authority | Accepts what it signed | Refuses that |

use std::cell::Cell;

use rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, ServerName, SignatureVerificationAlgorithm,
    UnixTime,
};
use webpki::{EndEntityCert, Error, ExtendedKeyUsageValidator, KeyPurposeIdIter, KeyUsage, VerifiedPath};

const ANY_USAGE: &[usize] = &[2, 5, 29, 37, 0];
/// The identifier of the basicConstraints extension, in DER.
const BASIC_CONSTRAINTS: &[u8] = &[0x06, 0x03, 0x55, 0x1d, 0x13];

/// Why a server's certificate is refused.
pub enum Fault {
    /// It, or an intermediate that came with it, is at fault.
    Presented(Error),
    /// The trusted certificate that it leads to may not vouch for it.
    Authority(Error),
}

pub fn verify(
    presented: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
    trusted: &[CertificateDer<'_>],
    name: &ServerName<'_>,
    now: UnixTime,
) -> Result<(), Fault> {
    let shown = without_ca_flag(presented);
    let leaf = EndEntityCert::try_from(&shown).map_err(Fault::Presented)?;
    if trusted.contains(presented) {
        check_alone(&shown, now).map_err(Fault::Presented)?;
    } else {
        let anchor = |certificate| Some((certificate, webpki::anchor_from_trusted_cert(certificate).ok()?));
        let (authorities, anchors): (Vec<_>, Vec<_>) = trusted.iter().filter_map(anchor).unzip();
        let unfit = Cell::new(None);
        let check_anchor = |path: &VerifiedPath<'_>| {
            let index = anchors.iter().position(|anchor| std::ptr::eq(anchor, path.anchor()));
            check_authority(authorities[index.ok_or(Error::UnknownIssuer)?], now)
                .inspect_err(|error| unfit.set(Some(error.clone())))
        };
        let all = super::provider().signature_verification_algorithms.all.iter();
        let algorithms: Vec<_> =
            all.map(|inner| AsSigned { inner: *inner, shown: &shown, presented }).collect();
        let algorithms: Vec<_> =
            algorithms.iter().map(|it| it as &dyn SignatureVerificationAlgorithm).collect();
        leaf.verify_for_usage(
            &algorithms,
            &anchors,
            intermediates,
            now,
            ServerUsage,
            None,
            Some(&check_anchor),
        )
        .map_err(|error| unfit.take().map_or(Fault::Presented(error), Fault::Authority))?;
    }
    leaf.verify_is_valid_for_subject_name(name).map_err(Fault::Presented)
}

/// Checks the dates, the absence of `CA:TRUE` and the usage, as webpki does before it looks for an issuer.
fn check_alone(certificate: &CertificateDer<'_>, now: UnixTime) -> Result<(), Error> {
    match EndEntityCert::try_from(certificate)?.verify_for_usage(&[], &[], &[], now, ServerUsage, None, None)
    {
        Ok(_) | Err(Error::UnknownIssuer) => Ok(()),
        Err(error) => Err(error),
    }
}

fn check_authority(certificate: &CertificateDer<'_>, now: UnixTime) -> Result<(), Error> {
    match check_alone(certificate, now) {
        Err(Error::CaUsedAsEndEntity) => check_alone(&without_ca_flag(certificate), now),
        // webpki reads these only as anchors. X.509 v1 has no flag to set.
        Err(Error::UnsupportedCertVersion | Error::UnsupportedCriticalExtension) => Ok(()),
        Ok(()) => Err(Error::EndEntityUsedAsCa),
        Err(error) => Err(error),
    }
}

/// A copy in which one byte differs, so that `CA:TRUE` reads `CA:FALSE`. Should the same bytes occur earlier by
/// design, the flag stays, and webpki refuses the certificate.
fn without_ca_flag(certificate: &[u8]) -> CertificateDer<'static> {
    let mut copy = certificate.to_vec();
    let after_flag = (0..certificate.len()).find_map(|start| {
        match certificate[start..].strip_prefix(BASIC_CONSTRAINTS)? {
            // An optional `critical`, then an octet string around a sequence that starts with TRUE.
            [1, 1, _, 4, _, 0x30, _, 1, 1, 0xff, rest @ ..] | [4, _, 0x30, _, 1, 1, 0xff, rest @ ..] => {
                Some(certificate.len() - rest.len())
            }
            _ => None,
        }
    });
    if let Some(index) = after_flag {
        copy[index - 1] = 0;
    }
    copy.into()
}

/// Checks the signature of the copy that webpki was shown against the bytes that the server presented.
#[derive(Debug)]
struct AsSigned<'a> {
    inner: &'static dyn SignatureVerificationAlgorithm,
    shown: &'a [u8],
    presented: &'a [u8],
}

impl SignatureVerificationAlgorithm for AsSigned<'_> {
    fn verify_signature(&self, key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        // An intermediate's message lies outside the copy, and is taken as it is.
        let start = message.as_ptr().addr().checked_sub(self.shown.as_ptr().addr());
        let original = start.and_then(|start| self.presented.get(start..)?.get(..message.len()));
        self.inner.verify_signature(key, original.unwrap_or(message), signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.inner.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.inner.signature_alg_id()
    }
}

struct ServerUsage;

impl ExtendedKeyUsageValidator for ServerUsage {
    fn validate(&self, usages: KeyPurposeIdIter<'_, '_>) -> Result<(), Error> {
        match KeyUsage::server_auth().validate(usages) {
            Err(Error::RequiredEkuNotFoundContext(found))
                if found.present.iter().any(|it| it == ANY_USAGE) =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    }
}
