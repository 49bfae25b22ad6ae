//! TLS as Go's clients do it: verifying servers, and presenting a client certificate.

mod chain;
mod extensions;
mod p521;
mod pem;
mod provider;
mod verifier;

pub use pem::read_certificate;
pub use verifier::{Verifier, client_config};
