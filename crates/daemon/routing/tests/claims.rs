//! Which Service gets a contested frontend, and the size limits. The `services` suite checks the choice of
//! endpoints.
#![allow(clippy::unwrap_used)]

use routing::{
    Action, Basis, MAX_ENDPOINTS, NodeContext, Notice, Router, Service, ServiceName, Slice, Update,
};
use serde_json::{Value, json};

const SHARED: &str = "198.51.100.1";

fn put_service(router: &mut Router, name: &str, year: u32, mut spec: Value, balancers: &[&str]) {
    spec["ports"] = spec.get("ports").cloned().unwrap_or(json!([{ "port": 80 }]));
    let (namespace, name) = name.split_once('/').unwrap_or(("test", name));
    let service = json!({
        "metadata": { "namespace": namespace, "name": name, "creationTimestamp": format!("{year}-01-01T00:00:00Z") },
        "spec": spec,
        "status": { "loadBalancer": { "ingress": balancers.iter().map(|ip| json!({ "ip": ip })).collect::<Vec<_>>() } },
    });
    let service: api::Service = serde_json::from_value(service).unwrap();
    router.set_service((&service.metadata).into(), Service::new(&service));
}

fn endpoints(count: usize) -> Vec<Value> {
    (0..count).map(|it| json!({ "addresses": [format!("198.18.{}.{}", it / 256, it % 256)] })).collect()
}

fn put_endpoints(router: &mut Router, service: &str, endpoints: &[Value]) {
    let (namespace, service) = service.split_once('/').unwrap_or(("test", service));
    let slice = json!({
        "metadata": { "namespace": namespace, "name": service, "labels": { "kubernetes.io/service-name": service } },
        "addressType": "IPv4",
        "ports": [{ "port": 8080 }],
        "endpoints": endpoints,
    });
    let slice: api::EndpointSlice = serde_json::from_value(slice).unwrap();
    router.set_slice((&slice.metadata).into(), Slice::new(&slice, "here"));
}

/// The owner of the shared address after the pending updates, and the Services that get a notice.
fn outcome(router: &mut Router) -> (Option<String>, Vec<String>) {
    let updates: Vec<_> = router.updates().collect();
    let routes = updates.iter().flat_map(|update| &update.routes);
    let owner =
        routes.rev().find(|(frontend, _)| frontend.to_string() == format!("{SHARED}:80/TCP")).unwrap();
    let told =
        updates.iter().filter(|update| !update.notices.is_empty()).map(|update| update.service.to_string());
    (owner.1.as_ref().map(|route| route.service.to_string()), told.collect())
}

#[test]
fn a_cluster_ip_beats_a_balancer_which_beats_an_external_ip_and_then_age_decides() {
    let mut router = Router::default();
    let mut claim = |name, year, spec, balancers: &[&str]| {
        put_service(&mut router, name, year, spec, balancers);
        let (owner, told) = outcome(&mut router);
        format!("{} over {}", owner.unwrap(), told.join(" "))
    };
    let external = |number: u8| json!({ "clusterIP": format!("198.19.0.{number}"), "externalIPs": [SHARED] });
    assert_eq!(claim("z", 2020, external(1), &[]), "test/z over ");
    assert_eq!(claim("a", 2019, external(2), &[]), "test/a over test/z");
    assert_eq!(claim("lb", 2022, json!({ "clusterIP": "198.19.0.3" }), &[SHARED]), "test/lb over test/a");
    assert_eq!(claim("own", 2023, json!({ "clusterIP": SHARED }), &[]), "test/own over test/lb");
    assert_eq!(claim("own", 2023, json!({ "clusterIP": "None" }), &[]), "test/lb over ");
}

