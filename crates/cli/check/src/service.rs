//! The Service through which one node is checked. It has no selector, so that the check decides on its endpoints.

use std::net::IpAddr;

use k8s_openapi::api::core::v1 as core;
use kube::core::ObjectMeta;
use model::{Error, Object};
use node_pods::{Runner, Temporary};
use serde_json::{Value, json};

use crate::on_node::echo::PORTS;
use crate::path::Family;
use crate::pods::{NodePods, address};

/// The Service's port, by TCP and UDP, that leads to another node's pod.
pub const REMOTE_PORT: u16 = 80;
/// The Service's port that leads to the node's own pod.
pub const LOCAL_PORT: u16 = 81;

pub struct Service {
    pub cluster_ips: Vec<IpAddr>,
    /// The NodePort of [`REMOTE_PORT`], or why the cluster gave none.
    pub node_port: Result<u16, Error>,
    /// The node of the pod that [`REMOTE_PORT`] leads to, and the pod's port.
    pub endpoint: (String, u16),
    remote_slices: Vec<(Temporary, ObjectMeta, Family)>,
    _others: Vec<Temporary>,
}

impl Service {
    /// `remote` has the first endpoint of [`REMOTE_PORT`].
    pub fn create(runner: &Runner, own: &NodePods, remote: &NodePods) -> Result<Self, Error> {
        let create = |kind: &str| {
            let port = |name, protocol, port| json!({"name": name, "protocol": protocol, "port": port});
            let ports = [
                port("tcp", "TCP", REMOTE_PORT),
                port("udp", "UDP", REMOTE_PORT),
                port("local", "TCP", LOCAL_PORT),
            ];
            let spec = json!({"type": kind, "ipFamilyPolicy": "PreferDualStack", "ports": ports});
            let service =
                json!({"apiVersion": "v1", "kind": "Service", "metadata": runner.metadata(), "spec": spec});
            Temporary::create(&runner.api, service)
        };
        // A quota or a policy may forbid NodePorts, and the range may be full.
        let (service, refusal) = match create("NodePort") {
            Ok(service) => (service, None),
            Err(refusal) => (create("ClusterIP")?, Some(refusal)),
        };
        let spec = service.object.cast::<core::Service>().and_then(|it| it.spec).unwrap_or_default();
        let node_port = spec.ports.iter().flatten().find_map(|it| u16::try_from(it.node_port?).ok());
        let cluster_ips = Vec::from_iter(spec.cluster_ips.iter().flatten().filter_map(|it| it.parse().ok()));

        let (mut remote_slices, mut others) = (Vec::new(), Vec::new());
        for family in cluster_ips.iter().map(|ip| Family::of(*ip)) {
            let [local_metadata, metadata] = [(); 2].map(|()| slice_metadata(runner, service.object.name()));
            // The probes wait for the remote endpoint alone, so a proxy must get the local one first.
            let local = slice(&local_metadata, family, own, json!([{"name": "local", "port": PORTS[0]}]));
            others.push(Temporary::create(&runner.api, local)?);
            let created =
                Temporary::create(&runner.api, slice(&metadata, family, remote, remote_ports(PORTS[0])))?;
            remote_slices.push((created, metadata, family));
        }
        others.push(service);
        let node_port = refusal.map_or(Ok(node_port.unwrap_or_default()), Err);
        Ok(Self {
            cluster_ips,
            node_port,
            endpoint: (remote.node.clone(), PORTS[0]),
            remote_slices,
            _others: others,
        })
    }

    /// Makes [`REMOTE_PORT`] lead to this port of the pod in `remote`.
    pub fn set_endpoint(&mut self, runner: &Runner, remote: &NodePods, port: u16) -> Result<(), Error> {
        let endpoint = (remote.node.clone(), port);
        for (existing, metadata, family) in self.remote_slices.iter().filter(|_| endpoint != self.endpoint) {
            runner.api.replace(
                &existing.object,
                &Object::from_json(slice(metadata, *family, remote, remote_ports(port))),
            )?;
        }
        self.endpoint = endpoint;
        Ok(())
    }
}

fn slice_metadata(runner: &Runner, service: &str) -> ObjectMeta {
    let mut metadata = runner.metadata();
    let labels = [
        ("kubernetes.io/service-name", service),
        ("endpointslice.kubernetes.io/managed-by", "nodegate-check"),
    ];
    metadata
        .labels
        .get_or_insert_default()
        .extend(labels.map(|(key, value)| (key.to_owned(), value.to_owned())));
    metadata
}

fn slice(metadata: &ObjectMeta, family: Family, pods: &NodePods, ports: Value) -> Value {
    let endpoint = address(&pods.server, family).map(|ip| json!({"addresses": [ip], "nodeName": pods.node}));
    json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": metadata,
        "addressType": family,
        "endpoints": Vec::from_iter(endpoint),
        "ports": ports,
    })
}

fn remote_ports(port: u16) -> Value {
    json!([{"name": "tcp", "protocol": "TCP", "port": port}, {"name": "udp", "protocol": "UDP", "port": port}])
}
