//! Which network namespace has an address, by the kernel's own account. The container runtime is not asked.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::time::Duration;

use netfilter::route::{Address, Link, Monitor, NamespaceId, Route, Routing, Topic};
use netfilter::{Error, Family};
use serde::{Deserialize, Serialize};

const LOOPBACK_INDEX: u32 = 1;
/// The kinds of link that send straight through a link of the node's, past its rules.
const STACKED_KINDS: [&str; 5] = ["macvlan", "macvtap", "ipvlan", "ipvtap", "vlan"];

/// A pod's network namespace. No two that one boot of a node sees are equal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    /// The node's end of its veth pair. The kernel gives both the name and the index out again.
    pub port: String,
    pub index: u32,
    /// When it got its first address, in the kernel's count.
    pub created: Option<u32>,
    /// The interface by which its packets reach the node's rules: the port, or the bridge that holds that.
    pub interface: String,
    /// Whether that is a Linux bridge, on which any port may use any address.
    pub is_bridged: bool,
}

/// A sandbox that has an address.
pub struct Holder {
    pub sandbox: Sandbox,
    /// For how long it has had it, if that shows.
    pub age: Option<Duration>,
}

/// What the kernel has listed so far, to spare it the same question for each of many pods.
#[derive(Default)]
pub struct Listings {
    links: Option<Vec<Link>>,
    addresses: HashMap<(NamespaceId, Family), Vec<Address>>,
}

pub struct Sandboxes {
    routing: Routing,
    changes: Monitor,
    /// What [`Self::holds`] has found since links or routes last changed.
    confirmed: HashMap<IpAddr, Sandbox>,
}

impl Sandboxes {
    pub fn open() -> Result<Self, Error> {
        let changes = Monitor::open(&[Topic::Links, Topic::Routes])?;
        Ok(Self { routing: Routing::open()?, changes, confirmed: HashMap::new() })
    }

    /// The sandboxes that may have `address`. A route to one port settles it; otherwise their own addresses must.
    pub fn holders(&mut self, address: IpAddr, listings: &mut Listings) -> Result<Vec<Holder>, Error> {
        let (route, family) = (self.routing.route(address)?, Family::of(address));
        let routed = self.routed_port(route)?;
        let ports = match &routed {
            Some(port) => vec![port.clone()],
            None => self.links(listings)?.iter().filter(|link| is_port(link)).cloned().collect(),
        };
        let mut holders = Vec::new();
        for port in ports {
            let own = self.own_addresses(&port, family, listings)?;
            // The network plugin's address comes first. A pod with NET_ADMIN can add a neighbour's later.
            let oldest = own.iter().max_by_key(|it| it.age());
            let assigned =
                own.iter().find(|it| it.ip == address && Some(it.added) == oldest.map(|it| it.added));
            if assigned.is_some() || routed.is_some() {
                let first = self.first_address(&port, listings)?;
                let age = assigned.or(first.as_ref()).map(Address::age);
                holders.push(Holder { sandbox: self.describe(port, first, route)?, age });
            }
        }
        Ok(holders)
    }

    /// Whether `sandbox` still exists, and `address` has not been routed to another.
    pub fn holds(&mut self, sandbox: &Sandbox, address: IpAddr) -> Result<bool, Error> {
        if self.changes.has_news() {
            self.confirmed.clear();
        }
        if self.confirmed.get(&address) == Some(sandbox) {
            return Ok(true);
        }
        let Some(port) = self.routing.link(sandbox.index)?.filter(is_port) else { return Ok(false) };
        let (route, first) =
            (self.routing.route(address)?, self.first_address(&port, &mut Listings::default())?);
        let is_routed_to_another = self.routed_port(route)?.is_some_and(|other| other.index != port.index);
        let holds = !is_routed_to_another && self.describe(port, first, route)? == *sandbox;
        self.confirmed.extend(holds.then(|| (address, sandbox.clone())));
        Ok(holds)
    }

