//! The protocol between an agent and a server: JSON over HTTP/2 and TLS, with the agent's token as the bearer token.
//!
//! A refusal's body is an [`StsError`](crate::credentials::StsError). A change that an older peer could not ignore
//! needs new paths.

use serde::{Deserialize, Serialize};

use crate::credentials::Urgency;
use crate::pod::PodRef;

/// A GET succeeds if the server is ready and accepts the token.
pub const READY_PATH: &str = "/v1/ready";
/// A POST of [`CredentialsRequest`] gives credentials.
pub const CREDENTIALS_PATH: &str = "/v1/credentials";
pub const MAX_BODY_LEN: usize = 32 << 10;
pub const ALPN: &[u8] = b"h2";

#[derive(Serialize, Deserialize)]
pub struct CredentialsRequest {
    pub pod: PodRef,
    /// The ARN that the agent expects. The server chooses the role itself, and refuses if it differs.
    pub role: String,
    pub urgency: Urgency,
}
