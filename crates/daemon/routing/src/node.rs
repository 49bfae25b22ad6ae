//! What routing needs to know of this node.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use crate::{Schedule, Scheduler};

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

/// What routes depend on, besides Services and their endpoints.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeContext {
    /// This node's zone.
    pub zone: Option<String>,
    /// This node's primary addresses.
    pub node_addresses: Vec<IpAddr>,
    /// The addresses at which the proxy connects to API servers. A Service that has one of them as an externalIP or
    /// load balancer address may forward it only to API servers.
    pub api_servers: BTreeSet<SocketAddr>,
    /// Whether the `PreferSameTrafficDistribution` gate is off.
    pub ignores_node_hints: bool,
    /// Whether the `AllowServiceExternalIPs` gate is off.
    pub ignores_external_ips: bool,
    /// The scheduler of the Services that name none.
    pub scheduler: Scheduler,
    /// Whether the kernel lacks what `source-hash` needs.
    pub cannot_hash: bool,
}

impl NodeContext {
    /// How this node applies `scheduler`.
    pub(crate) fn schedule(&self, scheduler: Scheduler) -> Schedule {
        match scheduler {
            Scheduler::Random => Schedule::Random,
            Scheduler::RoundRobin => {
                // Neighbouring nodes begin with neighbouring endpoints.
                let first = match self.node_addresses.first() {
                    Some(IpAddr::V4(address)) => address.octets()[3],
                    Some(IpAddr::V6(address)) => address.octets()[15],
                    None => 0,
                };
                Schedule::RoundRobin { first }
            }
            Scheduler::SourceHash if self.cannot_hash => Schedule::Random,
            Scheduler::SourceHash => Schedule::SourceHash,
            Scheduler::LeastConnections => Schedule::LeastConnections,
        }
    }
}

/// The parts of a Node that matter to its proxy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// Its primary address, then that of the other family if it has one.
    pub addresses: Vec<IpAddr>,
    /// Its pods' address ranges.
    pub pod_networks: Vec<IpNet>,
    /// Its zone, for hints.
    pub zone: Option<String>,
    /// Whether the Node is being deleted or scaled down, so that load balancers should stop using it.
    pub is_leaving: bool,
}

impl From<&api::Node> for Node {
    fn from(node: &api::Node) -> Self {
        let of_type = |wanted: &'static str| {
            node.status.addresses.iter().filter(move |address| address.r#type == wanted)
        };
        let mut addresses: Vec<IpAddr> = Vec::new();
        for address in of_type("InternalIP")
            .chain(of_type("ExternalIP"))
            .filter_map(|it| api::parse_address(&it.address))
        {
            if addresses.iter().all(|known| known.is_ipv4() != address.is_ipv4()) {
                addresses.push(address);
            }
        }
        Self {
            addresses,
            pod_networks: node.spec.pod_cidrs.iter().filter_map(|text| api::parse_network(text)).collect(),
            zone: node.metadata.labels.get(ZONE_LABEL).filter(|zone| !zone.is_empty()).cloned(),
            is_leaving: node.metadata.deletion_timestamp.is_some()
                || node.spec.taints.iter().any(|taint| taint.key == AUTOSCALER_TAINT),
        }
    }
}
