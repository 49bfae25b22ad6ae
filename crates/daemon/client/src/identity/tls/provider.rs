//! The cryptographic algorithms that are offered and accepted.

use rustls::crypto::{CryptoProvider, aws_lc_rs};

use super::p521;

/// The key types that AWS-LC supports, for messages.
pub const KEY_TYPES: &str = "RSA of 2048 to 8192 bits, P-256, P-384, P-521 or Ed25519";

pub fn provider() -> CryptoProvider {
    let mut provider = aws_lc_rs::default_provider();
    provider.kx_groups.push(&p521::Group);
    provider
}
