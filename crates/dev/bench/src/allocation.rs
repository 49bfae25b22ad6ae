//! Gives many Services their ClusterIPs without the API server's allocator.
//!
//! That takes time in proportion to the addresses in use, so tens of thousands would take it half an hour.

use serde_json::{Value, json};
use testbed::{Cluster, Object, Service};

/// The server deletes an address that has been without its Service for a minute, so these are never that old.
const FUTURE: &str = "2999-01-01T00:00:00Z";
const PAST: &str = "2020-01-01T00:00:00Z";

/// Puts an outline of each Service into etcd, with the IPAddress of its `clusterIP`. The caller then writes the
/// Services through the API server, which validates and stores them like any other.
pub fn reserve(cluster: &Cluster, services: impl Iterator<Item = Service>) {
    let (addresses, outlines): (Vec<_>, Vec<_>) =
        services.enumerate().map(|(number, it)| (address(number, &it), outline(number, &it))).unzip();
    cluster.etcd().put(&addresses);
    cluster.etcd().put(&outlines);
}

fn address(number: usize, service: &Service) -> (String, Value) {
    let ip = service.json()["spec"]["clusterIP"].as_str().expect("the Service names its address");
    let labels = json!({
        "ipaddress.kubernetes.io/ip-family": "IPv4",
        "ipaddress.kubernetes.io/managed-by": "ipallocator.k8s.io",
    });
    let object = json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "IPAddress",
        "metadata": {"name": ip, "uid": uid(1, number), "creationTimestamp": FUTURE, "labels": labels},
        "spec": {"parentRef": {"resource": "services", "namespace": "default", "name": service.name()}},
    });
    (format!("/registry/ipaddresses/{ip}"), object)
}

fn outline(number: usize, service: &Service) -> (String, Value) {
    let spec = &service.json()["spec"];
    let object = Service::new(service.name())
        .families(&[testbed::Family::V4])
        .spec(json!({"clusterIP": spec["clusterIP"], "clusterIPs": [spec["clusterIP"]]}))
        .with(json!({"metadata": {"uid": uid(2, number), "creationTimestamp": PAST}}));
    (format!("/registry/services/specs/default/{}", service.name()), object.json().clone())
}

fn uid(kind: u8, number: usize) -> String {
    format!("{kind:08x}-0000-4000-8000-{number:012x}")
}
