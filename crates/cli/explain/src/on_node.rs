//! `nodegate on-node routes`: the half of the comparison that runs in the proxy's pod.
//!
//! The two halves may be of different releases, so both the arguments and the JSON are a format.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use dataplane::installed::{self, InstalledRoute};
use routing::{Frontend, FrontendAddress};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::question::PROTOCOLS;
use crate::routes::MAX_FRONTENDS;

pub(crate) const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Reading {
    version: u32,
    /// One for each argument, in their order.
    pub frontends: Vec<InstalledRoute>,
    /// What is amiss with the tables as a whole.
    pub faults: Vec<String>,
}

/// Reads what this machine's kernel holds for each frontend, and returns it as one line of JSON.
///
/// A frontend is `IP:PORT/PROTOCOL`, with the unspecified address for a NodePort, or a bare ClusterIP.
pub fn routes(words: &[String]) -> Result<String, Error> {
    if words.len() > MAX_FRONTENDS {
        return Err(Error(format!("the limit is {MAX_FRONTENDS} frontends; ask for the rest separately")));
    }
    let parse = |word: &String| {
        frontend(word)
            .ok_or_else(|| Error(format!("{word} is no frontend; write IP:PORT/PROTOCOL, or a ClusterIP")))
    };
    let asked = words.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
    let (frontends, faults) =
        installed::read(&asked).map_err(|error| Error(format!("{error}{}", error.privilege_hint())))?;
    serde_json::to_string(&Reading { version: VERSION, frontends, faults })
        .map_err(|error| Error(error.to_string()))
}

pub(crate) fn word(frontend: Frontend) -> String {
    match frontend {
        Frontend::Port(entrance, protocol, port) => {
            let address: IpAddr = match entrance {
                FrontendAddress::Address(address) => address,
                FrontendAddress::NodePort { is_ipv6: false } => Ipv4Addr::UNSPECIFIED.into(),
                FrontendAddress::NodePort { is_ipv6: true } => Ipv6Addr::UNSPECIFIED.into(),
            };
            format!("{}/{protocol}", SocketAddr::new(address, port))
        }
        Frontend::OtherPorts(address) => address.to_string(),
    }
}

fn frontend(word: &str) -> Option<Frontend> {
    let Some((address, protocol)) = word.split_once('/') else {
        return word.parse().ok().map(Frontend::OtherPorts);
    };
    let address: SocketAddr = address.parse().ok()?;
    let entrance = match address.ip() {
        ip if ip.is_unspecified() => FrontendAddress::NodePort { is_ipv6: ip.is_ipv6() },
        ip => FrontendAddress::Address(ip),
    };
    Some(Frontend::Port(
        entrance,
        PROTOCOLS.into_iter().find(|it| it.to_string() == protocol)?,
        address.port(),
    ))
}
