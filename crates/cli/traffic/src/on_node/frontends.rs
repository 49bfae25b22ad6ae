//! Tells which connections belong to one Service.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use dataplane::sets;
use netfilter::Protocol;
use netfilter::conntrack::Flow;
use netfilter::conntrack_events::{Change, Events};
use netfilter::nft::Connection;
use netfilter::route::LocalAddresses;
use routing::Frontend;

/// The most frontends that the kernel's filter of events can hold.
const MAX_FRONTENDS: usize = 128;

/// Reads an argument.
pub fn parse(text: &str) -> Result<Frontend> {
    Frontend::from_notation(text).context("write IP:PORT/PROTOCOL")
}

/// Those of some frontends that the node's rules give to a Service. Another may have won an external address.
pub struct Frontends {
    pub own: Vec<Frontend>,
    node_addresses: Vec<IpAddr>,
}

impl Frontends {
    pub fn read(connection: &mut Connection, service: &str, claimed: &[Frontend]) -> Result<Self> {
        let mut own = Vec::new();
        for &frontend in claimed {
            let owner = dataplane::trace::service(connection, frontend)?;
            own.extend((owner.as_deref() == Some(service)).then_some(frontend));
        }
        Ok(Self { own, node_addresses: LocalAddresses::open()?.current()? })
    }

    /// Whether the flow is a connection to the Service. One to a NodePort must have been translated, since NodePorts may
    /// not answer on every address of the node.
    pub fn has_flow(&self, flow: &Flow) -> bool {
        let is_untranslated = flow.server == flow.destination;
        let is_own_address =
            sets::candidates(flow.protocol, flow.destination).is_some_and(|[it, _]| self.own.contains(&it));
        is_own_address || !is_untranslated && self.contains(flow.protocol, flow.destination)
    }

    pub fn contains(&self, protocol: Protocol, destination: SocketAddr) -> bool {
        let Some([address, node_port]) = sets::candidates(protocol, destination) else { return false };
        let is_on_node = destination.ip().is_loopback() || self.node_addresses.contains(&destination.ip());
        self.own.contains(&address) || is_on_node && self.own.contains(&node_port)
    }
}

/// Subscribes to conntrack's events about these frontends.
pub fn subscribe(changes: &[Change], frontends: &[Frontend]) -> Result<Events> {
    ensure!(frontends.len() <= MAX_FRONTENDS, "the limit is {MAX_FRONTENDS} frontends; name one port");
    if let Some(sysctl) = host::sysctls::conntrack_events_switched_off() {
        bail!("conntrack sends no events, since the sysctl {sysctl} is 0; set it to 1");
    }
    Ok(Events::subscribe(changes, &Vec::from_iter(frontends.iter().filter_map(|it| it.socket_address())))?)
}
