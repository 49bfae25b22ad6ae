//! The order of the removal.

use std::collections::HashSet;
use std::net::IpAddr;

use netfilter::ipvs::{Ipvs, VirtualServer};
use netfilter::nft::Connection;
use netfilter::route::Routing;
use netfilter::{Error, Family};

use super::addresses::{self, LINK, ROUTES};
use super::ipsets::{self, Frontends};
use super::sockets;
use crate::shared;

/// What is still needed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Remainder {
    /// The virtual servers that have connections.
    pub servers: Vec<VirtualServer>,
    /// The other addresses that a socket of the node has as its own.
    pub used_by_sockets: Vec<IpAddr>,
    /// The Services' addresses that the LAN may find only because the node answers ARP for them.
    pub announced: Vec<IpAddr>,
}

/// Removes each part once nothing needs it. Use it only while nodegate takes all new connections.
#[derive(Default)]
pub struct Drain {
    /// Read once the link has stayed without addresses from one step to the next.
    frontends: Option<Frontends>,
}

impl Drain {
    /// Removes what can go now, and returns `None` once all is gone. `in_use` picks the addresses that a Service still has.
    pub fn step(
        &mut self,
        node_addresses: &[IpAddr],
        in_use: impl FnOnce(Vec<IpAddr>) -> Vec<IpAddr>,
    ) -> Result<Option<Remainder>, Error> {
        let mut routing = Routing::open()?;
        // New addresses may mean that kube-proxy is starting, so nothing that it would miss is removed in such a step.
        if addresses::replace_with_routes(&mut routing, node_addresses)? {
            self.frontends = None;
            return Ok(Some(Remainder::default()));
        }
        let Some(frontends) = &self.frontends else {
            self.frontends = Some(Frontends::read()?);
            return Ok(Some(Remainder::default()));
        };
        let mut routed = HashSet::<_>::from_iter(ROUTES.list(&mut routing)?);
        let servers = delete_idle_servers(frontends, &routed)?;
        // Whoever has deleted the link wants no more answers to ARP.
        let has_link = addresses::has_link(&mut routing)?;
        let announced = if has_link { in_use(addresses::answered_in_arp(&mut routing)?) } else { Vec::new() };
        for address in servers.iter().map(|it| it.address.ip()).chain(announced.iter().copied()) {
            routed.remove(&address);
        }
        let in_sockets = if routed.is_empty() { HashSet::new() } else { sockets::local_addresses()? };
        let mut used_by_sockets = Vec::from_iter(routed.extract_if(|it| in_sockets.contains(it)));
        used_by_sockets.sort_unstable();
        routed.into_iter().try_for_each(|address| ROUTES.delete(&mut routing, address))?;

        let remainder = Remainder { servers, used_by_sockets, announced };
        if remainder != Remainder::default() {
            return Ok(Some(remainder));
        }
        remove_last_parts(&mut routing).map(|()| None)
    }
}

/// Returns the servers that have connections, and are kube-proxy's or on one of the `routed` addresses.
fn delete_idle_servers(frontends: &Frontends, routed: &HashSet<IpAddr>) -> Result<Vec<VirtualServer>, Error> {
    let (Some(mut ipvs), mut busy) = (Ipvs::open()?, Vec::new()) else { return Ok(Vec::new()) };
    for server in ipvs.servers()? {
        let is_kube_proxys = frontends.contains(server);
        if (is_kube_proxys || routed.contains(&server.address.ip())) && ipvs.connections(server)? > 0 {
            busy.push(server);
        } else if is_kube_proxys {
            ipvs.delete(server)?;
        }
    }
    Ok(busy)
}

fn remove_last_parts(routing: &mut Routing) -> Result<(), Error> {
    let mut connection = Connection::open()?;
    Family::ALL.into_iter().try_for_each(|family| shared::remove_ipvs_filter(&mut connection, family))?;
    ipsets::destroy()?;
    routing.delete_link(LINK)
}

/// Removes everything, and so breaks the connections that IPVS carries.
pub fn remove_at_once(routing: &mut Routing) -> Result<(), Error> {
    let frontends = Frontends::read()?;
    if let Some(mut ipvs) = Ipvs::open()? {
        let own = ipvs.servers()?.into_iter().filter(|it| frontends.contains(*it));
        Vec::from_iter(own).into_iter().try_for_each(|server| ipvs.delete(server))?;
    }
    addresses::remove_routes(routing)?;
    remove_last_parts(routing)
}
