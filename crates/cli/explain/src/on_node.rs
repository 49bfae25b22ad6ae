//! `nodegate on-node routes`: the half of the kernel comparison that runs in the proxy's pod.
//!
//! The two halves may be of different releases, so the arguments and the JSON must stay compatible.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use dataplane::installed::{self, InstalledRoute};
use dataplane::sets;
use routing::{Frontend, FrontendAddress, Protocol};
use serde::{Deserialize, Serialize};

use crate::routes::{MAX_FRONTENDS, candidates};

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
    let asked =
        arguments.iter().map(|it| parse_argument(it).ok_or_else(|| Error::InvalidFrontend(it.clone())));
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

pub(crate) fn argument(frontend: Frontend) -> String {
    let Frontend::Port(FrontendAddress::NodePort { is_ipv6 }, protocol, port) = frontend else {
        return frontend.to_string();
    };
    let ip: IpAddr = if is_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    format!("{}/{protocol}", SocketAddr::new(ip, port))
}

fn parse_argument(text: &str) -> Option<Frontend> {
    let Some((address, protocol)) = text.split_once('/') else {
        return text.parse().ok().map(Frontend::OtherPorts);
    };
    let address: SocketAddr = address.parse().ok()?;
    let [exact, node_port] =
        candidates(address, Protocol::ALL.into_iter().find(|it| it.to_string() == protocol)?);
    Some(if address.ip().is_unspecified() { node_port } else { exact })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// [`argument`] relies on `Frontend`'s `Display`, so this also guards that against a change of wording.
    #[test]
    fn the_arguments_keep_their_format() {
        for text in [
            "198.19.0.1",
            "198.19.0.1:80/TCP",
            "[2001:db8::1]:53/UDP",
            "0.0.0.0:30000/SCTP",
            "[::]:30000/TCP",
        ] {
            assert_eq!(argument(parse_argument(text).unwrap()), text);
        }
    }
}
