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
    put_named_slice(router, service, service, json!({"addresses": ["198.18.0.1"], "nodeName": "node"}));
}

fn put_named_slice(router: &mut Router, name: &str, service: &str, endpoint: Value) {
    let metadata = json!({"namespace": "test", "name": name, "labels": {api::SERVICE_LABEL: service}});
    let slice = json!({"metadata": metadata, "addressType": "IPv4", "ports": [{"port": 80}], "endpoints": [endpoint]});
    let slice: api::EndpointSlice = serde_json::from_value(slice).unwrap();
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

#[test]
fn a_service_waits_for_the_slice_that_has_an_endpoint_for_this_node() {
    let terminating = json!({"ready": false, "serving": true, "terminating": true});
    for (spec, conditions) in [
        (json!({}), json!({"ready": false, "serving": false})),
        (json!({}), terminating),
        (json!({"internalTrafficPolicy": "Local"}), json!({"ready": true})),
    ] {
        let mut router = Router::default();
        router.collect_early_updates(true);
        put_service(&mut router, "web", 1, spec);
        let endpoint = json!({"addresses": ["198.18.1.1"], "nodeName": "other", "conditions": conditions});
        put_named_slice(&mut router, "first", "web", endpoint);
        assert_eq!((early(&mut router), router.has_updates()), (vec![], true), "{conditions}");
        put_slice(&mut router, "web");
        assert_eq!((early(&mut router), router.has_updates()), (vec!["test/web".into()], false));
    }
}
