//! Verifies a server's certificate, and explains a refusal.

use std::sync::Arc;

use anyhow::{Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, OtherError, SignatureScheme};
use webpki::Error;

use super::chain::{self, ChainError};
use super::pem::Bundle;
use super::provider::{KEY_TYPES, provider};
use crate::identity::source::Source;

const MAX_NAMES_SHOWN: usize = 20;

/// The TLS settings of a client that verifies with `verifier` and presents `certificate`.
pub fn client_config(
    verifier: Arc<Verifier>,
    certificate: Option<Arc<CertifiedKey>>,
) -> Result<ClientConfig, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(provider().into())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(verifier);
    Ok(match certificate {
        Some(certificate) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(certificate))),
        None => builder.with_no_client_auth(),
    })
}

/// Which servers are trusted.
#[derive(Debug)]
pub enum Verifier {
    /// Every server is.
    Insecure,
    /// Those with a certificate from one of the operating system's CAs.
    SystemRoots(Vec<CertificateDer<'static>>),
    /// Those with a certificate that is in the cluster's CA bundle, or is from a CA in that bundle.
    ClusterCa(Bundle),
}

/// Trusts no server.
impl Default for Verifier {
    fn default() -> Self {
        Self::ClusterCa(Bundle::default())
    }
}

impl Verifier {
    pub fn system_roots() -> Result<Self> {
        let roots = rustls_native_certs::load_native_certs().certs;
        ensure!(
            roots.iter().any(|root| public_key(root).is_ok()),
            "no certificate authority is named and this machine has none; name the cluster's in a kubeconfig"
        );
        Ok(Self::SystemRoots(roots))
    }

    /// Reads the CA bundle that replaces this verifier. If the old bundle had no broken block and the new one has,
    /// the file is probably being written, and that is an error.
    pub fn reload(&self, source: &Source) -> Result<Self> {
        let bundle = Bundle::read(source, matches!(self, Self::ClusterCa(old) if old.is_intact))?;
        ensure!(
            bundle.certificates.iter().any(|certificate| public_key(certificate).is_ok()),
            "{source} holds no usable certificate; it should be the cluster's ca.crt"
        );
        Ok(Self::ClusterCa(bundle))
    }

    /// The SHA-256 of each certificate in the cluster's CA bundle, in hexadecimal.
    pub fn fingerprints(&self) -> Vec<String> {
        let Self::ClusterCa(bundle) = self else { return Vec::new() };
        let fingerprint =
            |der: &[u8]| digest(&SHA256, der).as_ref().iter().map(|it| format!("{it:02x}")).collect();
        bundle.certificates.iter().map(|certificate| fingerprint(certificate)).collect()
    }

    /// Whether every server that `other` accepts is accepted here too.
    pub fn includes(&self, other: &Self) -> bool {
        match (self.certificates(), other.certificates()) {
            (Some(own), Some(others)) => own == others || others.iter().all(|it| own.contains(it)),
            (own, _) => own.is_none(),
        }
    }

