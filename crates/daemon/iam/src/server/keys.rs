//! The server's TLS keys, which exist only in its memory.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use iam_config::SERVER_NAME;
use rcgen::{CertificateParams, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;

use crate::Error;
use crate::remote::wire::ALPN;

/// A certificate outlasts two of the longest rotations by days, in which no API server needs to answer.
const VALIDITY: Duration = Duration::from_hours(7 * 24);
/// A certificate is dated back by this much, for agents whose clocks are behind.
const CLOCK_SKEW: Duration = Duration::from_hours(1);

/// A key with its self-signed certificate.
pub struct Key {
    pub config: Arc<ServerConfig>,
    /// As DER in Base64.
    pub certificate: String,
    /// In seconds since 1970.
    pub expires: i64,
}

impl Key {
    pub fn generate() -> Result<Self, Error> {
        Self::try_generate().map_err(Error::Certificate)
    }

    fn try_generate() -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let (key, mut parameters) = (KeyPair::generate()?, CertificateParams::new([SERVER_NAME.to_owned()])?);
        let now = SystemTime::now();
        (parameters.not_before, parameters.not_after) = ((now - CLOCK_SKEW).into(), (now + VALIDITY).into());
        let certificate = parameters.self_signed(&key)?.der().clone();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?;
        let secret = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let mut config = builder.with_no_client_auth().with_single_cert(vec![certificate.clone()], secret)?;
        (config.alpn_protocols, config.send_tls13_tickets) = (vec![ALPN.to_vec()], 0);
        let expires = parameters.not_after.unix_timestamp();
        Ok(Self { config: config.into(), certificate: BASE64_STANDARD.encode(certificate), expires })
    }
}
