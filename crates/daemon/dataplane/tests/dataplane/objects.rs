//! Objects written as JSON, and a router filled with them.

use std::net::IpAddr;

use dataplane::{Dataplane, Kernel, Layout, OnRefusal};
use netfilter::Family;
use routing::{Router, Service, Slice};
use serde_json::{Value, json};

pub const THIS_NODE: &str = "here";

pub fn service(name: &str, spec: Value) -> api::Service {
    serde_json::from_value(json!({ "metadata": { "namespace": "test", "name": name }, "spec": spec }))
        .unwrap()
}

/// A Service with the TCP port 80.
pub fn web(name: &str, cluster_ip: &str) -> api::Service {
    service(name, json!({ "clusterIP": cluster_ip, "ports": [{ "port": 80 }] }))
}

pub fn slice(name: &str, service: &str, body: Value) -> api::EndpointSlice {
    let mut slice: api::EndpointSlice = serde_json::from_value(body).unwrap();
    let metadata =
        json!({ "namespace": "test", "name": name, "labels": { "kubernetes.io/service-name": service } });
    slice.metadata = serde_json::from_value(metadata).unwrap();
    slice
}

/// The address of the pod with this number.
pub fn pod(number: u16) -> IpAddr {
    let [high, low] = number.to_be_bytes();
    [198, 18, high, low].into()
}

/// The one slice of a Service, with these pods on port 8080.
pub fn pods(service: &str, numbers: impl IntoIterator<Item = u16>) -> api::EndpointSlice {
    let endpoints: Vec<_> =
        numbers.into_iter().map(|it| json!({ "addresses": [pod(it)], "nodeName": THIS_NODE })).collect();
    slice(
        service,
        service,
        json!({ "addressType": "IPv4", "ports": [{ "port": 8080 }], "endpoints": endpoints }),
    )
}

pub trait Put {
    fn put_service(&mut self, service: &api::Service) -> &mut Self;
    fn put_slice(&mut self, slice: &api::EndpointSlice) -> &mut Self;
}

impl Put for Router {
    fn put_service(&mut self, service: &api::Service) -> &mut Self {
        self.set_service((&service.metadata).into(), Service::new(service));
        self
    }

    fn put_slice(&mut self, slice: &api::EndpointSlice) -> &mut Self {
        self.set_slice((&slice.metadata).into(), Slice::new(slice, THIS_NODE));
        self
    }
}

/// Loads an empty kernel.
pub fn load(kernel: &mut impl Kernel, router: &mut Router, layout: Layout) -> Dataplane {
    let nothing = Family::ALL.map(|family| (family, None)).into();
    Dataplane::reconcile(kernel, nothing, layout, None, router.updates(), OnRefusal::Fail).unwrap().0
}

/// `service` with this scheduler annotation.
pub fn scheduled(mut service: api::Service, scheduler: &str) -> api::Service {
    service.metadata.annotations.insert(routing::Scheduler::ANNOTATION.to_owned(), scheduler.to_owned());
    service
}
