//! Tests of the whole library, on objects in memory.

use serde_json::{Value, json};

use crate::{Outcome, Question, Report, explain, source_from_files};

fn report(objects: &[Value]) -> Report {
    let files = files::parse(json!(objects).to_string().as_bytes(), "input").unwrap();
    let target = "web".parse().unwrap();
    let question = Question {
        target,
        namespace: None,
        node: None,
        from: None,
        asks_all_nodes: false,
        details_all_groups: false,
    };
    explain(&source_from_files(files, "default").unwrap(), &question, None).unwrap()
}

/// `object` with the fields of `patch` merged in.
fn with(mut object: Value, patch: Value) -> Value {
    let Value::Object(fields) = patch else { return patch };
    for (key, value) in fields {
        object[&key] = with(object[&key].take(), value);
    }
    object
}

fn service(spec: Value) -> Value {
    let usual = json!({"clusterIP": "198.19.0.1", "selector": {"app": "web"}, "ports": [{"port": 80}]});
    json!({"kind": "Service", "metadata": {"name": "web"}, "spec": with(usual, spec)})
}

fn node(number: usize, zone: usize) -> Value {
    let labels =
        json!({"topology.kubernetes.io/zone": format!("z{zone}"), "pool": format!("p{}", number / 2)});
    json!({"kind": "Node", "metadata": {"name": format!("n{number}"), "labels": labels}})
}

mod derived_endpoints {
    use super::*;

    /// The ready pod 198.18.0.N on the node nN.
    fn pod(n: u8, patch: Value) -> Value {
        let pod = json!({
            "kind": "Pod", "metadata": {"name": format!("web-{n}"), "labels": {"app": "web"}},
            "spec": {"nodeName": format!("n{n}")},
            "status": {"phase": "Running", "podIP": format!("198.18.0.{n}"), "conditions": [{"type": "Ready", "status": "True"}]},
        });
        with(pod, patch)
    }

    fn ready(n: u8) -> Value {
        pod(n, json!({}))
    }

    fn unready(n: u8) -> Value {
        pod(n, json!({"status": {"conditions": []}}))
    }

    fn terminating(n: u8) -> Value {
        pod(n, json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}))
    }

    fn with_port(n: u8, name: &str, number: u16) -> Value {
        pod(
            n,
            json!({"spec": {"containers": [{"name": "web", "ports": [{"name": name, "containerPort": number}]}]}}),
        )
    }

    /// The first group's endpoints, and then each one that is left out, with the id of the reason.
    fn endpoints(objects: &[Value]) -> Vec<String> {
        let report = report(objects);
        let paths = report.groups[0].frontends.iter().map(|frontend| &frontend.paths[0]);
        let used = paths.clone().flat_map(|path| &path.endpoints).map(|it| it.address.to_string());
        used.chain(paths.flat_map(|path| &path.left_out).map(|it| format!("{} {}", it.address, it.id)))
            .collect()
    }

    #[test]
    fn only_selected_pods_count() {
        let other = pod(2, json!({"metadata": {"labels": {"app": "db"}}}));
        assert_eq!(endpoints(&[service(json!({})), ready(1), other]), ["198.18.0.1:80"]);
    }

    #[test]
    fn an_unready_pod_is_left_out() {
        assert_eq!(endpoints(&[service(json!({})), unready(1)]), ["198.18.0.1:80 not-ready"]);
    }

    #[test]
    fn publish_not_ready_addresses_includes_an_unready_pod() {
        assert_eq!(
            endpoints(&[service(json!({"publishNotReadyAddresses": true})), unready(1)]),
            ["198.18.0.1:80"]
        );
    }

    #[test]
    fn a_terminating_pod_is_left_out_while_another_is_ready() {
        let found = endpoints(&[service(json!({})), ready(1), terminating(2)]);
        assert_eq!(found, ["198.18.0.1:80", "198.18.0.2:80 terminating"]);
    }

    #[test]
    fn a_terminating_pod_serves_if_none_is_ready() {
        assert_eq!(endpoints(&[service(json!({})), terminating(1)]), ["198.18.0.1:80"]);
    }

    #[test]
    fn a_finished_pod_is_not_listed() {
        assert_eq!(endpoints(&[service(json!({})), pod(1, json!({"status": {"phase": "Failed"}}))]), [""; 0]);
    }

    #[test]
    fn a_named_port_is_resolved_for_each_pod() {
        let web = service(json!({"ports": [{"port": 80, "targetPort": "http"}]}));
        let found =
            endpoints(&[web, with_port(1, "http", 81), with_port(2, "http", 82), with_port(3, "admin", 83)]);
        assert_eq!(found, ["198.18.0.1:81", "198.18.0.2:82", "198.18.0.3 no-such-port"]);
    }

    #[test]
    fn each_family_gets_its_own_address() {
        let web = service(json!({"clusterIPs": ["198.19.0.1", "2001:db8:3::1"]}));
        let pod = pod(1, json!({"status": {"podIPs": [{"ip": "198.18.0.1"}, {"ip": "2001:db8:2::1"}]}}));
        assert_eq!(endpoints(&[web, pod]), ["198.18.0.1:80", "[2001:db8:2::1]:80"]);
    }

    #[test]
    fn a_local_policy_follows_the_pods_node() {
        let found = endpoints(&[service(json!({"internalTrafficPolicy": "Local"})), ready(1), ready(2)]);
        assert_eq!(found, ["198.18.0.1:80", "198.18.0.2:80 other-node"]);
    }

    #[test]
    fn traffic_distribution_follows_the_nodes_zone() {
        let web = service(json!({"trafficDistribution": "PreferClose"}));
        let found = endpoints(&[web, ready(1), ready(2), node(1, 1), node(2, 2)]);
        assert_eq!(found, ["198.18.0.1:80", "198.18.0.2:80 zone-hint"]);
    }

    #[test]
    fn unknown_zones_are_an_assumption() {
        let report = report(&[service(json!({"trafficDistribution": "PreferClose"})), ready(1)]);
        assert!(report.assumed.iter().any(|it| it.contains("zone hints")), "{report:?}");
    }

    #[test]
    fn v1_endpoints_come_before_pods() {
        let subset = json!({"addresses": [{"ip": "198.18.0.8"}], "notReadyAddresses": [{"ip": "198.18.0.9"}], "ports": [{"port": 81}]});
        let listed = json!({"kind": "Endpoints", "metadata": {"name": "web"}, "subsets": [subset]});
        assert_eq!(
            endpoints(&[service(json!({})), ready(1), listed]),
            ["198.18.0.8:81", "198.18.0.9:81 not-ready"]
        );
    }

    #[track_caller]
    fn assert_cannot_tell(objects: &[Value]) {
        let report = report(objects);
        assert_eq!((report.outcome(), report.groups.len()), (Outcome::Unknown, 0), "{report:?}");
    }

    #[test]
    fn pods_of_another_namespace_cannot_tell() {
        assert_cannot_tell(&[service(json!({})), pod(1, json!({"metadata": {"namespace": "other"}}))]);
    }

    #[test]
    fn a_pod_that_was_never_applied_cannot_tell() {
        assert_cannot_tell(&[service(json!({})), pod(1, json!({"status": null}))]);
    }

    #[test]
    fn a_ready_pod_without_an_address_cannot_tell() {
        assert_cannot_tell(&[service(json!({})), pod(1, json!({"status": {"podIP": null}}))]);
    }

    #[test]
    fn pods_cannot_tell_for_a_service_without_a_selector() {
        assert_cannot_tell(&[service(json!({"selector": null})), ready(1)]);
    }
}

