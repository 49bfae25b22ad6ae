//! Keeps the cluster's objects, and works out the routes of only what changed.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, hash_map};
use std::net::{IpAddr, SocketAddr};

use crate::api_servers::ApiServers;
use crate::claim::{self, Title, Wishes};
use crate::{Frontend, HealthCheck, Notice, Reasons, Route, Service, ServiceName, Slice, SliceName};

/// The Services without which nothing else starts, so they are routed first.
const ESSENTIAL: [(&str, &str); 4] = [
    ("default", "kubernetes"),
    ("kube-system", "kube-dns"),
    ("kube-system", "coredns"),
    ("kube-system", "kube-dns-upstream"),
];

/// What routes depend on, besides Services and their endpoints.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeContext {
    /// This node's zone.
    pub zone: Option<String>,
    /// This node's primary addresses.
    pub node_addresses: Vec<IpAddr>,
    /// Where the proxy connects to API servers. An externalIP or balancer address on one may lead only to them.
    pub api_servers: BTreeSet<SocketAddr>,
    /// Whether the `PreferSameTrafficDistribution` gate is off.
    pub ignores_node_hints: bool,
    /// Whether the `AllowServiceExternalIPs` gate is off.
    pub ignores_external_ips: bool,
}

/// All that follows from changes to one Service, to be applied together.
#[derive(Debug)]
pub struct Update {
    /// The Service.
    pub service: ServiceName,
    /// Each frontend that it asks for or gave up, with the route that it now has, which may be another Service's.
    pub routes: Vec<(Frontend, Option<Route>)>,
    /// Its health-check ports.
    pub health_checks: Vec<HealthCheck>,
    /// What it asks for and does not get.
    pub notices: Vec<Notice>,
    /// How many of its ports drop connections because a Local policy finds no endpoint here: for IPv4 then
    /// IPv6, under the internal then the external policy.
    pub without_local_endpoints: [[u32; 2]; 2],
}

/// A Service's claim to a frontend. The least wins, so every node picks the same.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    title: Title,
    created: i64,
    service: ServiceName,
}

#[derive(Default)]
struct Entry {
    service: Option<Service>,
    /// Sorted by name, so that the order of events cannot matter.
    slices: Vec<Slice>,
}

/// The Services and endpoints of a cluster, as one node routes them.
#[derive(Default)]
pub struct Router {
    surroundings: NodeContext,
    api_servers: ApiServers,
    entries: HashMap<ServiceName, Box<Entry>>,
    slice_owners: HashMap<SliceName, ServiceName>,
    /// Sorted, best first; nearly always of length one.
    claims: HashMap<Frontend, Vec<Claim>>,
    /// For each claimed frontend of the API servers, the best claimant that leads to them, if any does.
    api_owners: HashMap<Frontend, Option<ServiceName>>,
    /// The Services to work out again, with the frontends that each has given up.
    changed: BTreeMap<ServiceName, Vec<Frontend>>,
}

impl Router {
    /// Adds, changes or, with `None`, removes a Service. Returns whether that is news.
    pub fn set_service(&mut self, name: ServiceName, service: Option<Service>) -> bool {
        if self.service(&name) == service.as_ref() {
            return false;
        }
        let new_claims = service.as_ref().map(|service| (claim::claims(service), service.created));
        let old = std::mem::replace(&mut self.entries.entry(name.clone()).or_default().service, service);
        let given_up: Vec<_> = old.iter().flat_map(claim::claims).map(|(frontend, _)| frontend).collect();
        for frontend in &given_up {
            self.edit_claims(*frontend, |claims| claims.retain(|claim| claim.service != name));
        }
        if let Some((claims, created)) = new_claims {
            for (frontend, title) in claims {
                self.edit_claims(frontend, |claims| {
                    claims.reserve_exact(1);
                    claims.push(Claim { title, created, service: name.clone() });
                });
            }
        }
        let pending = self.touch(name);
        pending.extend(given_up);
        pending.sort_unstable();
        pending.dedup();
        true
    }

