//! The pods behind addresses. A name that cannot be read is left out.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use k8s_openapi::api::discovery::v1::EndpointSlice;
use model::{Api, Query, Source, WorkloadKind};
use routing::ServiceName;
use service_model::{Slice, read_slices};

/// For how long a list is used, since an address may pass to another pod. It is shorter for an address that it lacks.
const MAX_AGE: Duration = Duration::from_secs(30);
const MAX_AGE_IF_UNKNOWN: Duration = Duration::from_secs(5);
/// Lists hold up the output. They may take this long, and after that a fifth of the time.
const FIRST_BUDGET: Duration = Duration::from_secs(3);
const PAUSE_FACTOR: u32 = 5;

/// What an EndpointSlice says of an address.
#[derive(Clone, Default)]
pub struct Backend {
    pub pod: Option<String>,
    pub node: Option<String>,
}

/// Lists of one kind, by what they are of.
struct Cache<T> {
    lists: HashMap<String, (Instant, HashMap<IpAddr, T>)>,
    /// The lists have used up their share of the time until then.
    budget_used_until: Instant,
}

impl<T: Clone> Cache<T> {
    fn new() -> Self {
        Self { lists: HashMap::new(), budget_used_until: Instant::now() }
    }

    fn get(&mut self, key: &str, ip: IpAddr, list: impl FnOnce() -> HashMap<IpAddr, T>) -> Option<T> {
        let start = Instant::now();
        self.lists.retain(|_, (listed, _)| listed.elapsed() < MAX_AGE);
        let is_fresh = |(listed, all): &(Instant, HashMap<_, _>)| {
            all.contains_key(&ip) || listed.elapsed() < MAX_AGE_IF_UNKNOWN
        };
        if !self.lists.get(key).is_some_and(is_fresh)
            && self.budget_used_until < start + FIRST_BUDGET * PAUSE_FACTOR
        {
            let all = list();
            self.lists.insert(key.to_owned(), (Instant::now(), all));
            self.budget_used_until = self.budget_used_until.max(start) + start.elapsed() * PAUSE_FACTOR;
        }
        self.lists.get(key)?.1.get(&ip).cloned()
    }
}

pub struct Names {
    source: Source,
    clients: Cache<String>,
    backends: Cache<Backend>,
}

impl Names {
    pub fn new(api: &Api) -> Self {
        Self { source: Source::Cluster(api.clone()), clients: Cache::new(), backends: Cache::new() }
    }

    /// The pod of `node` that has this address, as `NAMESPACE/NAME`. Host-network pods cannot be told apart.
    pub fn client(&mut self, node: &str, ip: IpAddr) -> Option<String> {
        let list = || {
            let mut pods = HashMap::new();
            let _ = self.source.for_each(&WorkloadKind::Pod.within("").on_node(node), |pod| {
                let ips = pod.status.pod_ips.iter().flatten().filter_map(|it| api::parse_address(&it.ip));
                let own = ips.filter(|_| !pod.is_on_host_network() && !pod.has_finished);
                pods.extend(own.map(|ip| (ip, format!("{}/{}", pod.namespace(), pod.name()))));
            });
            pods
        };
        self.clients.get(node, ip, list)
    }

    /// An endpoint of a Service, which is written `NAMESPACE/NAME`.
    pub fn backend(&mut self, service: &str, ip: IpAddr) -> Option<Backend> {
        let list = || {
            let Some(service) = ServiceName::parse(service) else { return HashMap::new() };
            let (namespace, name) = service.parts();
            let query = Query::<EndpointSlice>::within(namespace).labelled([(api::SERVICE_LABEL, name)]);
            read_slices(&self.source, &query).unwrap_or_default().iter().flat_map(backends).collect()
        };
        self.backends.get(service, ip, list)
    }
}

fn backends(slice: &Slice) -> impl Iterator<Item = (IpAddr, Backend)> {
    slice.object.endpoints.iter().filter_map(|endpoint| {
        let ip = Slice::address(endpoint)?;
        let node = Some(endpoint.node_name.clone()).filter(|name| !name.is_empty());
        Some((ip, Backend { pod: slice.pods.get(&ip).cloned(), node }))
    })
}