mod scaling {
    use model::placement;

    use super::*;

    /// A slice with an endpoint on each node.
    fn slice(nodes: usize, patch: impl Fn(usize) -> Value) -> Value {
        let endpoint = |n| {
            with(json!({"addresses": [format!("2001:db8::1:{n}")], "nodeName": format!("n{n}")}), patch(n))
        };
        json!({
            "kind": "EndpointSlice", "metadata": {"labels": {"kubernetes.io/service-name": "web"}},
            "addressType": "IPv6", "ports": [{"port": 80}], "endpoints": Vec::from_iter((0..nodes).map(endpoint)),
        })
    }

    /// Checks that ten times the nodes take about ten times the work. Every two nodes share a zone and a pool.
    #[track_caller]
    fn assert_linear(objects: impl Fn(usize) -> Vec<Value>) {
        let [small, large] = [30, 300].map(|nodes| {
            let mut objects = objects(nodes);
            objects.extend(
                (0..nodes).map(|n| node(n, n / 2)).chain([service(json!({"clusterIP": "2001:db8:3::1"}))]),
            );
            report(&objects).routed_endpoints
        });
        assert!(small > 0 && large <= 11 * small, "{small} endpoints were routed, and then {large}");
    }

    #[test]
    fn many_zones_take_linear_work() {
        assert_linear(|nodes| {
            vec![slice(nodes, |n| json!({"hints": {"forZones": [{"name": format!("z{}", n / 2)}]}}))]
        });
    }

    #[test]
    fn many_daemon_sets_take_linear_work() {
        let daemon_set = |pool| {
            let spec = json!({"nodeSelector": {"pool": format!("p{pool}")}, "containers": [{"command": ["kube-proxy"]}]});
            json!({"kind": "DaemonSet", "spec": {"template": {"spec": spec}}})
        };
        assert_linear(|nodes| (0..nodes / 2).map(daemon_set).chain([slice(nodes, |_| json!({}))]).collect());
    }

    #[test]
    fn endpoints_in_two_slices_take_linear_work() {
        assert_linear(|nodes| {
            vec![slice(nodes, |_| json!({})), slice(nodes, |_| json!({"conditions": {"ready": false}}))]
        });
    }

    #[test]
    fn a_daemon_set_is_tested_only_against_the_nodes_with_its_rarest_label() {
        let nodes: Vec<placement::Node> =
            serde_json::from_value((0..10).map(|n| node(n, 0)).collect()).unwrap();
        let term = json!({"matchExpressions": [{"key": "pool", "operator": "In", "values": ["p1"]}]});
        let affinity =
            json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
        let spec = json!({"nodeSelector": {"topology.kubernetes.io/zone": "z0"}, "affinity": {"nodeAffinity": affinity}});
        let index = crate::assignment::index_by_label(&Vec::from_iter(&nodes));
        let found = crate::assignment::candidates(&serde_json::from_value(spec).unwrap(), &index).unwrap();
        assert_eq!(Vec::from_iter(found.iter().map(|node| &*node.name)), ["n2", "n3"]);
    }
}
