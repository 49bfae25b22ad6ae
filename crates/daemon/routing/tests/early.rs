//! The updates that may be applied before the first lists are complete.

#![allow(clippy::unwrap_used)]

use routing::{Router, Service, ServiceName, Slice};
use serde_json::{Value, json};

fn put_service(router: &mut Router, name: &str, number: u8, mut spec: Value) {
    (spec["clusterIP"], spec["ports"]) = (json!(format!("198.19.0.{number}")), json!([{"port": 80}]));
    let service = json!({"metadata": {"namespace": "test", "name": name}, "spec": spec});
    let service: api::Service = serde_json::from_value(service).unwrap();
    router.set_service((&service.metadata).into(), Service::new(&service));
}

fn put_slice(router: &mut Router, service: &str) {
    let metadata = json!({"namespace": "test", "name": service, "labels": {api::SERVICE_LABEL: service}});
    let slice: api::EndpointSlice =
        serde_json::from_value(json!({"metadata": metadata, "addressType": "IPv4"})).unwrap();
    router.set_slice((&slice.metadata).into(), Slice::new(&slice, "node"));
}

fn early(router: &mut Router) -> Vec<String> {
    router.early_updates().map(|update| update.service.to_string()).collect()
}

#[test]
fn only_a_plain_service_with_a_slice_goes_early_and_the_rest_stay_pending() {
    let mut router = Router::default();
    router.collect_early_updates(true);
    put_service(&mut router, "plain", 1, json!({}));
    put_service(&mut router, "external", 2, json!({"externalIPs": ["198.51.100.1"]}));
    put_service(&mut router, "sticky", 3, json!({"sessionAffinity": "ClientIP"}));
    put_service(&mut router, "no-slice", 4, json!({}));
    ["plain", "external", "sticky", "unlisted"].into_iter().for_each(|name| put_slice(&mut router, name));
    assert_eq!(early(&mut router), ["test/plain"]);
    let rest = Vec::from_iter(router.updates().map(|update| update.service.to_string()));
    assert_eq!(rest, ["test/external", "test/no-slice", "test/sticky", "test/unlisted"]);
}

#[test]
fn a_service_that_went_early_is_also_removed_early() {
    let mut router = Router::default();
    router.collect_early_updates(true);
    put_slice(&mut router, "web");
    put_service(&mut router, "web", 1, json!({}));
    assert_eq!(early(&mut router).len(), 1);
    router.set_service(ServiceName::new("test", "web"), None);
    let routes = Vec::from_iter(router.early_updates().flat_map(|update| update.routes));
    assert!(routes.len() == 2 && routes.iter().all(|(_, route)| route.is_none()), "{routes:?}");
}
