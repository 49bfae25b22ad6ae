//! Decides whether a server is who it should be, and says why not.

use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, OtherError, SignatureScheme};
use webpki::Error;

use super::chain::{self, Fault};
use super::pem::{self, Bundle};
use super::provider;
use crate::identity::profile::Source;

const MAX_NAMES_SHOWN: usize = 20;
const KINDS_OF_KEY: &str = "RSA of 2048 to 8192 bits, P-256, P-384, P-521 or Ed25519";

#[derive(Debug)]
pub enum Trust {
    /// Every server is believed.
    Anyone,
    /// The machine's own roots.
    Machine(Vec<CertificateDer<'static>>),
    /// The cluster's own authorities, or its servers' very certificates.
    Cluster { certificates: Vec<CertificateDer<'static>>, is_damaged: bool },
}

impl Trust {
    pub fn nobody() -> Self {
        Self::Cluster { certificates: Vec::new(), is_damaged: true }
    }

    pub fn machine() -> Result<Self, String> {
        let roots = rustls_native_certs::load_native_certs().certs;
        match roots.iter().any(|root| public_key(root).is_ok()) {
            true => Ok(Self::Machine(roots)),
            false => Err(
                "no certificate authority is named and this machine has none; name the cluster's in a kubeconfig"
                    .to_owned(),
            ),
        }
    }

    /// Reads what is to replace this. A bundle that was whole and no longer is counts as half-written.
    pub fn reread(&self, source: &Source) -> Result<Self, String> {
        let Bundle { certificates, is_damaged } = Bundle::read(source)?;
        if is_damaged && matches!(self, Self::Cluster { is_damaged: false, .. }) {
            return Err(pem::not_whole(source));
        }
        if !certificates.iter().any(|certificate| public_key(certificate).is_ok()) {
            return Err(format!("{source} holds no usable certificate; it should be the cluster's ca.crt"));
        }
        Ok(Self::Cluster { certificates, is_damaged })
    }

    /// The SHA-256 of each of the cluster's own certificates, in hexadecimal.
    pub fn fingerprints(&self) -> Vec<String> {
        let Self::Cluster { certificates, .. } = self else { return Vec::new() };
        let fingerprint =
            |der: &[u8]| digest(&SHA256, der).as_ref().iter().map(|it| format!("{it:02x}")).collect();
        certificates.iter().map(|certificate| fingerprint(certificate)).collect()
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
            Self::Anyone => None,
            Self::Machine(certificates) | Self::Cluster { certificates, .. } => Some(certificates),
        }
    }
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(trusted) = self.certificates() {
            chain::verify(presented, intermediates, trusted, name, now).map_err(|fault| match fault {
                Fault::Presented(error) => refusal(format!("its certificate {}", explain(&error))),
                Fault::Authority(error) => {
                    refusal(format!("the trusted certificate that signed the server's {}", explain(&error)))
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
        let key = webpki::RawPublicKeyEntity::try_from(&key).map_err(|_| unproven())?;
        // In TLS 1.2 a scheme does not fix the curve.
        let schemes = provider().signature_verification_algorithms.mapping.iter();
        let mut algorithms = schemes.filter(|(scheme, _)| *scheme == signed.scheme).flat_map(|(_, all)| *all);
        let is_valid = algorithms.any(|it| key.verify_signature(*it, message, signed.signature()).is_ok());
        is_valid.then(HandshakeSignatureValid::assertion).ok_or_else(unproven)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let (key, algorithms) = (public_key(certificate)?, provider().signature_verification_algorithms);
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &algorithms)
            .map_err(|_| unproven())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}

/// Reads it as an anchor, since a server that is not verified may present X.509 v1 or any extension.
fn public_key(certificate: &CertificateDer<'_>) -> Result<SubjectPublicKeyInfoDer<'static>, rustls::Error> {
    let anchor = webpki::anchor_from_trusted_cert(certificate);
    anchor.map(|it| webpki::spki_for_anchor(&it)).map_err(|_| refusal("its certificate is not X.509".into()))
}

fn unproven() -> rustls::Error {
    refusal(format!("it did not prove that it holds its certificate's key; that key must be {KINDS_OF_KEY}"))
}

/// rustls's own errors print algorithms as lists of bytes, so ours travel as text.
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
             {KINDS_OF_KEY}"
        ),
        Error::UnsupportedSignatureAlgorithmContext(_) => {
            "is signed in a way that is not accepted, such as SHA-1; have it signed with SHA-256, SHA-384 or SHA-512"
                .to_owned()
        }
        Error::RequiredEkuNotFoundContext(_) | Error::EmptyEkuExtension => {
            "is not meant for servers; add serverAuth to its extended key usage".to_owned()
        }
        Error::EndEntityUsedAsCa => {
            "is unfit, since a certificate without CA:TRUE is used to sign; have an authority sign".to_owned()
        }
        Error::NameConstraintViolation => {
            "has a name that its authority may not vouch for; issue it within the name constraints".to_owned()
        }
        Error::PathLenConstraintViolated => {
            "comes through more authorities than one of them allows; issue it from a higher one".to_owned()
        }
        Error::UnsupportedCertVersion => "is X.509 v1, and so has no names; issue it with a subjectAltName".into(),
        Error::UnsupportedCriticalExtension => {
            "has a critical extension that is not understood; issue it without".to_owned()
        }
        // The other kinds hold no bytes.
        other => format!("is malformed ({other}); issue it again"),
    }
}
