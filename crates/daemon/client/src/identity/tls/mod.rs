//! Whom to trust, and how to prove who we are, in TLS.

mod chain;
mod p521;
mod pem;
mod trust;

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, InconsistentKeys};

pub use trust::Trust;

use super::profile::Source;

fn provider() -> CryptoProvider {
    let mut provider = aws_lc_rs::default_provider();
    provider.kx_groups.push(&p521::Group);
    provider
}

pub fn client_config(
    trust: Arc<Trust>,
    certificate: Option<Arc<CertifiedKey>>,
) -> Result<ClientConfig, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(provider().into())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(trust);
    Ok(match certificate {
        Some(certificate) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(certificate))),
        None => builder.with_no_client_auth(),
    })
}

pub fn read_certificate(chain: &Source, key: &Source) -> Result<Arc<CertifiedKey>, String> {
    // Like Go, judge the format by the content: tools disagree about the label.
    let der = pem::private_key(&key.read()?).and_then(|der| PrivateKeyDer::try_from(der).ok());
    let signer = der.and_then(|der| aws_lc_rs::sign::any_supported_type(&der).ok()).ok_or_else(|| {
        format!(
            "{key} is not a usable key; it should be unencrypted PEM, and RSA of 2048 to 8192 bits, P-256, P-384, \
             P-521 or Ed25519"
        )
    })?;
    let certificate = CertifiedKey::new(pem::Bundle::read(chain)?.certificates, signer);
    // Any other error means that the check cannot be made, as with an X.509 v1 certificate.
    if certificate.keys_match() == Err(InconsistentKeys::KeyMismatch.into()) {
        return Err(format!("{key} is not the key of {chain}; replace the two together"));
    }
    Ok(Arc::new(certificate))
}
