//! `nodegate on-node routes`: the half of the kernel comparison that runs in the proxy's pod.
//!
//! The two halves may be of different releases, so the arguments and the JSON must stay compatible.

use dataplane::installed::{self, InstalledRoute};
use dataplane::sets;
use routing::Frontend;
use serde::{Deserialize, Serialize};

use crate::routes::MAX_FRONTENDS;

pub(crate) const VERSION: u32 = 1;

/// The part of the output that every version has.
#[derive(Deserialize)]
pub(crate) struct Header {
    pub version: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Reading {
    version: u32,
    /// One for each argument, in their order.
    pub frontends: Vec<InstalledRoute>,
    /// The faults that concern a whole table.
    pub faults: Vec<String>,
}

/// Why the routes could not be read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("the limit is {MAX_FRONTENDS} frontends; ask for the rest separately")]
    TooManyFrontends,
    #[error("{} is no frontend; write IP:PORT/PROTOCOL, or a ClusterIP", terminal::printable(.0))]
    InvalidFrontend(String),
    #[error("{}{}", .0, .0.privilege_hint())]
    Kernel(#[from] netfilter::Error),
}

/// Reads the route that is installed on this machine for each frontend, and returns them as one line of JSON.
///
/// A frontend is `IP:PORT/PROTOCOL`, with the unspecified address for a NodePort, or a bare ClusterIP.
pub fn routes(arguments: &[String]) -> Result<String, Error> {
    if arguments.len() > MAX_FRONTENDS {
        return Err(Error::TooManyFrontends);
    }
    let asked = arguments
        .iter()
        .map(|it| Frontend::from_notation(it).ok_or_else(|| Error::InvalidFrontend(it.clone())));
    let asked = asked.collect::<Result<Vec<_>, _>>()?;
    let (frontends, mut faults) = installed::read(&asked)?;
    let families = netfilter::Family::ALL
        .into_iter()
        .filter(|family| asked.iter().any(|it| sets::family(*it) == *family));
    let switched_off = families.filter_map(host::sysctls::forwarding_switched_off);
    faults.extend(
        switched_off.map(|sysctl| format!("{sysctl} is off, so no packet is forwarded to or from a pod")),
    );
    Ok(serde_json::json!(Reading { version: VERSION, frontends, faults }).to_string())
}
