//! Finds the pod sandbox (network namespace) that has an address, by asking the kernel over rtnetlink.
//!
//! The container runtime is not asked. Here a *port* is the node's end of a veth or netkit pair.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::time::Duration;

use netfilter::Family;
use netfilter::route::{Address, Link, Monitor, NamespaceId, Route, Routing, Topic};
use serde::{Deserialize, Serialize};

type Result<T> = std::result::Result<T, netfilter::Error>;

const LOOPBACK_INDEX: u32 = 1;
/// Kinds of link that transmit directly through one of the node's links, and so bypass the node's netfilter hooks.
const STACKED_KINDS: [&str; 5] = ["macvlan", "macvtap", "ipvlan", "ipvtap", "vlan"];

/// Identifies a pod's network namespace. Within one boot, no two sandboxes compare equal.
///
/// The fields' names are part of the state file's format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    /// The name of the sandbox's port.
    pub port: String,
    /// The port's interface index. Names and indexes can both be reused, so `created` is compared too.
    pub index: u32,
    /// The kernel's timestamp (`cstamp`) of the sandbox's first address.
    pub created: Option<u32>,
    /// The input interface that the node's rules see: the port, or the bridge that the port is attached to.
    pub interface: String,
    /// Whether `interface` is a Linux bridge, on which any port can send from any address.
    pub is_bridged: bool,
}

/// A sandbox that may have a given address.
pub struct Candidate {
    pub sandbox: Sandbox,
    /// For how long the sandbox has had the address, if the kernel shows that.
    pub age: Option<Duration>,
}

/// The results of netlink dumps, so that one pass over many pods requests each dump only once.
#[derive(Default)]
pub struct DumpCache {
    links: Option<Vec<Link>>,
    addresses: HashMap<(NamespaceId, Family), Vec<Address>>,
}

pub struct Sandboxes {
    routing: Routing,
    changes: Monitor,
    /// The positive results of [`Self::still_has`] since links or routes last changed.
    confirmed: HashMap<IpAddr, Sandbox>,
}

impl Sandboxes {
    pub fn open() -> Result<Self> {
        let changes = Monitor::open(&[Topic::Links, Topic::Routes])?;
        Ok(Self { routing: Routing::open()?, changes, confirmed: HashMap::new() })
    }

    /// The sandboxes that may have `address`. A host route to one port decides; without one, the addresses inside
    /// each sandbox do.
    pub fn candidates(&mut self, address: IpAddr, dumps: &mut DumpCache) -> Result<Vec<Candidate>> {
        let (route, family) = (self.routing.route(address)?, Family::of(address));
        let routed = self.routed_port(route)?;
        let ports = match &routed {
            Some(port) => vec![port.clone()],
            None => self.links(dumps)?.iter().filter(|link| is_port(link)).cloned().collect(),
        };
        let mut candidates = Vec::new();
        for port in ports {
            let own = self.own_addresses(&port, family, dumps)?;
            // Only the oldest address counts, which the CNI plugin assigned. A pod with NET_ADMIN can add others later.
            let oldest = own.iter().max_by_key(|it| it.age());
            let assigned =
                own.iter().find(|it| it.ip == address && Some(it.added) == oldest.map(|it| it.added));
            if assigned.is_some() || routed.is_some() {
                let first = self.first_address(&port, dumps)?;
                let age = assigned.or(first.as_ref()).map(Address::age);
                candidates.push(Candidate { sandbox: self.describe(port, first, route)?, age });
            }
        }
        Ok(candidates)
    }

    /// Whether `sandbox` still exists, and `address` has not been routed to another sandbox.
    pub fn still_has(&mut self, sandbox: &Sandbox, address: IpAddr) -> Result<bool> {
        if self.changes.has_events() {
            self.confirmed.clear();
        }
        if self.confirmed.get(&address) == Some(sandbox) {
            return Ok(true);
        }
        let Some(port) = self.routing.link(sandbox.index)?.filter(is_port) else { return Ok(false) };
        let (route, first) =
            (self.routing.route(address)?, self.first_address(&port, &mut DumpCache::default())?);
        let is_routed_to_another = self.routed_port(route)?.is_some_and(|other| other.index != port.index);
        let has_it = !is_routed_to_another && self.describe(port, first, route)? == *sandbox;
        self.confirmed.extend(has_it.then(|| (address, sandbox.clone())));
        Ok(has_it)
    }