#[test]
fn a_change_to_one_of_many_claimants_concerns_at_most_one_other() {
    let mut router = Router::default();
    let put = |router: &mut Router, number: u32, affinity: &str| {
        let ip = format!("198.19.0.{number}");
        let spec = json!({ "clusterIP": ip, "externalIPs": [SHARED], "sessionAffinity": affinity });
        put_service(router, &format!("web-{number}"), 2000 + number, spec, &[]);
    };
    // Each update's Service, and how many routes and lost frontends it has.
    let work = |router: &mut Router| {
        Vec::from_iter(
            router.updates().map(|it| format!("{} {} {}", it.service, it.routes.len(), it.lost.len())),
        )
    };
    (1..=200).for_each(|number| put(&mut router, number, "None"));
    assert_eq!(work(&mut router).len(), 200);

    put(&mut router, 1, "ClientIP");
    assert_eq!(work(&mut router), ["test/web-1 3 0"], "the winner is edited");
    put(&mut router, 7, "ClientIP");
    assert_eq!(work(&mut router), ["test/web-7 2 1"], "a loser is edited");
    router.set_service(ServiceName::new("test", "web-7"), None);
    assert_eq!(work(&mut router), ["test/web-7 2 0"], "a loser is deleted");
    router.set_service(ServiceName::new("test", "web-1"), None);
    assert_eq!(work(&mut router), ["test/web-1 2 0", "test/web-2 3 0"], "the winner is deleted");
}

#[test]
fn an_address_is_given_up_when_an_api_server_appears_there() {
    let mut router = Router::default();
    put_service(&mut router, "web", 2020, json!({ "clusterIP": "198.19.0.1", "externalIPs": [SHARED] }), &[]);
    assert_eq!(outcome(&mut router), (Some("test/web".into()), vec![]));
    let api_servers = [format!("{SHARED}:80").parse().unwrap()].into();
    router.set_node_context(NodeContext { api_servers, ..NodeContext::default() });
    assert_eq!(outcome(&mut router), (None, vec!["test/web".into()]));
}

/// A router whose proxy reaches two API servers at the shared address.
fn behind_the_shared_address() -> Router {
    let mut router = Router::default();
    let api_servers = [format!("{SHARED}:80").parse().unwrap()].into();
    router.set_node_context(NodeContext { api_servers, zone: Some("east".into()), ..NodeContext::default() });
    put_endpoints(&mut router, "default/kubernetes", &endpoints(2));
    router
}

#[test]
fn the_api_servers_address_goes_to_the_best_claim_that_leads_to_them() {
    let mut router = behind_the_shared_address();
    for (number, name) in [(1, "older"), (2, "newer")] {
        let spec = json!({ "clusterIP": format!("198.19.0.{number}"), "externalIPs": [SHARED] });
        put_service(&mut router, name, 2020 + number, spec, &[]);
    }
    put_endpoints(&mut router, "older", &endpoints(3)[2..]);
    put_endpoints(&mut router, "newer", &endpoints(2));
    assert_eq!(outcome(&mut router), (Some("test/newer".into()), vec!["test/older".into()]));

    put_endpoints(&mut router, "default/kubernetes", &endpoints(3));
    assert_eq!(outcome(&mut router), (Some("test/older".into()), vec!["test/newer".into()]));
    put_endpoints(&mut router, "default/kubernetes", &[]);
    router.revisit_all();
    assert_eq!(outcome(&mut router), (Some("test/older".into()), vec!["test/newer".into()]));
    put_endpoints(&mut router, "older", &[]);
    assert_eq!(outcome(&mut router), (Some("test/newer".into()), vec!["test/older".into()]));
}

#[test]
fn nothing_ties_the_node_to_one_api_server_and_a_servers_own_address_is_never_taken() {
    let (mut router, mut hinted) = (behind_the_shared_address(), endpoints(2));
    for (endpoint, zone) in hinted.iter_mut().zip(["east", "west"]) {
        endpoint["hints"] = json!({ "forZones": [{ "name": zone }] });
    }
    let spec = json!({ "clusterIP": "198.19.0.1", "sessionAffinity": "ClientIP" });
    put_service(&mut router, "api", 2020, spec, &[SHARED]);
    let spec =
        json!({ "clusterIP": "198.19.0.2", "externalIPs": ["198.18.0.1"], "ports": [{ "port": 8080 }] });
    put_service(&mut router, "own", 2020, spec, &[]);
    for service in ["api", "own"] {
        put_endpoints(&mut router, service, &hinted);
    }
    let routes: Vec<_> = router.updates().flat_map(|update| update.routes).collect();
    let spread = |address: &str| {
        let (_, route) = routes.iter().find(|(frontend, _)| frontend.to_string() == address).unwrap();
        let Action::Forward(forward) = &route.as_ref()?.action else { panic!("{route:?}") };
        Some((forward.endpoints.targets.len(), forward.affinity.is_some()))
    };
    assert_eq!(spread("198.19.0.1:80/TCP"), Some((1, true)));
    assert_eq!(spread(&format!("{SHARED}:80/TCP")), Some((2, false)));
    assert_eq!(spread("198.18.0.1:8080/TCP"), None);
}

