//! `stale-node`, with a real proxy and a real IAM agent behind `pods/proxy`.

use serde_json::{Value, json};
use testbed::iam::{self, Agent, Aws};
use testbed::{Node, Object, Program, eventually};

use crate::NODEGATE;
use crate::harness::{Audit, TestCluster, daemon_set, object};

tests! {
    a_daemon_is_asked_for_its_state,
}

const ID: &str = "stale-node";

fn pod(labels: Value, name: &str, node: &Node, ready: &str) -> Value {
    let containers = json!([{"name": "main", "image": "none"}]);
    let spec = json!({"nodeName": node.name(), "serviceAccountName": "kube-proxy", "containers": containers});
    let condition = json!({"type": "Ready", "status": ready, "lastTransitionTime": "2020-01-01T00:00:00Z"});
    let pod = object("Pod", name).with(json!({"metadata": {"labels": labels}, "spec": spec}));
    pod.with(iam::running_at(node)).with(json!({"status": {"conditions": [condition]}}))
}

/// A busy machine may be slow to answer, and a daemon takes a moment to notice a change.
fn wait_for(cluster: &TestCluster, state: &str, holds: impl Fn(&Audit) -> bool) -> Audit {
    eventually(state, || {
        let audit = cluster.audit(&["--max-data-age=1s"]);
        if holds(&audit) { Ok(audit) } else { Err(audit.0) }
    })
}

fn a_daemon_is_asked_for_its_state() {
    let cluster = &TestCluster::start(1);
    let api = cluster.api();
    let (node, idle) = (cluster.add_node("worker"), cluster.add_node("idle"));
    cluster.change_kube_proxy(json!({"image": "example/nodegate"}), json!({}));
    let mut proxy = cluster.proxy(&node, Program::Nodegate(NODEGATE.into()));
    proxy.start().wait_until_synced();
    iam::grant(api, "agent", &[]);
    let aws = Aws::start(cluster);
    let mut agent = Agent::new(cluster, &aws, &node, NODEGATE.as_ref(), "agent");
    agent.start();
    cluster.put(daemon_set("agent", &["nodegate", "iam"]));
    let of_proxy = json!({"k8s-app": "kube-proxy"});
    api.create(pod(of_proxy.clone(), "proxy-a", &node, "True"));
    api.create(pod(json!({"app": "agent"}), "agent-a", &node, "True"));
    let is_healthy = |audit: &Audit| !audit.0.to_string().contains(ID);
    wait_for(cluster, "both are healthy", is_healthy);
    cluster.audit(&["--max-probes=0"]).skips(ID, "1 of 1 pod gave no state: that is past --max-probes");

    let chain = "type filter hook output priority 0; tcp dport 6443 reject with tcp reset";
    node.exec("nft", &[&format!("table inet cut {{ chain out {{ {chain}; }}; }}")]);
    let stale =
        wait_for(cluster, "both are stale", |audit| audit.ids().iter().filter(|id| **id == ID).count() == 2);
    for name in ["kube-system/kube-proxy", "kube-system/agent"] {
        stale.has(ID, "critical", &[name, "out of touch with the API", "Nodes: worker."]);
    }
    node.exec("nft", &["delete table inet cut"]);
    wait_for(cluster, "both have recovered", is_healthy);

    api.create(pod(of_proxy.clone(), "proxy-b", &idle, "True"));
    cluster.audit(&[]).skips(ID, "1 of 2 pods gave no state");
    api.apply(pod(of_proxy, "proxy-c", &idle, "False"));
    cluster.audit(&[]).has(ID, "critical", &["its pod is not ready", "Nodes: idle."]);

    node.exec("nft", &["add table ip kube-proxy; add chain ip kube-proxy nat-prerouting"]);
    wait_for(cluster, "the rival is seen", |audit| audit.ids().contains(&"rival-proxy")).has(
        "rival-proxy",
        "critical",
        &["Nodes: worker."],
    );
}