    /// Adds, changes or, with `None`, removes a slice. Returns whether that is news.
    pub fn set_slice(&mut self, name: SliceName, slice: Option<Slice>) -> bool {
        let old = self.slice_owners.remove(&name).and_then(|owner| {
            let slices = &mut self.entries.get_mut(&owner)?.slices;
            Some(slices.remove(slices.binary_search_by(|known| known.name.cmp(&name)).ok()?))
        });
        let is_news = old != slice;
        let owners = [&old, &slice].map(|slice| slice.as_ref().map(|slice| slice.service.clone()));
        if let Some(mut slice) = slice {
            if self.api_servers.follow(&slice) {
                self.revisit_where(|service| service.external.is_some());
            }
            let entry = self.entries.entry(slice.service.clone());
            // Share the name's text with the Service.
            slice.service = entry.key().clone();
            self.slice_owners.insert(slice.name.clone(), slice.service.clone());
            let slices = &mut entry.or_default().slices;
            slices.reserve_exact(1);
            slices.insert(slices.partition_point(|known| known.name < name), slice);
        }
        for owner in owners.into_iter().flatten().filter(|_| is_news) {
            self.touch(owner);
        }
        is_news
    }

    /// Makes these the only Services. Returns how many changed.
    pub fn replace_services(&mut self, services: Vec<Service>) -> usize {
        let kept: HashSet<_> = services.iter().map(|service| &service.name).collect();
        let gone: Vec<_> = self.entries.keys().filter(|name| !kept.contains(name)).cloned().collect();
        let changes = gone.into_iter().map(|name| (name, None));
        let changes =
            changes.chain(services.into_iter().map(|service| (service.name.clone(), Some(service))));
        changes.map(|(name, service)| usize::from(self.set_service(name, service))).sum()
    }

    /// Makes these the only slices. Returns how many changed.
    pub fn replace_slices(&mut self, slices: Vec<Slice>) -> usize {
        let kept: HashSet<_> = slices.iter().map(|slice| &slice.name).collect();
        let gone: Vec<_> = self.slice_owners.keys().filter(|name| !kept.contains(name)).cloned().collect();
        let changes = gone.into_iter().map(|name| (name, None));
        let changes = changes.chain(slices.into_iter().map(|slice| (slice.name.clone(), Some(slice))));
        changes.map(|(name, slice)| usize::from(self.set_slice(name, slice))).sum()
    }

    /// Changes what all routes depend on.
    pub fn set_node_context(&mut self, surroundings: NodeContext) {
        let old = std::mem::replace(&mut self.surroundings, surroundings);
        let new = &self.surroundings;
        if (&old.zone, old.ignores_node_hints) != (&new.zone, new.ignores_node_hints) {
            self.revisit_all();
        } else if old != *new {
            self.revisit_where(|service| service.external.is_some());
        }
    }

    /// Has every Service come out of [`Self::updates`] again.
    pub fn revisit_all(&mut self) {
        self.revisit_where(|_| true);
    }

    fn revisit_where(&mut self, is_affected: impl Fn(&Service) -> bool) {
        for service in
            self.entries.values().filter_map(|entry| entry.service.as_ref()).filter(|it| is_affected(it))
        {
            self.changed.entry(service.name.clone()).or_default();
        }
    }

    /// A Service that is carried.
    pub fn service(&self, name: &ServiceName) -> Option<&Service> {
        self.entries.get(name)?.service.as_ref()
    }

    /// What lies behind the route of a port that some Service claims.
    pub fn reasons(&self, frontend: Frontend) -> Option<Reasons> {
        let entry = self.entries.get(self.winner(frontend)?)?;
        crate::reasons::reasons(
            entry.service.as_ref()?,
            &entry.slices,
            &self.surroundings,
            &self.api_servers,
            frontend,
        )
    }

    /// Whether [`Self::updates`] has anything.
    pub fn has_updates(&self) -> bool {
        !self.changed.is_empty()
    }

