//! Stores the cluster's Services and EndpointSlices, and recomputes the routes of only those that changed.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, hash_map};
use std::net::{IpAddr, SocketAddr};

use crate::api_servers::ApiServers;
use crate::desired::{self, DesiredRoutes};
use crate::interner::Interner;
use crate::owners::{Claim, Owners};
use crate::select::Candidates;
use crate::{
    Action, Basis, Ejection, Forward, Frontend, FrontendAddress, HealthCheck, Load, NodeContext, Notice,
    Protocol, Reasons, Route, Scheduler, Service, ServiceName, Slice, SliceName, claim, ejection, service,
    slice,
};

/// The Services that other pods need in order to start. They are routed first.
const ESSENTIAL: [(&str, &str); 4] = [
    ("default", "kubernetes"),
    ("kube-system", "kube-dns"),
    ("kube-system", "coredns"),
    ("kube-system", "kube-dns-upstream"),
];

/// The result of changes to one Service, to be applied in one transaction.
#[derive(Debug)]
pub struct Update {
    /// The Service.
    pub service: ServiceName,
    /// Each frontend that the Service owns, with its route if it gets one, and each that it gave up and nobody took.
    pub routes: Vec<(Frontend, Option<Route>)>,
    /// The frontends that it claims and another Service owns. Their routes are in that Service's updates.
    pub lost: Vec<Frontend>,
    /// Its health-check ports.
    pub health_checks: Vec<HealthCheck>,
    /// What the Service asks for and does not get.
    pub notices: Vec<Notice>,
    /// How many of its ports drop connections because a Local policy finds no endpoint here: for IPv4 then
    /// IPv6, under the internal then the external policy.
    pub without_local_endpoints: [[u32; 2]; 2],
}

impl Update {
    /// Whether each port has a ready endpoint. Otherwise a slice that is not listed yet may hold one, and connections
    /// would be refused, dropped or sent to terminating pods for no reason.
    fn is_ready(&self) -> bool {
        self.routes.iter().all(|(frontend, route)| match route.as_ref().map(|route| &route.action) {
            Some(Action::Forward(forward)) => forward.endpoints.basis != Basis::Terminating,
            Some(Action::Reject) => matches!(frontend, Frontend::OtherPorts(_)),
            None => true,
        })
    }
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
    context: NodeContext,
    api_servers: ApiServers,
    entries: HashMap<ServiceName, Box<Entry>>,
    slice_owners: HashMap<SliceName, ServiceName>,
    owners: Owners,
    service_ports: Interner<service::Port>,
    slice_ports: Interner<slice::Port>,
    /// For each claimed frontend on an API server address, the strongest claimant whose endpoints include API
    /// servers.
    api_owners: HashMap<Frontend, Option<ServiceName>>,
    /// The open connections of the `least-connections` Services that have any.
    loads: HashMap<ServiceName, Load>,
    /// The ejections of the Services that have any.
    ejections: HashMap<ServiceName, Vec<Ejection>>,
    /// The Services whose routes must be recomputed, each with the frontends that it owned before.
    changed: BTreeMap<ServiceName, Vec<Frontend>>,
    /// The Services whose objects changed since the last [`Self::early_updates`], while those are wanted.
    recent: Option<Vec<ServiceName>>,
}

impl Router {
    /// Adds, changes or, with `None`, removes a Service. Returns whether anything changed.
    pub fn set_service(&mut self, name: ServiceName, mut service: Option<Service>) -> bool {
        if self.service(&name) == service.as_ref() {
            return false;
        }
        let entry = self.entries.entry(name);
        // Share one allocation of the name with the slices.
        let name = entry.key().clone();
        if let Some(service) = &mut service {
            service.name = name.clone();
            self.service_ports.share(&mut service.ports);
        }
        let created = service.as_ref().map_or(0, |service| service.created);
        let mut new_claims = service.as_ref().map(claim::claims).unwrap_or_default();
        let old = std::mem::replace(&mut entry.or_default().service, service);
        let claim = |kind| Claim { kind, created, service: name.clone() };
        let mut owned = Vec::new();
        for frontend in old.iter().flat_map(|old| claim::claims(old).into_keys()) {
            let is_first = self.owners.claimants(frontend).next() == Some(&name);
            if is_first || self.winner(frontend) == Some(&name) {
                owned.push(frontend);
            }
            self.set_claim(frontend, &name, new_claims.remove(&frontend).map(claim));
        }
        for (frontend, kind) in new_claims {
            self.set_claim(frontend, &name, Some(claim(kind)));
        }
        let pending = self.mark_changed(name);
        pending.extend(owned);
        pending.sort_unstable();
        pending.dedup();
        true
    }