    /// Describes a link by which the sandbox can bypass the node's rules, as the predicate of a sentence about the pod.
    pub fn bypass(&mut self, sandbox: &Sandbox, dumps: &mut DumpCache) -> Result<Option<String>> {
        let links = self.links(dumps)?;
        let namespace_of = |link: &Link| link.peer.map(|(namespace, _)| namespace);
        let Some(namespace) = links.iter().find(|it| it.index == sandbox.index).and_then(namespace_of) else {
            return Ok(None);
        };
        let mut bridges =
            links.iter().filter(|it| namespace_of(it) == Some(namespace)).filter_map(|it| it.master);
        let is_bridge =
            |index| links.iter().any(|it| it.index == index && it.kind.as_deref() == Some("bridge"));
        let is_uplink = |link: &Link| matches!(link.kind.as_deref(), None | Some("bond" | "vlan"));
        let uplink_of =
            |bridge| links.iter().find(|it| it.master == Some(bridge) && is_uplink(it) && is_bridge(bridge));
        if let Some(uplink) = bridges.find_map(uplink_of) {
            return Ok(Some(format!("is bridged to {}", uplink.name)));
        }
        let bypasses_node = |link: &Link| match link.kind.as_deref() {
            None => link.is_ethernet,
            Some(kind) => STACKED_KINDS.contains(&kind) && link.peer.is_some(),
        };
        let found = self.routing.links(Some(namespace))?.into_iter().find(bypasses_node);
        Ok(found.map(|it| {
            format!("has the {} interface {:?}", it.kind.as_deref().unwrap_or("hardware"), it.name)
        }))
    }

    /// Whether the address is on the node's own LAN, as with macvlan, rather than behind a port or a bridge.
    pub fn is_on_node_network(&mut self, address: IpAddr) -> Result<bool> {
        let Some(route) = self.routing.route(address)?.filter(|it| !it.has_gateway) else { return Ok(false) };
        let is_shared =
            |link: Link| link.kind.as_deref() != Some("bridge") && !(route.is_host_route && is_port(&link));
        Ok(self.routing.link(route.link)?.is_some_and(is_shared))
    }

    /// Every sandbox that has an address of this family.
    pub fn all(&mut self, family: Family) -> Result<Vec<Sandbox>> {
        let (mut dumps, mut found) = (DumpCache::default(), Vec::new());
        for port in self.routing.links(None)?.into_iter().filter(is_port) {
            let Some(address) = self.own_addresses(&port, family, &mut dumps)?.pop() else { continue };
            let route = self.routing.route(address.ip)?;
            // Skip the uplink of a node that is itself a container: it is a veth too, but has a subnet route.
            if !route.is_some_and(|it| it.link == port.index && !it.is_host_route) {
                let first = self.first_address(&port, &mut dumps)?;
                found.push(self.describe(port, first, route)?);
            }
        }
        Ok(found)
    }

    /// The port that a direct host route leads to.
    fn routed_port(&mut self, route: Option<Route>) -> Result<Option<Link>> {
        let Some(Route { link, is_host_route: true, has_gateway: false }) = route else { return Ok(None) };
        Ok(self.routing.link(link)?.filter(is_port))
    }

    fn describe(&mut self, port: Link, first: Option<Address>, route: Option<Route>) -> Result<Sandbox> {
        let master = port.master.map(|index| self.routing.link(index)).transpose()?.flatten();
        let is_bridged = master.as_ref().is_some_and(|it| it.kind.as_deref() == Some("bridge"));
        let interface = match (master, route) {
            // Open vSwitch delivers packets to the node on an internal port, which is the one that the route uses.
            (Some(_), Some(route)) if !is_bridged => self.routing.link(route.link)?,
            (master, _) => master,
        };
        Ok(Sandbox {
            interface: interface.map_or_else(|| port.name.clone(), |link| link.name),
            port: port.name,
            index: port.index,
            created: first.map(|address| address.added),
            is_bridged,
        })
    }

    /// The sandbox's loopback address, or else its oldest. Loopback is preferred because gVisor and KubeVirt remove
    /// the other addresses.
    fn first_address(&mut self, port: &Link, dumps: &mut DumpCache) -> Result<Option<Address>> {
        for family in Family::ALL {
            let addresses = self.addresses(port, family, dumps)?.iter();
            if let Some(first) = addresses.max_by_key(|it| (it.link == LOOPBACK_INDEX, it.age())) {
                return Ok(Some(*first));
            }
        }
        Ok(None)
    }

    /// The global addresses on the sandbox's end of `port`.
    fn own_addresses(&mut self, port: &Link, family: Family, dumps: &mut DumpCache) -> Result<Vec<Address>> {
        let is_own = |it: &&Address| it.is_global && port.peer.is_some_and(|(_, index)| index == it.link);
        Ok(self.addresses(port, family, dumps)?.iter().filter(is_own).copied().collect())
    }

    fn addresses<'a>(
        &mut self,
        port: &Link,
        family: Family,
        dumps: &'a mut DumpCache,
    ) -> Result<&'a [Address]> {
        let Some((namespace, _)) = port.peer else { return Ok(&[]) };
        Ok(match dumps.addresses.entry((namespace, family)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(self.routing.addresses(namespace, family)?),
        })
    }

    fn links<'a>(&mut self, dumps: &'a mut DumpCache) -> Result<&'a [Link]> {
        let links = dumps.links.take().map_or_else(|| self.routing.links(None), Ok)?;
        Ok(dumps.links.insert(links))
    }
}

/// Whether the link is the node's end of a pair whose other end is in another namespace.
fn is_port(link: &Link) -> bool {
    matches!(link.kind.as_deref(), Some("veth" | "netkit")) && link.peer.is_some()
}
