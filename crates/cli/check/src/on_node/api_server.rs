//! Finds out whether a daemon on this node could start from some API servers.

use std::time::Duration;

use anyhow::{Result, anyhow};
use client::{Failure, Identity, Session};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Fails unless each server answers, with a certificate of the authority in this PEM text. No credentials are sent.
pub fn reach_api_servers(servers: &[String], authority: &str) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    for server in servers {
        let (session, request) =
            (Session::new(Identity::anonymous(server, authority)?)?, http::Request::get("/version"));
        match runtime.block_on(session.send(&request.body(Default::default())?, TIMEOUT)) {
            // Many clusters answer nothing without credentials.
            Ok(_) | Err(Failure::Refused { code: 401 | 403 | 429, .. }) => {}
            Err(cause) => {
                return Err(anyhow!("{server} is no API server of this cluster from there: {cause}"));
            }
        }
    }
    Ok(())
}
