//! `explain --all`, on files and on a real API server without any proxy.

use std::process::Command;

use serde_json::{Value, json};
use testbed::{Cluster, Endpoint, EndpointSlice, Family, Object, Service, ranges, sealed};

use crate::{Answer, NODEGATE, SHOP, explain, items, shop_with};

fn service(name: &str, number: u8, spec: Value) -> Value {
    let own = json!({"clusterIP": format!("198.19.0.{number}"), "ports": [{"port": 80}]});
    json!({"kind": "Service", "spec": own.with(spec)}).named(name)
}

fn slice(service: &str, endpoint: Value) -> Value {
    let endpoints = [json!({"addresses": ["198.18.1.5"], "nodeName": "a"}).with(endpoint)];
    let slice = json!({"kind": "EndpointSlice", "addressType": "IPv4", "ports": [{"port": 80}], "endpoints": endpoints});
    slice.named(service).label("kubernetes.io/service-name", service)
}

/// Each broken Service with the ids of its problems.
fn broken(answer: &Answer) -> Vec<String> {
    let ids =
        |it: &Value| Vec::from_iter(items(&it["problems"]).iter().flat_map(|it| it["id"].as_str())).join(" ");
    items(&answer.json()["broken"])
        .iter()
        .map(|it| format!("{} {}", it["service"].as_str().unwrap(), ids(it)))
        .collect()
}

#[test]
fn only_the_broken_services_are_listed_the_worst_first() {
    let shared = json!({"externalIPs": ["198.51.100.1"]});
    let objects = json!([
        json!({"kind": "Node"}).named("a"),
        json!({"kind": "Node"}).named("b"),
        service("a-winner", 1, shared.clone()),
        slice("a-winner", json!({})),
        service("b-loser", 2, shared),
        slice("b-loser", json!({})),
        service("edge", 3, json!({"type": "NodePort", "externalTrafficPolicy": "Local"})),
        slice("edge", json!({})),
        service("headless", 4, json!({"clusterIP": "None"})),
        service("local", 5, json!({"internalTrafficPolicy": "Local"})),
        slice("local", json!({})),
        service("unready", 6, json!({})),
        slice("unready", json!({"conditions": {"ready": false}})),
    ]);
    let answer = explain(&objects.to_string(), "--all -o json").is(1, &[r#""services": 6"#]);
    let expected = [
        "default/unready connections-refused",
        "default/b-loser address-conflict",
        "default/local no-local-endpoints",
    ];
    assert_eq!(broken(&answer), expected);
}

#[test]
fn a_selector_is_matched_within_its_own_namespace() {
    let pod =
        json!({"kind": "Pod", "spec": {"containers": [{"name": "web"}]}}).named("web-a").label("app", "web");
    let web = |namespace| {
        json!({"kind": "Service", "spec": {"selector": {"app": "web"}, "ports": [{"port": 80}]}})
            .named("web")
            .in_namespace(namespace)
    };
    let objects = json!([pod.in_namespace("shop"), web("shop"), web("bank")]).to_string();
    assert_eq!(broken(&explain(&objects, "--all -o json")), ["bank/web selector-matches-nothing"]);
    explain(&objects, "--all -n bank").is(1, &["in the namespace shop"]);
    explain(&objects, "--all -n shop").is(0, &["Checked 1 Service: 0 broken"]);
}

cases! {
    the_text_gives_each_problem_and_the_next_command: explain(SHOP, "--all")
        .is(1, &["Checked 1 Service: 1 broken", "web-c (container web: CrashLoopBackOff)", "on 1 node (worker-3)", "`nodegate explain shop/web`"]);
    a_critical_cause_is_not_repeated_as_a_refusal:
        explain(&shop_with("{app: web}\n    ports", "{app: wep}\n    ports").replace("ports: [{port: 8080}]", "ports: []"), "--all")
            .is(1, &["matches no pod"]).lacks("are refused");
    unknown_endpoints_are_no_success:
        explain(&service("web", 1, json!({})).to_string(), "--all").is(2, &["0 broken, cannot tell for 1"]);
    files_without_a_service_are_no_success: explain(SHOP, "--all -n bank").is(2, &["there is no Service in the namespace bank"]);
    a_target_is_refused: explain(SHOP, "--all shop/web").is(2, &["cannot be used with"]);
}

#[test]
fn a_cluster_without_any_proxy_is_checked() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let run = || {
            let mut command = Command::new(NODEGATE);
            command.args(["explain", "--all", "--kubeconfig"]).arg(cluster.admin_kubeconfig());
            Answer::of(cluster.gateway().run(|| command.output()).unwrap())
        };
        let web = cluster.api().create(Service::new("web").tcp("http", 80));
        run().is(1, &["Checked 2 Services: 1 broken", "default/web has no selector and no EndpointSlice"]);
        let endpoint = Endpoint::new("pod", ranges::EXTERNAL.nth(1), "a", "z");
        cluster.api().create(EndpointSlice::new(&web, Family::V4, 8080).endpoints([endpoint]));
        run().is(0, &["Checked 2 Services: 0 broken"]);
    });
}