#[test]
fn the_api_and_dns_come_first() {
    let mut router = Router::default();
    for (number, name) in ["a/a", "kube-system/kube-dns", "default/kubernetes", "b/b"].into_iter().enumerate()
    {
        put_service(&mut router, name, 2020, json!({ "clusterIP": format!("198.19.0.{number}") }), &[]);
    }
    let order: Vec<_> = router.updates().map(|update| update.service.to_string()).collect();
    assert_eq!(order, ["default/kubernetes", "kube-system/kube-dns", "a/a", "b/b"]);
}

fn only_update(spec: Value, endpoints: &[Value]) -> Update {
    let mut router = Router::default();
    put_service(&mut router, "web", 2020, spec, &[]);
    put_endpoints(&mut router, "web", endpoints);
    router.updates().next().unwrap()
}

#[test]
fn past_the_limit_on_endpoints_the_rest_are_left_out_with_a_notice() {
    let update = only_update(json!({ "clusterIP": "198.19.0.1" }), &endpoints(MAX_ENDPOINTS + 1));
    let Action::Forward(forward) = &update.routes[0].1.as_ref().unwrap().action else { panic!("{update:?}") };
    assert_eq!((forward.endpoints.targets.len(), forward.endpoints.basis), (MAX_ENDPOINTS, Basis::Ready));
    assert_eq!(update.notices, [Notice::TooManyEndpoints]);
}

#[test]
fn an_enormous_service_keeps_its_cluster_ip_and_loses_addresses_past_the_limit() {
    let addresses: Vec<_> =
        (0..2000).map(|number| format!("198.19.{}.{}", 1 + number / 256, number % 256)).collect();
    let update =
        only_update(json!({ "clusterIP": "198.19.255.1", "externalIPs": addresses }), &endpoints(1000));
    let served: Vec<_> =
        update.routes.iter().filter(|(_, route)| route.is_some()).map(|(it, _)| it.to_string()).collect();
    assert!(served.len() < 510 && served.contains(&"198.19.255.1:80/TCP".to_owned()), "{}", served.len());
    assert_eq!(update.notices, [Notice::TooLarge(500_000)]);
}

#[test]
fn past_its_limit_affinity_is_dropped_and_traffic_goes_on() {
    let addresses: Vec<_> = (1..=10).map(|number| format!("198.51.100.{number}")).collect();
    let update = only_update(
        json!({ "clusterIP": "198.19.0.1", "externalIPs": addresses, "sessionAffinity": "ClientIP" }),
        &endpoints(1000),
    );
    let is_sticky = |(_, route): &(_, Option<routing::Route>)| match &route.as_ref()?.action {
        Action::Forward(forward) => Some(forward.affinity.is_some()),
        Action::Reject => None,
    };
    assert_eq!(
        update.routes.iter().filter_map(is_sticky).collect::<Vec<_>>(),
        [&[true; 10][..], &[false]].concat()
    );
    assert_eq!(update.notices, [Notice::TooLargeForAffinity(10_000)]);
}

#[test]
fn limits_count_only_the_endpoints_that_can_get_traffic() {
    let unready = json!({ "ready": false, "serving": false });
    let terminating = json!({ "ready": false, "terminating": true });
    for (conditions, frontends) in [(unready, 2000), (terminating, 100)] {
        let mut endpoints = endpoints(1000);
        endpoints[3..].iter_mut().for_each(|endpoint| endpoint["conditions"] = conditions.clone());
        let addresses: Vec<_> =
            (0..frontends).map(|it| format!("198.19.{}.{}", 1 + it / 256, it % 256)).collect();
        let spec =
            json!({ "clusterIP": "198.19.0.1", "externalIPs": addresses, "sessionAffinity": "ClientIP" });
        let update = only_update(spec, &endpoints);
        assert!(update.routes.iter().all(|(_, route)| route.is_some()));
        assert_eq!(update.notices, []);
    }
}