    fn certificates(&self) -> Option<&[CertificateDer<'static>]> {
        match self {
            Self::Insecure => None,
            Self::SystemRoots(certificates) | Self::ClusterCa(Bundle { certificates, .. }) => {
                Some(certificates)
            }
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(trusted) = self.certificates() {
            chain::verify(presented, intermediates, trusted, name, now).map_err(|error| match error {
                ChainError::Presented(error) => refusal(format!("its certificate {}", explain(&error))),
                ChainError::Root(error) => {
                    refusal(format!("the CA certificate that signed its certificate {}", explain(&error)))
                }
            })?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = public_key(certificate)?;
        let key = webpki::RawPublicKeyEntity::try_from(&key).map_err(|_| bad_signature())?;
        // In TLS 1.2 a signature scheme does not name the curve, so each of the scheme's algorithms is tried.
        let schemes = provider().signature_verification_algorithms.mapping.iter();
        let mut algorithms = schemes.filter(|(scheme, _)| *scheme == signed.scheme).flat_map(|(_, all)| *all);
        let is_valid = algorithms.any(|it| key.verify_signature(*it, message, signed.signature()).is_ok());
        is_valid.then(HandshakeSignatureValid::assertion).ok_or_else(bad_signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let (key, algorithms) = (public_key(certificate)?, provider().signature_verification_algorithms);
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &algorithms)
            .map_err(|_| bad_signature())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}

/// Parses the certificate as a trust anchor, because that parser accepts X.509 v1 and any extension. A server that
/// is not verified may present either.
fn public_key(certificate: &CertificateDer<'_>) -> Result<SubjectPublicKeyInfoDer<'static>, rustls::Error> {
    let anchor = webpki::anchor_from_trusted_cert(certificate);
    anchor.map(|it| webpki::spki_for_anchor(&it)).map_err(|_| refusal("its certificate is not X.509".into()))
}

fn bad_signature() -> rustls::Error {
    refusal(format!("it did not prove that it holds its certificate's key; that key must be {KEY_TYPES}"))
}

/// A refusal in plain words. rustls's own errors would print algorithm identifiers as lists of bytes.
fn refusal(reason: String) -> rustls::Error {
    let reason: Box<dyn std::error::Error + Send + Sync> = reason.into();
    CertificateError::Other(OtherError(reason.into())).into()
}

fn explain(error: &Error) -> String {
    let date = |time: &UnixTime| {
        let seconds = i64::try_from(time.as_secs()).ok().and_then(|it| Timestamp::from_second(it).ok());
        seconds.unwrap_or(Timestamp::MAX)
    };
    match error {
        Error::CertExpired { not_after, .. } => {
            format!("expired at {}; renew it, or correct this machine's clock", date(not_after))
        }
        Error::CertNotValidYet { not_before, .. } => {
            format!("is not valid before {}; check this machine's clock", date(not_before))
        }
        Error::CertNotValidForName(names) => {
            let (wanted, mut shown) = (names.expected.to_str(), names.presented.clone());
            shown.truncate(MAX_NAMES_SHOWN);
            match shown.join(", ").as_str() {
                "" => format!("is not valid for {wanted}, nor for any name; issue it with a subjectAltName"),
                shown => format!(
                    "is not valid for {wanted}, only for {shown}; use one of those names, or set tls-server-name \
                     to one"
                ),
            }
        }
        Error::UnknownIssuer
        | Error::InvalidSignatureForPublicKey
        | Error::UnsupportedSignatureAlgorithmForPublicKeyContext(_) => format!(
            "is not from an authority that we trust, so check certificate-authority; an authority's key must be \
             {KEY_TYPES}"
        ),
        Error::UnsupportedSignatureAlgorithmContext(_) => {
            "is signed in a way that is not accepted, such as SHA-1; have it signed with SHA-256, SHA-384 or SHA-512"
                .to_owned()
        }
        Error::RequiredEkuNotFoundContext(_) | Error::EmptyEkuExtension => {
            "is not meant for servers; add serverAuth to its extended key usage".to_owned()
        }
        Error::EndEntityUsedAsCa => {
            "is invalid, because a certificate without CA:TRUE is used to sign; have a CA sign".to_owned()
        }
        Error::NameConstraintViolation => {
            "has a name outside the name constraints of its CA; issue it within them".to_owned()
        }
        Error::PathLenConstraintViolated => {
            "has a longer chain than the pathlen of a CA allows; issue it from a CA nearer the root".to_owned()
        }
        Error::UnsupportedCertVersion => "is X.509 v1, and so has no names; issue it with a subjectAltName".into(),
        Error::UnsupportedCriticalExtension => {
            "or an intermediate has an unsupported critical extension, such as requireExplicitPolicy; issue it without".to_owned()
        }
        // The remaining errors contain no raw bytes, so they can be shown as they are.
        other => format!("is malformed ({other}); issue it again"),
    }
}
