//! Nodes that behave alike are shown once, and only those.

use model::Source;
use serde_json::{Value, json};

use crate::{about_web, items, source_of};

fn node(number: usize, zone: usize) -> Value {
    let (high, low) = (number / 250, number % 250 + 1);
    json!({
        "kind": "Node",
        "metadata": {"name": format!("n{number}"), "labels": {"topology.kubernetes.io/zone": format!("z{zone}")}},
        "spec": {"podCIDRs": [format!("2001:db8:2:{number:x}::/64")]},
        "status": {"addresses": [{"type": "InternalIP", "address": format!("2001:db8:1::{high}:{low}")}]},
    })
}

fn slice(endpoints: &[Value]) -> Value {
    json!({
        "kind": "EndpointSlice", "metadata": {"labels": {"kubernetes.io/service-name": "web"}},
        "addressType": "IPv6", "ports": [{"port": 8080}], "endpoints": endpoints,
    })
}

fn service(internal: &str, external: &str, ranges: &[&str]) -> Value {
    json!({
        "kind": "Service", "metadata": {"name": "web"},
        "spec": {
            "type": "LoadBalancer", "clusterIP": "2001:db8:3::10",
            "ports": [{"port": 80, "nodePort": 30080}], "loadBalancerSourceRanges": ranges,
            "internalTrafficPolicy": internal, "externalTrafficPolicy": external,
        },
        "status": {"loadBalancer": {"ingress": [{"ip": "2001:db8:4::1"}]}},
    })
}

fn groups(files: &Source, node: Option<&str>) -> Value {
    json!(explain::explain(files, &about_web(node), None).unwrap())["groups"].take()
}

#[test]
fn five_thousand_nodes_with_endpoints_of_their_own_make_two_groups() {
    let endpoint = |number| json!({"addresses": [format!("2001:db8:2:{number:x}::5")], "nodeName": format!("n{number}")});
    let endpoints: Vec<_> = (0..4990).map(endpoint).collect();
    let objects = (0..5000).map(|number| node(number, number % 3)).chain(endpoints.chunks(100).map(slice));
    let groups = groups(&source_of(objects.chain([service("Local", "Local", &[])])), None);
    let summary = |group: &Value| {
        json!([items(&group["nodes"]).len(), group["shownFor"], group["frontends"][0]["paths"][0]["verdict"]])
    };
    assert_eq!(
        Value::from_iter(items(&groups).iter().map(summary)),
        json!([[4990, "n0", "forward"], [10, null, "drop"]])
    );
}

fn random_cluster(random: &mut fastrand::Rng, nodes: usize) -> Source {
    let (has_zone_hints, has_node_hints) = (random.bool(), random.u8(..4) == 0);
    let mut policy = || if random.bool() { "Local" } else { "Cluster" };
    let (internal, external) = (policy(), policy());
    let ranges = ["2001:db8:1::/126", "2001:db8:2:1::/64", "2001:db8:2:2::/80"];
    let mode = ["iptables", "nftables"][random.usize(..2)];
    let mut objects = vec![
        service(internal, external, &ranges[..random.usize(..4)]),
        json!({"kind": "KubeProxyConfiguration", "mode": mode, "clusterCIDR": "2001:db8:2::/62"}),
    ];
    for number in 0..nodes {
        let mut node = node(number, random.usize(..3));
        node["status"].as_object_mut().unwrap().retain(|_, _| random.u8(..8) > 0);
        objects.push(node);
    }
    for _ in 0..2 {
        let endpoint = |_| {
            // Few addresses, so that some come twice and some are a node's.
            let address =
                format!("2001:db8:{}::{}", if random.u8(..6) == 0 { 1 } else { 2 }, random.u8(1..9));
            let hint = |is_on: bool, name: String| Vec::from_iter(is_on.then(|| json!({"name": name})));
            json!({
                "addresses": [address], "nodeName": format!("n{}", random.usize(..nodes)),
                "conditions": {"ready": random.u8(..3) > 0, "serving": random.bool(), "terminating": random.bool()},
                "hints": {
                    "forZones": hint(has_zone_hints, format!("z{}", random.u8(..3))),
                    "forNodes": hint(has_node_hints, format!("n{}", random.usize(..nodes))),
                },
            })
        };
        objects.push(slice(&Vec::from_iter((0..4).map(endpoint))));
    }
    source_of(objects)
}

#[test]
fn each_node_behaves_as_its_group_says() {
    const NODES: usize = 10;
    let mut joined = 0;
    for seed in 0..200 {
        let files = random_cluster(&mut fastrand::Rng::with_seed(seed), NODES);
        let all = groups(&files, None);
        assert_eq!(items(&all).iter().map(|group| items(&group["nodes"]).len()).sum::<usize>(), NODES);
        joined += NODES - items(&all).len();
        for group in items(&all) {
            for name in items(&group["nodes"]) {
                let own = groups(&files, name.as_str());
                let essence = |group: &Value| {
                    let paths = items(&group["frontends"]).iter().flat_map(|it| items(&it["paths"]));
                    Vec::from_iter(paths.map(essence))
                };
                assert_eq!(essence(&own[0]), essence(group), "{name} with seed {seed}");
            }
        }
    }
    assert!(joined > 200, "hardly any nodes were grouped: {joined}");
}

/// A path, without what each node has of its own.
fn essence(path: &Value) -> Value {
    let reason = path["reason"].as_str().unwrap();
    let is_own = reason.contains("is Local") || reason.contains("hinted for the node");
    let endpoints =
        Vec::from_iter(items(&path["endpoints"]).iter().filter(|_| !is_own).map(|it| &it["address"]));
    json!([path["from"], path["verdict"], reason, path["onlyFrom"], path["source"], endpoints])
}