    /// Adds, changes or, with `None`, removes a slice. Returns whether anything changed.
    pub fn set_slice(&mut self, name: SliceName, slice: Option<Slice>) -> bool {
        let old = self.slice_owners.remove(&name).and_then(|owner| {
            let slices = &mut self.entries.get_mut(&owner)?.slices;
            Some(slices.remove(slices.binary_search_by(|known| known.name.cmp(&name)).ok()?))
        });
        let has_changed = old != slice;
        let owners = [&old, &slice].map(|slice| slice.as_ref().map(|slice| slice.service.clone()));
        if let Some(mut slice) = slice {
            if self.api_servers.follow(&slice) {
                self.revisit_where(|service| service.external.is_some());
            }
            self.slice_ports.share(&mut slice.ports);
            let entry = self.entries.entry(slice.service.clone());
            // Share one allocation of the name with the Service.
            slice.service = entry.key().clone();
            self.slice_owners.insert(slice.name.clone(), slice.service.clone());
            let slices = &mut entry.or_default().slices;
            slices.reserve_exact(1);
            slices.insert(slices.partition_point(|known| known.name < name), slice);
        }
        for owner in owners.into_iter().flatten().filter(|_| has_changed) {
            self.mark_changed(owner);
        }
        has_changed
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

    /// Replaces the node context, and marks the Services that the change affects.
    pub fn set_node_context(&mut self, context: NodeContext) {
        let old = std::mem::replace(&mut self.context, context);
        let new = &self.context;
        let schedules = |it: &NodeContext| (it.scheduler, Scheduler::ALL.map(|each| it.schedule(each)));
        if (&old.zone, old.ignores_node_hints, schedules(&old))
            != (&new.zone, new.ignores_node_hints, schedules(new))
        {
            self.revisit_all();
        } else if old != *new {
            self.revisit_where(|service| service.external.is_some());
        }
    }

    /// Replaces the counts of open connections, and marks the Services whose counts differ.
    pub fn set_loads(&mut self, loads: HashMap<ServiceName, Load>) {
        for name in replace_map(&mut self.loads, loads).into_iter().filter(|it| self.entries.contains_key(it))
        {
            self.changed.entry(name).or_default();
        }
    }

    /// Replaces the ejections, and marks the Services whose ejections differ. Returns whether any do.
    pub fn set_ejections(&mut self, ejections: HashMap<ServiceName, Vec<Ejection>>) -> bool {
        let names = replace_map(&mut self.ejections, ejections);
        for name in names.iter().filter(|it| self.entries.contains_key(*it)) {
            self.changed.entry(name.clone()).or_default();
        }
        !names.is_empty()
    }

    /// Those of a Service's ejections that the limits allow at some frontend.
    pub fn ejections_in_force(&self, name: &ServiceName) -> BTreeSet<Ejection> {
        let routes = self.desired_routes(name).routes;
        routes.values().filter_map(Route::forward).flat_map(Forward::ejections_in_force).collect()
    }

    /// The other endpoints of the same TCP port that a NetworkPolicy would treat as it treats `endpoint`. A policy
    /// always admits a pod's own node, so a local endpoint says nothing of a remote one. `None` if `endpoint` is not one of
    /// the Service's.
    pub fn endpoints_like(&self, name: &ServiceName, endpoint: SocketAddr) -> Option<Vec<SocketAddr>> {
        let Entry { service, slices } = &**self.entries.get(name)?;
        let numbered = slices.iter().flat_map(|it| it.ports.iter()).filter(|it| it.number == endpoint.port());
        let names = HashSet::<_>::from_iter(numbered.map(|it| &it.name));
        let is_candidate =
            |port: &&service::Port| port.protocol == Protocol::Tcp && names.contains(&port.name);
        service.as_ref()?.ports.iter().filter(is_candidate).find_map(|port| {
            let all = Candidates::usable(slices, port, endpoint.is_ipv6());
            let is_local = all.get(endpoint)?.is_local;
            let others = all.iter().filter(|(target, it)| *target != endpoint && (is_local || !it.is_local));
            Some(others.map(|(target, _)| *target).collect())
        })
    }

    /// Marks every Service as changed, so that [`Self::updates`] yields all of them.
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

    /// The Service with this name, if the proxy handles it.
    pub fn service(&self, name: &ServiceName) -> Option<&Service> {
        self.entries.get(name)?.service.as_ref()
    }

    /// Those of `addresses` at which some Service has a port. It looks at every frontend.
    pub fn claimed(&self, addresses: &BTreeSet<IpAddr>) -> BTreeSet<IpAddr> {
        let claimed = |frontend| match frontend {
            Frontend::Port(FrontendAddress::Address(address), ..) => addresses.get(&address).copied(),
            _ => None,
        };
        self.owners.frontends().filter_map(claimed).collect()
    }

    /// Whether a slice of this name is known.
    pub fn has_slice(&self, name: &SliceName) -> bool {
        self.slice_owners.contains_key(name)
    }

    /// Explains the route of a port that some Service claims.
    pub fn reasons(&self, frontend: Frontend) -> Option<Reasons> {
        let entry = self.entries.get(self.winner(frontend)?)?;
        crate::reasons::reasons(
            entry.service.as_ref()?,
            &entry.slices,
            &self.context,
            &self.api_servers,
            frontend,
        )
    }

    /// Whether [`Self::updates`] has anything.
    pub fn has_updates(&self) -> bool {
        !self.changed.is_empty()
    }

    /// Takes all pending updates, those of the [`ESSENTIAL`] Services first. Each is computed lazily.
    pub fn updates(&mut self) -> impl Iterator<Item = Update> {
        self.choose_api_owners();
        let mut changed = std::mem::take(&mut self.changed);
        let essential =
            ESSENTIAL.iter().filter(|_| changed.len() > 1).map(|(space, name)| ServiceName::new(space, name));
        let essential: Vec<_> = essential.collect();
        let first: Vec<_> = essential.iter().filter_map(|name| changed.remove_entry(name)).collect();
        first.into_iter().chain(changed).map(|(name, owned_before)| self.update(name, owned_before))
    }

    /// Starts or stops collecting for [`Self::early_updates`].
    pub fn collect_early_updates(&mut self, is_wanted: bool) {
        self.recent = is_wanted.then(Vec::new);
    }

    /// Takes those updates since the last call that can be applied while other Services and slices are still unknown.
    /// The rest stay for [`Self::updates`].
    pub fn early_updates(&mut self) -> impl Iterator<Item = Update> {
        let mut names = self.recent.as_mut().map(std::mem::take).unwrap_or_default();
        names.dedup();
        names.into_iter().filter_map(|name| {
            let owned_before = self.changed.get(&name)?.clone();
            let is_candidate = match self.entries.get(&name).map(Box::as_ref) {
                Some(Entry { service: Some(service), slices }) => {
                    // Services that have chains of their own load far quicker together.
                    let has_chains = service.affinity_seconds.is_some()
                        || service.scheduler_or(self.context.scheduler) == Scheduler::RoundRobin;
                    // An external address may yet go to another Service.
                    service.external.is_none()
                        && !slices.is_empty()
                        && (!has_chains || ESSENTIAL.contains(&name.parts()))
                }
                // It is either deleted or not listed yet.
                _ => !owned_before.is_empty(),
            };
            let update = is_candidate.then(|| self.update(name, owned_before)).filter(Update::is_ready)?;
            self.changed.remove(&update.service);
            Some(update)
        })
    }

    fn update(&self, name: ServiceName, owned_before: Vec<Frontend>) -> Update {
        let DesiredRoutes { routes: mut own, mut notices, without_local_endpoints } =
            self.desired_routes(&name);
        let entry = self.entries.get(&name).and_then(|entry| Some((entry.service.as_ref()?, &entry.slices)));
        let claimed = entry.map(|(service, _)| claim::claims(service)).unwrap_or_default();
        let (mut routes, mut lost) = (Vec::new(), Vec::new());
        // Include the frontends that are claimed but got no route, so that an earlier route of theirs is removed.
        for frontend in BTreeSet::from_iter(claimed.keys().copied().chain(owned_before)) {
            let route = own.remove(&frontend);
            match self.winner(frontend).filter(|winner| **winner != name) {
                None => routes.push((frontend, route)),
                Some(winner) => {
                    lost.extend(claimed.contains_key(&frontend).then_some(frontend));
                    notices.extend(route.map(|_| Notice::Taken(frontend, winner.clone())));
                }
            }
        }
        Update {
            routes,
            lost,
            health_checks: entry
                .map(|(service, slices)| desired::health_checks(service, slices))
                .unwrap_or_default(),
            notices: notices.into_iter().collect(),
            without_local_endpoints,
            service: name,
        }
    }

    fn winner(&self, frontend: Frontend) -> Option<&ServiceName> {
        let api_owner = self.api_owners.get(&frontend).and_then(Option::as_ref);
        api_owner.or_else(|| self.owners.claimants(frontend).next())
    }

    /// Picks the owner of each frontend on an API server address. The strongest claim does not simply win there:
    /// one without API servers as endpoints gets no route, and must not displace a Service that has them.
    fn choose_api_owners(&mut self) {
        let mut old = std::mem::take(&mut self.api_owners);
        for frontend in self.api_servers.frontends(&self.context) {
            let (claimants, known) = (|| self.owners.claimants(frontend), old.remove(&frontend).flatten());
            if claimants().next().is_none() {
                continue;
            }
            let owner = match claimants().chain(&known).any(|name| self.changed.contains_key(name)) {
                true => {
                    claimants().find(|name| self.desired_routes(name).routes.contains_key(&frontend)).cloned()
                }
                false => known.clone(),
            };
            for name in claimants().filter(|_| owner != known) {
                self.changed.entry(name.clone()).or_default();
            }
            self.api_owners.insert(frontend, owner);
        }
    }

    fn desired_routes(&self, name: &ServiceName) -> DesiredRoutes {
        match self.entries.get(name).map(Box::as_ref) {
            Some(Entry { service: Some(service), slices }) => {
                let load = self.loads.get(name);
                let mut desired =
                    desired::desired_routes(service, slices, &self.context, &self.api_servers, load);
                if let Some(wanted) = self.ejections.get(name) {
                    ejection::eject(&mut desired.routes, wanted);
                }
                desired
            }
            _ => DesiredRoutes::default(),
        }
    }

    /// Replaces one Service's claim to a frontend. A change of winner concerns only the old and the new one: telling
    /// every loser would make a series of changes take quadratic time.
    fn set_claim(&mut self, frontend: Frontend, service: &ServiceName, claim: Option<Claim>) {
        let created = |name: &ServiceName| {
            self.entries.get(name).and_then(|entry| entry.service.as_ref()).map_or(0, |it| it.created)
        };
        for name in self.owners.set(frontend, service, claim, created).into_iter().flatten() {
            self.changed.entry(name).or_default();
        }
    }

    /// Marks a Service as changed, and drops its entry if it has neither an object nor slices left.
    fn mark_changed(&mut self, name: ServiceName) -> &mut Vec<Frontend> {
        if let hash_map::Entry::Occupied(entry) = self.entries.entry(name.clone())
            && entry.get().service.is_none()
            && entry.get().slices.is_empty()
        {
            entry.remove();
        }
        if let Some(recent) = &mut self.recent {
            recent.push(name.clone());
        }
        self.changed.entry(name).or_default()
    }
}

/// Replaces a map, and returns the keys whose values differ.
fn replace_map<T: PartialEq>(
    map: &mut HashMap<ServiceName, T>,
    new: HashMap<ServiceName, T>,
) -> Vec<ServiceName> {
    let old = std::mem::replace(map, new);
    old.keys().chain(map.keys()).filter(|name| old.get(*name) != map.get(*name)).cloned().collect()
}
