//! The pods behind addresses. A name that cannot be read is left out.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use k8s_openapi::api::discovery::v1::EndpointSlice;
use model::{Api, Query, Source, WorkloadKind};
use routing::ServiceName;
use service_model::{Slice, read_slices};

/// For how long a list is used. An address may pass to another pod.
const MAX_AGE: Duration = Duration::from_secs(5);

/// What an EndpointSlice says of an address.
#[derive(Clone, Default)]
pub struct Backend {
    pub pod: Option<String>,
    pub node: Option<String>,
}

/// Lists of one kind, by what they are of.
struct Cache<T>(HashMap<String, (Instant, HashMap<IpAddr, T>)>);

impl<T> Cache<T> {
    fn get(&mut self, key: &str, list: impl FnOnce() -> HashMap<IpAddr, T>) -> &HashMap<IpAddr, T> {
        self.0.retain(|_, (listed, _)| listed.elapsed() < MAX_AGE);
        let list = || {
            let listed = list();
            (Instant::now(), listed)
        };
        &self.0.entry(key.to_owned()).or_insert_with(list).1
    }
}

pub struct Names {
    source: Source,
    clients: Cache<String>,
    backends: Cache<Backend>,
}

impl Names {
    pub fn new(api: &Api) -> Self {
        Self {
            source: Source::Cluster(api.clone()),
            clients: Cache(HashMap::new()),
            backends: Cache(HashMap::new()),
        }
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
        self.clients.get(node, list).get(&ip).cloned()
    }

    /// The endpoints of a Service, which is written `NAMESPACE/NAME`.
    pub fn backends(&mut self, service: &str) -> &HashMap<IpAddr, Backend> {
        let list = || {
            let Some(service) = ServiceName::parse(service) else { return HashMap::new() };
            let (namespace, name) = service.parts();
            let query = Query::<EndpointSlice>::within(namespace).labelled([(api::SERVICE_LABEL, name)]);
            read_slices(&self.source, &query).unwrap_or_default().iter().flat_map(backends).collect()
        };
        self.backends.get(service, list)
    }
}

fn backends(slice: &Slice) -> impl Iterator<Item = (IpAddr, Backend)> {
    slice.object.endpoints.iter().filter_map(|endpoint| {
        let ip = Slice::address(endpoint)?;
        let node = Some(endpoint.node_name.clone()).filter(|name| !name.is_empty());
        Some((ip, Backend { pod: slice.pods.get(&ip).cloned(), node }))
    })
}
