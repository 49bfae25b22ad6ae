//! Sends readiness probes, and decides from the response whether a server can be used.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::transport::Request;
use crate::{Client, Connection, Failure};

/// A server that cannot reach etcd takes longer than this to respond, and so fails the probe by timing out.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Prober {
    client: Client,
    /// Whether this identity is expected to have access to `/readyz`. If so, a 401 or 403 means that the server is
    /// still starting, or lacks a token signing key that the others have. If not, a 401 or 403 is the best
    /// available sign that the server is up.
    expects_access: AtomicBool,
}

impl Prober {
    pub fn new(client: &Client) -> Self {
        Self {
            client: client.clone(),
            expects_access: client.0.identity.credentials.has_credentials().into(),
        }
    }

    /// If the server can be used, returns its `Retry-After`, which is usually zero.
    pub async fn probe(&self, connection: &Connection) -> Result<Duration, Failure> {
        let Err(failure) = self.client.fetch(connection, &Request::get("/readyz"), PROBE_TIMEOUT).await
        else {
            self.expects_access.store(true, Ordering::Relaxed);
            return Ok(Duration::ZERO);
        };
        let is_alive = match failure.code() {
            // Anonymous access is set on each server, so one server's 401 says nothing about its health.
            Some(401) if !self.client.0.identity.credentials.has_credentials() => true,
            Some(401 | 403) => !self.expects_access.load(Ordering::Relaxed),
            Some(404 | 429) => true,
            _ => matches!(failure, Failure::Credentials(_)),
        };
        if is_alive { Ok(failure.retry_after()) } else { Err(failure) }
    }

    /// Treats 401 and 403 as healthy, until a probe succeeds again.
    pub fn tolerate_auth_errors(&self) {
        self.expects_access.store(false, Ordering::Relaxed);
    }
}

/// Whether the server refused the probe's credentials, and so did not report its readiness.
pub fn is_auth_error(failure: &Failure) -> bool {
    matches!(failure.code(), Some(401 | 403))
}
