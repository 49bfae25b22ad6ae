//! What routing needs to know of this node.

use std::net::IpAddr;

use ipnet::IpNet;

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

/// The parts of a Node that matter to its proxy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// Its primary address, then that of the other family if it has one.
    pub addresses: Vec<IpAddr>,
    /// Its pods' address ranges.
    pub pod_networks: Vec<IpNet>,
    /// Its zone, for hints.
    pub zone: Option<String>,
    /// Whether it is about to be removed, so that load balancers should stop using it.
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