    /// Takes all pending updates, the essential Services' first. Each is worked out when it is asked for.
    pub fn updates(&mut self) -> impl Iterator<Item = Update> {
        self.choose_api_owners();
        let mut changed = std::mem::take(&mut self.changed);
        let essential =
            ESSENTIAL.iter().filter(|_| changed.len() > 1).map(|(space, name)| ServiceName::new(space, name));
        let essential: Vec<_> = essential.collect();
        let first: Vec<_> = essential.iter().filter_map(|name| changed.remove_entry(name)).collect();
        first.into_iter().chain(changed).map(|(name, given_up)| self.update(name, given_up))
    }

    fn update(&self, name: ServiceName, given_up: Vec<Frontend>) -> Update {
        let Wishes { routes: mut own, mut notices, without_local_endpoints } = self.wishes(&name);
        let entry = self.entries.get(&name).and_then(|entry| Some((entry.service.as_ref()?, &entry.slices)));
        // What it claims but does not wish for was refused, and must go if it is there.
        let claimed = entry.iter().flat_map(|(service, _)| claim::claims(service).into_keys());
        let frontends: BTreeSet<_> = claimed.chain(given_up).collect();
        let mut others = BTreeMap::new();
        let mut route = |frontend: Frontend| {
            let winner = self.winner(frontend)?;
            if *winner == name {
                return own.remove(&frontend);
            }
            if own.contains_key(&frontend) {
                notices.insert(Notice::Taken(frontend, winner.clone()));
            }
            others.entry(winner).or_insert_with(|| self.wishes(winner)).routes.remove(&frontend)
        };
        Update {
            routes: frontends.into_iter().map(|frontend| (frontend, route(frontend))).collect(),
            health_checks: entry
                .map(|(service, slices)| claim::health_checks(service, slices))
                .unwrap_or_default(),
            notices: notices.into_iter().collect(),
            without_local_endpoints,
            service: name,
        }
    }

    fn winner(&self, frontend: Frontend) -> Option<&ServiceName> {
        let api_owner = self.api_owners.get(&frontend).and_then(Option::as_ref);
        api_owner.or_else(|| Some(&self.claims.get(&frontend)?.first()?.service))
    }

    /// A claim that is refused must not keep the frontend from a Service that does lead to the API servers.
    fn choose_api_owners(&mut self) {
        let mut old = std::mem::take(&mut self.api_owners);
        for frontend in self.api_servers.frontends(&self.surroundings) {
            let Some(claims) = self.claims.get(&frontend) else { continue };
            let (claimants, known) =
                (|| claims.iter().map(|claim| &claim.service), old.remove(&frontend).flatten());
            let owner = match claimants().chain(&known).any(|name| self.changed.contains_key(name)) {
                true => claimants().find(|name| self.wishes(name).routes.contains_key(&frontend)).cloned(),
                false => known.clone(),
            };
            for name in claimants().filter(|_| owner != known) {
                self.changed.entry(name.clone()).or_default();
            }
            self.api_owners.insert(frontend, owner);
        }
    }

    fn wishes(&self, name: &ServiceName) -> Wishes {
        match self.entries.get(name).map(Box::as_ref) {
            Some(Entry { service: Some(service), slices }) => {
                claim::wishes(service, slices, &self.surroundings, &self.api_servers)
            }
            _ => Wishes::default(),
        }
    }

    /// Changes who claims a frontend. When the winner changes, the other claimants' notices do too.
    fn edit_claims(&mut self, frontend: Frontend, edit: impl FnOnce(&mut Vec<Claim>)) {
        let claims = self.claims.entry(frontend).or_default();
        let winner = claims.first().cloned();
        edit(claims);
        claims.sort_unstable();
        if claims.is_empty() {
            self.claims.remove(&frontend);
        } else if claims.first() != winner.as_ref() {
            for claim in claims {
                self.changed.entry(claim.service.clone()).or_default();
            }
        }
    }

    /// Notes that a Service changed, and forgets it if nothing of it is left.
    fn touch(&mut self, name: ServiceName) -> &mut Vec<Frontend> {
        if let hash_map::Entry::Occupied(entry) = self.entries.entry(name.clone())
            && entry.get().service.is_none()
            && entry.get().slices.is_empty()
        {
            entry.remove();
        }
        self.changed.entry(name).or_default()
    }
}
