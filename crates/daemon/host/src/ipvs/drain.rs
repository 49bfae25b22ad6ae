//! The order of the removal.

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use netfilter::ipvs::{Ipvs, VirtualServer};
use netfilter::nft::Connection;
use netfilter::route::Routing;
use netfilter::{Error, Family};

use super::addresses::{self, LINK, ROUTES};
use super::ipsets::{self, Sets};
use super::{Reliance, sockets};
use crate::shared;

/// How long the link and the ipsets must stay as they are before anything is removed. A kube-proxy that is starting fills
/// them long before it writes the rules that would show it, and one that runs restores the addresses every 30 s.
const QUIET_TIME: Duration = Duration::from_secs(60);

/// What the proxy serves now. Where it cannot tell, it must keep everything.
pub trait Services {
    /// The node's primary addresses.
    fn node_addresses(&self) -> Vec<IpAddr>;
    /// `ipvs.excludeCIDRs`.
    fn excluded(&self) -> Vec<IpNet>;
    /// Those of `addresses` that a Service has.
    fn claimed(&self, addresses: Vec<IpAddr>) -> Vec<IpAddr>;
    /// Those of `servers` whose new connections the proxy takes.
    fn served(&self, servers: Vec<VirtualServer>) -> Vec<VirtualServer>;
}

/// What is still needed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Remainder {
    /// The virtual servers that have connections.
    pub servers: Vec<VirtualServer>,
    /// The other addresses that a socket of the node has as its own.
    pub used_by_sockets: Vec<IpAddr>,
    /// The Services' addresses that would stop working.
    pub reliance: Reliance,
}

/// Removes each part once nothing needs it. Use it only while nodegate takes all new connections.
#[derive(Default)]
pub struct Drain {
    /// The ipsets, and since when nothing has changed.
    quiet: Option<(Sets, Instant)>,
    is_settled: bool,
}

impl Drain {
    /// Removes what can go now, and returns `None` once all is gone.
    pub fn step(&mut self, services: &impl Services) -> Result<Option<Remainder>, Error> {
        let mut routing = Routing::open()?;
        if addresses::replace_with_routes(&mut routing, &services.node_addresses())? {
            *self = Self::default();
        }
        let Some(sets) = self.settled_sets()? else { return Ok(Some(Remainder::default())) };
        let own = HashSet::<_>::from_iter(routing.own_addresses()?.into_iter().map(|it| it.ip));
        own.iter().try_for_each(|address| sets.stop_guarding(*address))?;

        let mut routed = HashSet::<_>::from_iter(ROUTES.list(&mut routing)?);
        let is_kube_proxys = owner(sets, &own, services.excluded());
        let servers = delete_unneeded_servers(is_kube_proxys, &routed, services)?;
        // Whoever has deleted the link wants the routes gone too.
        let Reliance { on_arp, on_route } = match addresses::has_link(&mut routing)? {
            true => Reliance::find(&mut routing, sets)?,
            false => Reliance::default(),
        };
        let reliance = Reliance { on_arp: services.claimed(on_arp), on_route: services.claimed(on_route) };
        let relied_on = reliance.on_arp.iter().chain(&reliance.on_route).copied();
        servers.iter().map(|it| it.address.ip()).chain(relied_on).for_each(|it| _ = routed.remove(&it));
        let in_sockets = if routed.is_empty() { HashSet::new() } else { sockets::local_addresses()? };
        let mut used_by_sockets = Vec::from_iter(routed.extract_if(|it| in_sockets.contains(it)));
        used_by_sockets.sort_unstable();
        routed.into_iter().try_for_each(|address| ROUTES.delete(&mut routing, address))?;

        let remainder = Remainder { servers, used_by_sockets, reliance };
        if remainder != Remainder::default() {
            return Ok(Some(remainder));
        }
        remove_last_parts(&mut routing).map(|()| None)
    }

    /// Without ipsets no kube-proxy is at work, so one quiet step is enough.
    fn settled_sets(&mut self) -> Result<Option<&Sets>, Error> {
        if !self.is_settled {
            let sets = Sets::read()?;
            let since = self.quiet.take().filter(|(before, _)| *before == sets).map(|(_, since)| since);
            self.is_settled = since.is_some_and(|since| sets.are_absent() || since.elapsed() >= QUIET_TIME);
            self.quiet = Some((sets, since.unwrap_or_else(Instant::now)));
        }
        Ok(self.quiet.as_ref().map(|(sets, _)| sets).filter(|_| self.is_settled))
    }
}

/// Tells whether a virtual server is kube-proxy's.
fn owner(sets: &Sets, own: &HashSet<IpAddr>, excluded: Vec<IpNet>) -> impl Fn(&VirtualServer) -> bool {
    move |VirtualServer { address, .. }| {
        let ip = address.ip();
        sets.has_frontend(*address, own.contains(&ip)) && !excluded.iter().any(|it| it.contains(&ip))
    }
}

/// Returns the servers that still have connections, and are kube-proxy's or on one of the `routed` addresses.
fn delete_unneeded_servers(
    is_kube_proxys: impl Fn(&VirtualServer) -> bool,
    routed: &HashSet<IpAddr>,
    services: &impl Services,
) -> Result<Vec<VirtualServer>, Error> {
    let (Some(mut ipvs), mut busy) = (Ipvs::open()?, Vec::new()) else { return Ok(Vec::new()) };
    for server in ipvs.servers()? {
        let is_own = is_kube_proxys(&server);
        if (is_own || routed.contains(&server.address.ip())) && ipvs.connections(server)? > 0 {
            busy.push(server);
        } else if is_own {
            ipvs.delete(server)?;
        }
    }
    // The server of a deleted Service would go on taking new connections, and send them to pods that are gone.
    let served = HashSet::<_>::from_iter(services.served(busy.clone()));
    let stale = Vec::from_iter(busy.extract_if(.., |it| is_kube_proxys(it) && !served.contains(it)));
    stale.into_iter().try_for_each(|server| ipvs.delete(server))?;
    Ok(busy)
}

fn remove_last_parts(routing: &mut Routing) -> Result<(), Error> {
    let mut connection = Connection::open()?;
    Family::ALL.into_iter().try_for_each(|family| shared::remove_ipvs_filter(&mut connection, family))?;
    ipsets::destroy()?;
    routing.delete_link(LINK)
}

/// Removes everything, and so breaks the connections that IPVS carries. `excluded` is `ipvs.excludeCIDRs`.
pub fn remove_at_once(routing: &mut Routing, excluded: Vec<IpNet>) -> Result<(), Error> {
    let (sets, own) = (Sets::read()?, routing.own_addresses()?.into_iter().map(|it| it.ip).collect());
    if let Some(mut ipvs) = Ipvs::open()? {
        ipvs.servers()?
            .into_iter()
            .filter(owner(&sets, &own, excluded))
            .try_for_each(|it| ipvs.delete(it))?;
    }
    addresses::remove_routes(routing)?;
    remove_last_parts(routing)
}
