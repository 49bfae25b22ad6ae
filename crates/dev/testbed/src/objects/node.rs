//! Nodes.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::{Object, strings};

/// A Node as the API server holds it. [`Node::object`](crate::Node::object) makes one for a live node.
#[derive(Clone, Debug)]
pub struct NodeObject(Value);

impl NodeObject {
    /// A Node with no address, pod CIDR or zone.
    pub fn new(name: &str) -> Self {
        let labels = json!({"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"});
        Self(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}}))
    }

    /// Replaces the Node's addresses with these InternalIPs.
    pub fn addresses(self, ips: impl IntoIterator<Item = IpAddr>) -> Self {
        let addresses: Value =
            ips.into_iter().map(|ip| json!({"type": "InternalIP", "address": ip})).collect();
        self.with(json!({"status": {"addresses": addresses}}))
    }

    /// Replaces the Node's pod CIDRs. The API server lets them be set only once.
    pub fn pod_cidrs(self, networks: impl IntoIterator<Item = IpNet>) -> Self {
        let networks = strings(networks);
        self.with(json!({"spec": {"podCIDR": networks.first(), "podCIDRs": networks}}))
    }

    /// Sets the zone label.
    pub fn zone(self, zone: &str) -> Self {
        self.label("topology.kubernetes.io/zone", zone)
    }
}

impl Object for NodeObject {
    fn from_json(json: Value) -> Self {
        Self(json)
    }

    fn json(&self) -> &Value {
        &self.0
    }
}
