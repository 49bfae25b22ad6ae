//! `uncovered-node`, beside the real DaemonSet controller.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::{Value, json};
use testbed::{NodeObject, Object, eventually};

use crate::NODEGATE;
use crate::harness::{TestCluster, daemon_set, pod_spec, workload};

tests! {
    missed_nodes_are_named_and_reached,
    generated_placements_agree_with_the_controller,
}

const ID: &str = "uncovered-node";
const NODES: usize = 16;
const DAEMON_SETS: usize = 60;
const EFFECTS: [&str; 3] = ["NoSchedule", "NoExecute", "PreferNoSchedule"];
const TAINTS: [&str; 7] = [
    "a",
    "b",
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/unreachable",
    "node.kubernetes.io/unschedulable",
    "node.kubernetes.io/disk-pressure",
    "node.kubernetes.io/network-unavailable",
];
const VALUES: [&str; 4] = ["1", "20", "x", ""];

/// With exactly these taints: the second write drops the one that admission adds.
fn add_node(cluster: &TestCluster, node: NodeObject, taints: Value) {
    cluster.put(node.clone());
    cluster.put(node.with(json!({"spec": {"taints": taints}})));
}

fn missed_nodes_are_named_and_reached() {
    let cluster = &TestCluster::shared();
    for number in 0..12 {
        let taint = json!([{"key": "role", "value": "master", "effect": "NoSchedule"}]);
        add_node(cluster, NodeObject::new(&format!("master-{number:02}")).label("a/pool", "x"), taint);
    }
    add_node(cluster, NodeObject::new("spot"), json!([]));
    add_node(cluster, NodeObject::new("windows").label("kubernetes.io/os", "windows"), json!([]));
    cluster.audit(&[]).is_quiet(ID);
    cluster.change_kube_proxy(json!({}), json!({"nodeSelector": {"a/pool": "x"}}));
    cluster.find_and_fix(ID, "warning", &["nodeSelector asks for a/pool=x", "Nodes: spot."]);

    cluster.put(daemon_set("agent", &["kube2iam"]).with(pod_spec(json!({"tolerations": null}))));
    let page = |format| String::from_utf8(cluster.run(NODEGATE, &["doctor", "-o", format]).stdout).unwrap();
    let (short, wide) = (page("text"), page("wide"));
    assert!(
        short.contains("master-09") && !short.contains("master-11") && wide.contains("master-11"),
        "{short}"
    );
    cluster.find_and_fix(ID, "critical", &["12 nodes: the taint role=master:NoSchedule is not tolerated"]);
}

fn pick<'a>(random: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[random.usize(..choices.len())]
}

fn some(random: &mut Rng, most: usize, make: impl Fn(&mut Rng) -> Value) -> Vec<Value> {
    (0..random.usize(..=most)).map(|_| make(random)).collect()
}

fn taint(random: &mut Rng) -> Value {
    let [key, value, effect] = [&TAINTS[..], &VALUES[2..], &EFFECTS].map(|choices| pick(random, choices));
    json!({"key": key, "value": value, "effect": effect})
}

fn toleration(random: &mut Rng) -> Value {
    let effect = pick(random, &["", "", "NoSchedule", "NoExecute"]);
    match random.u8(..5) {
        0 => json!({"operator": "Exists", "effect": effect}),
        1 | 2 => json!({"key": pick(random, &TAINTS), "operator": "Exists", "effect": effect}),
        _ => {
            json!({"key": pick(random, &TAINTS[..2]), "value": pick(random, &VALUES[2..]), "effect": effect})
        }
    }
}

fn term(random: &mut Rng) -> Value {
    let expression = |random: &mut Rng| {
        let operator = pick(random, &["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]);
        let values = match operator {
            "In" | "NotIn" => json!([pick(random, &VALUES), pick(random, &VALUES)]),
            "Gt" | "Lt" => json!([pick(random, &["1", "3", "20", "x"])]),
            _ => json!([]),
        };
        json!({"key": pick(random, &["p", "q"]), "operator": operator, "values": values})
    };
    let field = |random: &mut Rng| {
        let name = format!("node-{}", random.usize(..NODES));
        json!({"key": "metadata.name", "operator": pick(random, &["In", "NotIn", "NotIn"]), "values": [name]})
    };
    json!({"matchExpressions": some(random, 2, expression), "matchFields": some(random, 1, field)})
}

fn placement(random: &mut Rng) -> Value {
    let terms = some(random, 3, term);
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
    json!({
        "serviceAccountName": null,
        "hostNetwork": random.bool(),
        "tolerations": some(random, 3, toleration),
        "affinity": (!terms.is_empty()).then(|| json!({"nodeAffinity": required})),
        "nodeSelector": (random.u8(..5) == 0).then(|| json!({"p": pick(random, &VALUES)})),
        "nodeName": (random.u8(..12) == 0).then(|| format!("node-{}", random.usize(..NODES))),
    })
}

fn generated_placements_agree_with_the_controller() {
    let cluster = &TestCluster::start(1);
    let (api, mut random) = (cluster.api(), Rng::with_seed(7));
    let nodes: BTreeSet<_> = (0..NODES).map(|number| format!("node-{number}")).collect();
    for name in &nodes {
        let mut node = NodeObject::new(name);
        for key in ["p", "q"] {
            node = if random.u8(..4) > 0 { node.label(key, pick(&mut random, &VALUES)) } else { node };
        }
        let mut taints = some(&mut random, 2, taint);
        taints.dedup_by_key(|taint| (taint["key"].clone(), taint["effect"].clone()));
        add_node(cluster, node, taints.into());
    }
    testbed::iam::add_namespace(api, "generated");
    let names: Vec<_> = (0..DAEMON_SETS).map(|number| format!("set-{number}")).collect();
    for name in &names {
        api.create(workload("DaemonSet", name, &["other"], placement(&mut random)).in_namespace("generated"));
    }
    let _controller = cluster.start_controllers(&["daemonset"]);
    let pods = eventually("the controller has made every pod", || {
        let sets = api.get("/apis/apps/v1/namespaces/generated/daemonsets")["items"].take();
        let wanted = |set: &Value| {
            set["status"]["observedGeneration"].as_u64().and(set["status"]["desiredNumberScheduled"].as_u64())
        };
        let wanted: Option<u64> = sets.as_array().unwrap().iter().map(wanted).sum();
        let pods =
            wanted.map(|_| api.get("/api/v1/namespaces/generated/pods")["items"].as_array().unwrap().clone());
        pods.filter(|pods| Some(pods.len() as u64) == wanted).ok_or(wanted)
    });
    let mut missed: BTreeMap<_, _> = names.iter().map(|name| (name.as_str(), nodes.clone())).collect();
    for pod in &pods {
        let required =
            &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        let node = required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0].as_str().unwrap();
        assert!(missed.get_mut(pod["metadata"]["labels"]["app"].as_str().unwrap()).unwrap().remove(node));
    }
    assert!(
        (NODES * DAEMON_SETS / 5..NODES * DAEMON_SETS * 4 / 5).contains(&pods.len()),
        "{} pods",
        pods.len()
    );

    let audit = cluster.audit(&Vec::from_iter(names.iter().flat_map(|name| ["--daemonset", name])));
    for (name, missed) in missed {
        let findings = audit
            .findings()
            .iter()
            .filter(|it| it["id"] == ID && it["object"] == format!("DaemonSet generated/{name}"));
        let named = findings
            .flat_map(|it| it["affected"].as_array().unwrap())
            .map(|it| it.as_str().unwrap().to_owned());
        assert_eq!(BTreeSet::from_iter(named), missed, "{name}");
    }
}
