//! Asks a server whether it is ready, and judges the answer.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::transport::Request;
use crate::{Client, Connection, Failure};

/// A server that cannot reach etcd takes longer than this to say so.
const PROBE_LIMIT: Duration = Duration::from_secs(3);

pub struct Prober {
    client: Client,
    /// Whether this cluster answers our probes. If so, a server that rebuffs one is still starting, or
    /// lacks a key that the others have. If not, a rebuff is the only sign of life to be had.
    expects_answers: AtomicBool,
}

impl Prober {
    pub fn new(client: &Client) -> Self {
        Self { client: client.clone(), expects_answers: client.0.identity.keyring.has_credentials().into() }
    }

    /// If the server is fit for use, returns the pause that it wants before the next request.
    pub async fn ask(&self, connection: &Connection) -> Result<Duration, Failure> {
        let Err(failure) = self.client.fetch(connection, &Request::get("/readyz"), PROBE_LIMIT).await else {
            self.expects_answers.store(true, Ordering::Relaxed);
            return Ok(Duration::ZERO);
        };
        let is_alive = match failure.code() {
            // Each server decides for itself whether it admits anonymous requests.
            Some(401) if !self.client.0.identity.keyring.has_credentials() => true,
            Some(401 | 403) => !self.expects_answers.load(Ordering::Relaxed),
            Some(404 | 429) => true,
            _ => matches!(failure, Failure::Credentials(_)),
        };
        if is_alive { Ok(failure.retry_after()) } else { Err(failure) }
    }

    /// Takes a rebuff for a sign of life, until some server answers a probe again.
    pub fn put_up_with_rebuffs(&self) {
        self.expects_answers.store(false, Ordering::Relaxed);
    }
}

/// Whether the server would not tell us how it is.
pub fn is_rebuff(failure: &Failure) -> bool {
    matches!(failure.code(), Some(401 | 403))
}
