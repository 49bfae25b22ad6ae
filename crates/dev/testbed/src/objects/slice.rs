//! EndpointSlices and their endpoints.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;

use serde_json::{Value, json};

use super::{Object, merge};
use crate::{DualStack, Family, Service};

/// An EndpointSlice, as the slice controller would write it.
#[derive(Clone, Debug)]
pub struct EndpointSlice(Value);

/// One pod's entry, for a slice of either family.
#[derive(Clone, Debug)]
pub struct Endpoint {
    ips: DualStack<IpAddr>,
    fields: Value,
}

impl EndpointSlice {
    /// An empty slice that maps every port of `service` to `target_port`. It is named after the Service
    /// and the family, so a further slice of the same family needs [`Object::named`].
    pub fn new(service: &Service, family: Family, target_port: u16) -> Self {
        let port = |port: &Value| {
            let name = port["name"].as_str().unwrap_or_default();
            json!({"name": name, "protocol": port["protocol"], "port": target_port})
        };
        Self(json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "name": format!("{}-{family}", service.name()).to_lowercase(),
                "namespace": service.json()["metadata"]["namespace"],
                "labels": {
                    "kubernetes.io/service-name": service.name(),
                    "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io",
                },
            },
            "addressType": family.to_string(),
            "ports": service.ports().iter().map(port).collect::<Value>(),
            "endpoints": [],
        }))
    }

    /// Replaces the slice's endpoints.
    pub fn endpoints(mut self, endpoints: impl IntoIterator<Item = Endpoint>) -> Self {
        let family = if self.0["addressType"] == "IPv4" { Family::V4 } else { Family::V6 };
        let namespace = self.0["metadata"]["namespace"].clone();
        let entry = |Endpoint { ips, fields }| {
            let mut entry = json!({"addresses": [ips[family]], "targetRef": {"namespace": namespace}});
            merge(&mut entry, fields);
            entry
        };
        self.0["endpoints"] = endpoints.into_iter().map(entry).collect();
        self
    }
}

impl Endpoint {
    /// A ready pod. Nothing has to exist at its addresses.
    pub fn new(pod: &str, ips: DualStack<IpAddr>, node: &str, zone: &str) -> Self {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(pod);
        let uid = format!("{:08x}-0000-4000-8000-{:012x}", hash >> 32, hash & 0xffff_ffff_ffff);
        let fields =
            json!({"nodeName": node, "zone": zone, "targetRef": {"kind": "Pod", "name": pod, "uid": uid}});
        Self { ips, fields }.conditions(true, true, false)
    }

    /// Marks the pod as failing its readiness probe.
    pub fn unready(self) -> Self {
        self.conditions(false, false, false)
    }

    /// Marks the pod as terminating but still serving.
    pub fn terminating(self) -> Self {
        self.conditions(false, true, true)
    }

    /// Sets the three conditions.
    pub fn conditions(self, ready: bool, serving: bool, terminating: bool) -> Self {
        self.with(json!({"conditions": {"ready": ready, "serving": serving, "terminating": terminating}}))
    }

    /// Hints that the endpoint should serve clients in `zone`.
    pub fn for_zone(self, zone: &str) -> Self {
        self.with(json!({"hints": {"forZones": [{"name": zone}]}}))
    }

    /// Hints that the endpoint should serve clients on `node`.
    pub fn for_node(self, node: &str) -> Self {
        self.with(json!({"hints": {"forNodes": [{"name": node}]}}))
    }

    /// Applies a JSON merge patch to the entry.
    pub fn with(mut self, patch: Value) -> Self {
        merge(&mut self.fields, patch);
        self
    }
}

impl Object for EndpointSlice {
    fn from_json(json: Value) -> Self {
        Self(json)
    }

    fn json(&self) -> &Value {
        &self.0
    }
}
