//! The Services' addresses, which must stay local to the node while IPVS carries connections to them.
//!
//! While an address is on the link, it is the source of the node's own connections to it, so new connections would keep
//! depending on it. Each is therefore replaced with a local route that names another source.

use std::collections::HashSet;
use std::net::IpAddr;

use netfilter::route::{Address, LocalRoutes, Routing};
use netfilter::{Error, Family};

pub const LINK: &str = "kube-ipvs0";
/// No routing daemon is known to use this number. The routes outlive the process, so it must not change.
pub const ROUTES: LocalRoutes = LocalRoutes(110);

/// Whether `kube-ipvs0` exists.
pub fn has_link(routing: &mut Routing) -> Result<bool, Error> {
    Ok(routing.link_index(LINK)?.is_some())
}

/// Whether any route stands in for an address of `kube-ipvs0`.
pub fn has_routes(routing: &mut Routing) -> Result<bool, Error> {
    Ok(!ROUTES.list(routing)?.is_empty())
}

/// Deletes those routes. A kube-proxy that is back in IPVS mode has its addresses on the link again.
pub fn remove_routes(routing: &mut Routing) -> Result<(), Error> {
    ROUTES.list(routing)?.into_iter().try_for_each(|address| ROUTES.delete(routing, address))
}

/// The node's addresses on the link, and its global ones elsewhere.
pub fn list(routing: &mut Routing) -> Result<(Vec<Address>, Vec<Address>), Error> {
    let link = routing.link_index(LINK)?;
    Ok(routing.own_addresses()?.into_iter().filter(|it| it.is_global).partition(|it| Some(it.link) == link))
}

/// Replaces each address of the link with a route, and returns whether there were any.
pub fn replace_with_routes(routing: &mut Routing, node_addresses: &[IpAddr]) -> Result<bool, Error> {
    let (bound, others) = list(routing)?;
    let [ipv4, ipv6] = Family::ALL.map(|family| {
        let candidates = others.iter().map(|it| it.ip).filter(|it| Family::of(*it) == family);
        candidates.min_by_key(|it| !node_addresses.contains(it))
    });
    let stay_local = HashSet::<_>::from_iter(others.iter().map(|it| it.ip));
    for address in &bound {
        if !stay_local.contains(&address.ip) {
            ROUTES.add(routing, address.ip, Family::of(address.ip).choose(ipv4, ipv6))?;
        }
        routing.delete_address(address)?;
    }
    Ok(!bound.is_empty())
}
