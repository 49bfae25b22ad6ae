//! Helpers for the scenarios that count which endpoint gets how many connections.

use std::collections::BTreeMap;

use serde_json::json;
use testbed::{Endpoint, Host, Object, Pod, Service, Target};

pub fn scheduled(service: Service, scheduler: &str) -> Service {
    service.with(json!({"metadata": {"annotations": {"nodegate/scheduler": scheduler}}}))
}

pub fn endpoints(pods: &[&Pod]) -> Vec<Endpoint> {
    pods.iter().map(|pod| pod.endpoint()).collect()
}

/// The name of the host that answers a new connection, which must succeed.
pub fn backend(client: &Host, target: Target) -> String {
    client
        .probe(target)
        .unwrap_or_else(|failure| panic!("{} to {target}: {failure:?}", client.name()))
        .backend
}

pub fn tally(backends: impl IntoIterator<Item = String>) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    backends.into_iter().for_each(|name| *counts.entry(name).or_default() += 1);
    counts
}

/// The [`tally`] if each of `pods` answers `count` times.
pub fn each(pods: &[&Pod], count: usize) -> BTreeMap<String, usize> {
    pods.iter().map(|pod| (pod.name().to_owned(), count)).collect()
}
