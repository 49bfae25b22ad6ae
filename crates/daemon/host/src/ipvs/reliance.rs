//! The addresses that work only because IPVS mode has made them local. Nothing does that after a reboot.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use netfilter::Error;
use netfilter::route::Routing;

use super::addresses::{self, ROUTES};
use super::ipsets::Sets;
use crate::sysctls;

/// Such addresses, sorted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reliance {
    /// The external addresses in the node's own IPv4 networks, for which it answers ARP.
    pub on_arp: Vec<IpAddr>,
    /// Those to which the node has no other route. Its own connections would fail before they were translated.
    pub on_route: Vec<IpAddr>,
}

impl Reliance {
    /// Finds them.
    pub fn read() -> Result<Self, Error> {
        Self::find(&mut Routing::open()?, &Sets::read()?)
    }

    pub(super) fn find(routing: &mut Routing, sets: &Sets) -> Result<Self, Error> {
        let (bound, others) = addresses::list(routing)?;
        let mut all =
            BTreeSet::from_iter(ROUTES.list(routing)?.into_iter().chain(bound.iter().map(|it| it.ip)));
        others.iter().for_each(|it| _ = all.remove(&it.ip));

        let networks = others.iter().flat_map(|it| IpNet::new(it.ip, it.prefix_len));
        let (networks, cluster_ips) = (Networks::from_iter(networks), sets.cluster_ips());
        let is_on_lan = |ip: &&IpAddr| ip.is_ipv4() && !cluster_ips.contains(ip) && networks.contain(**ip);
        let answers_arp = sysctls::answers_arp_for_any_link();
        let routes = Networks::from_iter(routing.destinations()?);
        Ok(Self {
            on_arp: all.iter().filter(|ip| answers_arp && is_on_lan(ip)).copied().collect(),
            on_route: all.into_iter().filter(|ip| !routes.contain(*ip)).collect(),
        })
    }
}

/// A look-up takes one try for each prefix length, since a node may have thousands of routes and of Services.
struct Networks(HashSet<IpNet>);

impl FromIterator<IpNet> for Networks {
    fn from_iter<T: IntoIterator<Item = IpNet>>(networks: T) -> Self {
        Self(networks.into_iter().map(|it| it.trunc()).collect())
    }
}

impl Networks {
    fn contain(&self, address: IpAddr) -> bool {
        (0..=128).flat_map(|len| IpNet::new(address, len)).any(|it| self.0.contains(&it.trunc()))
    }
}
