//! Finds the pods of nodegate's proxy, and chooses those to ask.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, anyhow, ensure};
use k8s_openapi::api::core::v1::Secret;
use model::daemon::{Daemon, PerNodeFlags, Program, Resolved, SAMPLE_NODE_ADDRESS};
use model::{Api, Component, KUBE_SYSTEM, ObjectRef, Query, Source, Workload, WorkloadKind};

const DEFAULT_METRICS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 10249);

/// A running proxy.
#[derive(Clone)]
pub struct ProxyPod {
    pub node: String,
    pub pod: ObjectRef,
    pub container: String,
    /// Where a process in the pod reaches the metrics port.
    pub metrics: SocketAddr,
}

/// The proxies to ask.
pub struct Sample {
    /// Sorted by node.
    pub pods: Vec<ProxyPod>,
    /// How many nodes they were chosen from.
    pub running: usize,
}

impl Sample {
    /// The proxy of `node`, or else at most `limit` proxies. They are chosen by a hash of the node's name, so that they
    /// spread over node pools and are the same each time.
    pub fn take(api: &Api, node: Option<&str>, limit: u16) -> Result<Self> {
        let mut pods =
            running(api, node).map_err(|cause| anyhow!("cannot find the proxy's pods: {cause}"))?;
        let place = node.map_or("in this cluster".to_owned(), |node| format!("on a node called {node}"));
        ensure!(!pods.is_empty(), "no pod of nodegate's proxy is running {place}; see `nodegate status`");
        let running = pods.len();
        pods.sort_by_cached_key(|pod| dataplane::draw(dataplane::stable_hash(&pod.node), 0));
        pods.truncate(limit.into());
        pods.sort_by(|one, other| one.node.cmp(&other.node));
        Ok(Self { pods, running })
    }
}

/// One proxy for each node that has any, preferably one that is not terminating.
pub fn running(api: &Api, node: Option<&str>) -> Result<Vec<ProxyPod>, model::Error> {
    let if_proxy = |it: &Workload| Daemon::recognise(it).filter(|it| it.program == Program::NodegateProxy);
    let daemon_sets = |namespace| api.list(&WorkloadKind::DaemonSet.within(namespace));
    let daemon_sets = daemon_sets("").or_else(|_| daemon_sets(KUBE_SYSTEM))?;
    let owners = daemon_sets.iter().filter(|it| if_proxy(it).is_some());
    let mut queries: Vec<Query<Workload>> =
        owners.map(|it| WorkloadKind::Pod.within(it.namespace()).labelled(&it.match_labels)).collect();
    if queries.is_empty() {
        // They may be static pods.
        queries.push(WorkloadKind::Pod.within(KUBE_SYSTEM).labelled(Component::Proxy.labels()));
    }
    // Pods with the same flags and files have the same address, so the files are fetched once.
    let (mut by_node, mut addresses) = (BTreeMap::new(), BTreeMap::new());
    for query in queries {
        api.for_each(&node.into_iter().fold(query, Query::on_node), |pod| {
            let is_running = pod.status.phase.as_deref() == Some("Running");
            let (Some(daemon), Some(node), true) = (if_proxy(&pod), &pod.pod_spec.node_name, is_running)
            else {
                return;
            };
            let container = daemon.container.name.clone();
            let settings =
                (daemon.arguments.clone(), Vec::from_iter(daemon.config_maps().map(str::to_owned)));
            let mut metrics = *addresses.entry(settings).or_insert_with(|| metrics_address(api, daemon));
            if metrics.ip().to_string() == SAMPLE_NODE_ADDRESS {
                pod.status.host_ip.iter().flat_map(|it| it.parse()).for_each(|ip| metrics.set_ip(ip));
            }
            if !pod.is_terminating() || !by_node.contains_key(node) {
                by_node.insert(
                    node.clone(),
                    ProxyPod { node: node.clone(), pod: pod.reference, container, metrics },
                );
            }
        })?;
    }
    Ok(by_node.into_values().collect())
}

/// The default, if the settings cannot be read.
fn metrics_address(api: &Api, daemon: Daemon) -> SocketAddr {
    let source = Source::Cluster(api.clone());
    let fetch = |object: &ObjectRef| match object.is::<Secret>() {
        true => Err(model::Error::Status { code: 403, message: "Secrets are not read".to_owned() }),
        false => source.require(object),
    };
    Resolved::new(daemon, PerNodeFlags::Sample, &fetch)
        .config()
        .map_or(DEFAULT_METRICS, |it| it.local_metrics_address())
}
