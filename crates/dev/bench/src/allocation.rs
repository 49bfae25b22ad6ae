//! Gives many Services their ClusterIPs without the API server's allocator.
//!
//! Each allocation takes time in proportion to the addresses in use, so tens of thousands would take half an hour.

use serde_json::{Value, json};
use testbed::{Cluster, Object, Service};

/// The API server deletes an IPAddress that is over a minute old and has no Service. A future date prevents that.
const FUTURE: &str = "2999-01-01T00:00:00Z";
const PAST: &str = "2020-01-01T00:00:00Z";

/// Puts a minimal version of each Service into etcd, with the IPAddress of its `clusterIP`. The caller then writes the
/// Services through the API server, which validates and stores them like any other.
pub fn reserve(cluster: &Cluster, services: impl Iterator<Item = Service>) {
    let (addresses, minimal_services): (Vec<_>, Vec<_>) =
        services.enumerate().map(|(number, it)| (address(number, &it), minimal_service(number, &it))).unzip();
    cluster.etcd().put(&addresses);
    cluster.etcd().put(&minimal_services);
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

fn minimal_service(number: usize, service: &Service) -> (String, Value) {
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
