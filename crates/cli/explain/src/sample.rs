//! Picks a few endpoints that give a node the same verdicts and reasons as all of them do.
//!
//! The router treats two addresses alike if they have the same [`Profile`]. So a node's sample holds the addresses that
//! are related to the node, and one address of every other profile.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use service_model::{Service, Slice};

use crate::nodes::Node;
use crate::scope::Scope;

/// An endpoint's address. `None` stands for all host names.
type Address = Option<IpAddr>;

/// One endpoint in one slice. An address has several listings while it moves between slices, or after it is reused.
struct Listing<'a> {
    /// The indexes of the Service and of its slice.
    slice: (usize, usize),
    /// The same number for all slices that have the same Service, family, ports and labels.
    slice_kind: usize,
    endpoint: &'a api::Endpoint,
}

/// For each listing of an address: the kind of its slice, its conditions, and how its node and hints relate to a node.
pub type Profile = Vec<(usize, [Option<bool>; 3], [bool; 5])>;

pub struct Sampler<'a> {
    scope: &'a Scope,
    listings: BTreeMap<Address, Vec<Listing<'a>>>,
    /// The addresses that are on each node, or hinted for it.
    by_node: HashMap<&'a str, Vec<Address>>,
    /// For each zone, the addresses that are hinted for it, by their profile. `None` has all addresses.
    by_zone: HashMap<Option<&'a str>, HashMap<Profile, Vec<Address>>>,
    /// The addresses that are like no other: the API servers' and the client's.
    special: Vec<Address>,
}

impl<'a> Sampler<'a> {
    pub fn new(scope: &'a Scope, client: Option<IpAddr>) -> Self {
        let (mut listings, mut by_node) = (BTreeMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
        let mut slice_kinds = HashMap::new();
        for (service_index, service) in scope.services.iter().enumerate() {
            for (slice_index, Slice { object, .. }) in service.slices.iter().enumerate() {
                let ports: BTreeSet<_> =
                    object.ports.iter().map(|it| (&it.name, &it.protocol, it.port)).collect();
                let kind =
                    (service_index, &object.address_type, ports, routing::skipping_label(&object.metadata));
                let unused = slice_kinds.len();
                let slice_kind = *slice_kinds.entry(kind).or_insert(unused);
                for endpoint in &object.endpoints {
                    let address = Slice::address(endpoint);
                    let listing = Listing { slice: (service_index, slice_index), slice_kind, endpoint };
                    listings.entry(address).or_default().push(listing);
                    for node in
                        endpoint.hints.for_nodes.iter().map(|it| &it.name).chain([&endpoint.node_name])
                    {
                        by_node.entry(node.as_str()).or_default().push(address);
                    }
                }
            }
        }
        let mut by_zone = HashMap::<_, HashMap<_, Vec<_>>>::new();
        for (address, listed) in &listings {
            let hints = listed.iter().flat_map(|it| &it.endpoint.hints.for_zones);
            for zone in hints.map(|hint| Some(hint.name.as_str())).chain([None]) {
                by_zone
                    .entry(zone)
                    .or_default()
                    .entry(profile(listed, None, zone))
                    .or_default()
                    .push(*address);
            }
        }
        let special = scope.api_servers().chain(client).map(Some).collect();
        Self { scope, listings, by_node, by_zone, special }
    }

    /// The node's zone, if any endpoint is hinted for it.
    pub fn hinted_zone(&self, node: &'a Node) -> Option<&'a str> {
        node.context.zone.as_deref().filter(|zone| self.by_zone.contains_key(&Some(*zone)))
    }

    /// The profiles of the addresses that are related to the node. Each says whether the address is the node's own,
    /// and which special address it is.
    pub fn related_profiles(&self, node: &'a Node) -> BTreeSet<(Profile, bool, Option<usize>)> {
        let describe = |address: Address| {
            let profile = profile(&self.listings[&address], Some(&node.name), self.hinted_zone(node));
            let is_own = address.is_some_and(|ip| node.has_address(ip));
            (profile, is_own, self.special.iter().position(|it| *it == address))
        };
        self.related(node).into_iter().map(describe).collect()
    }

    /// Whether an address on the node is listed twice as ready, with different zone hints. The router prefers the
    /// listing that is on the node, so this node may use other endpoints than the rest of its zone.
    pub fn has_conflicting_hints(&self, node: &Node) -> bool {
        self.related(node).iter().any(|address| {
            let ready =
                self.listings[address].iter().filter(|it| it.endpoint.conditions.ready != Some(false));
            let hints: Vec<_> = ready.map(|it| &it.endpoint.hints.for_zones).collect();
            hints.windows(2).any(|pair| pair[0] != pair[1])
        })
    }

    /// The scope's Services, with only the node's sample of their endpoints.
    pub fn services(&self, node: &'a Node) -> Vec<Service> {
        let related = self.related(node);
        let profiles = [None, self.hinted_zone(node)].into_iter().filter_map(|zone| self.by_zone.get(&zone));
        let examples =
            profiles.flat_map(HashMap::values).filter_map(|all| all.iter().find(|it| !related.contains(it)));
        let addresses: BTreeSet<_> = examples.chain(&related).chain(&self.special).collect();
        let mut endpoints = BTreeMap::<_, Vec<_>>::new();
        for listing in addresses.into_iter().filter_map(|it| self.listings.get(it)).flatten() {
            endpoints.entry(listing.slice).or_default().push(listing.endpoint.clone());
        }
        let mut services: Vec<_> = self.scope.services.iter().map(Service::without_slices).collect();
        for ((service, slice), endpoints) in endpoints {
            services[service]
                .slices
                .push(self.scope.services[service].slices[slice].with_endpoints(endpoints));
        }
        services
    }

    /// The listed addresses that are on the node, are hinted for it, or are its own.
    fn related(&self, node: &Node) -> BTreeSet<Address> {
        let own = node.addresses.iter().map(|ip| Some(*ip)).filter(|it| self.listings.contains_key(it));
        own.chain(self.by_node.get(&*node.name).into_iter().flatten().copied()).collect()
    }
}

fn profile(listings: &[Listing<'_>], node: Option<&str>, zone: Option<&str>) -> Profile {
    let describe = |listing: &Listing<'_>| {
        let api::Endpoint { conditions, node_name, hints, .. } = listing.endpoint;
        let relations = [
            node == Some(node_name),
            hints.for_nodes.is_empty(),
            hints.for_nodes.iter().any(|hint| node == Some(&hint.name)),
            hints.for_zones.is_empty(),
            hints.for_zones.iter().any(|hint| zone == Some(&hint.name)),
        ];
        (listing.slice_kind, [conditions.ready, conditions.serving, conditions.terminating], relations)
    };
    listings.iter().map(describe).collect()
}