    /// A link by which the sandbox reaches the network without passing the node's rules, in words.
    pub fn bypass(&mut self, sandbox: &Sandbox, listings: &mut Listings) -> Result<Option<String>, Error> {
        let links = self.links(listings)?;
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
        let leads_out = |link: &Link| match link.kind.as_deref() {
            None => link.is_ethernet,
            Some(kind) => STACKED_KINDS.contains(&kind) && link.peer.is_some(),
        };
        let found = self.routing.links(Some(namespace))?.into_iter().find(leads_out);
        Ok(found.map(|it| {
            format!("has the {} interface {:?}", it.kind.as_deref().unwrap_or("hardware"), it.name)
        }))
    }

    /// Whether the address is on a network that the node is attached to, rather than one of its own bridges.
    pub fn is_beside_node(&mut self, address: IpAddr) -> Result<bool, Error> {
        let Some(route) = self.routing.route(address)?.filter(|it| !it.has_gateway) else { return Ok(false) };
        let is_shared =
            |link: Link| link.kind.as_deref() != Some("bridge") && !(route.is_host_route && is_port(&link));
        Ok(self.routing.link(route.link)?.is_some_and(is_shared))
    }

    /// Every sandbox that has an address of this family which the node routes straight to it.
    pub fn all(&mut self, family: Family) -> Result<Vec<Sandbox>, Error> {
        let (mut listings, mut found) = (Listings::default(), Vec::new());
        for port in self.routing.links(None)?.into_iter().filter(is_port) {
            let Some(address) = self.own_addresses(&port, family, &mut listings)?.pop() else { continue };
            let route = self.routing.route(address.ip)?;
            // A node that is itself a container has a veth as its uplink, which leads to a whole network.
            if !route.is_some_and(|it| it.link == port.index && !it.is_host_route) {
                let first = self.first_address(&port, &mut listings)?;
                found.push(self.describe(port, first, route)?);
            }
        }
        Ok(found)
    }

    fn routed_port(&mut self, route: Option<Route>) -> Result<Option<Link>, Error> {
        match route {
            Some(Route { link, is_host_route: true, has_gateway: false }) => {
                Ok(self.routing.link(link)?.filter(is_port))
            }
            _ => Ok(None),
        }
    }

    fn describe(
        &mut self,
        port: Link,
        first: Option<Address>,
        route: Option<Route>,
    ) -> Result<Sandbox, Error> {
        let master = port.master.map(|index| self.routing.link(index)).transpose()?.flatten();
        let is_bridged = master.as_ref().is_some_and(|it| it.kind.as_deref() == Some("bridge"));
        let interface = match (master, route) {
            // Open vSwitch hands packets to the node through a port of their own.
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

    /// That of loopback if there is one, since gVisor and KubeVirt take the others away.
    fn first_address(&mut self, port: &Link, listings: &mut Listings) -> Result<Option<Address>, Error> {
        for family in Family::ALL {
            let addresses = self.addresses(port, family, listings)?.iter();
            if let Some(first) = addresses.max_by_key(|it| (it.link == LOOPBACK_INDEX, it.age())) {
                return Ok(Some(*first));
            }
        }
        Ok(None)
    }

    /// Those on the far end of `port`.
    fn own_addresses(
        &mut self,
        port: &Link,
        family: Family,
        listings: &mut Listings,
    ) -> Result<Vec<Address>, Error> {
        let is_own = |it: &&Address| it.is_global && port.peer.is_some_and(|(_, index)| index == it.link);
        Ok(self.addresses(port, family, listings)?.iter().filter(is_own).copied().collect())
    }

    fn addresses<'a>(
        &mut self,
        port: &Link,
        family: Family,
        listings: &'a mut Listings,
    ) -> Result<&'a [Address], Error> {
        let Some((namespace, _)) = port.peer else { return Ok(&[]) };
        Ok(match listings.addresses.entry((namespace, family)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(self.routing.addresses(namespace, family)?),
        })
    }

    fn links<'a>(&mut self, listings: &'a mut Listings) -> Result<&'a [Link], Error> {
        let links = listings.links.take().map_or_else(|| self.routing.links(None), Ok)?;
        Ok(listings.links.insert(links))
    }
}

/// Whether it is the node's end of a pair whose other end is in another namespace.
fn is_port(link: &Link) -> bool {
    matches!(link.kind.as_deref(), Some("veth" | "netkit")) && link.peer.is_some()
}
