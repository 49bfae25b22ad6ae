//! `nodegate explain` reading real nodes' kernels through `pods/exec`.
//! `image_swap` calls this, to save starting a cluster.

use std::net::SocketAddr;

use serde_json::{Value, json};
use testbed::real::RealCluster;
use testbed::{Object, eventually_eq};

/// `address` is that of a Service that nothing is connecting to, on a cluster that runs nodegate.
pub fn kernels_are_read_through_pods_exec(cluster: &RealCluster, address: SocketAddr) {
    let states = |arguments: &[&str]| {
        let mut command = cluster.command("nodegate");
        command.args(["explain", &address.to_string(), "-o", "json"]).args(arguments);
        let output = cluster.gateway().run(|| command.output()).expect("nodegate starts");
        let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        let kernels = report["kernels"].as_array().into_iter().flatten();
        let states: Value = kernels.map(|kernel| kernel["state"].clone()).collect();
        (json!([output.status.code(), states, report["problems"]]), report["kernels"].to_string())
    };
    let (outcome, kernels) = states(&[]);
    assert_eq!(outcome, json!([0, ["agrees", "agrees"], []]), "{kernels}");

    let rbac = |kind| json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind}).named("reader");
    let resources = ["services", "endpointslices", "nodes", "pods", "daemonsets", "configmaps"];
    let rule = json!({"apiGroups": ["*"], "resources": resources, "verbs": ["get", "list"]});
    cluster.api().create(rbac("ClusterRole").with(json!({"rules": [rule]})));
    cluster.kubectl(&["create", "clusterrolebinding", "reader", "--clusterrole=reader", "--user=reader"]);

    // The proxy is paused, because it would repair the deleted element at once.
    let worker = cluster.worker();
    let process = worker.shell("busybox pidof kube-proxy");
    worker.shell(&format!("kill -STOP {process}"));
    let frontend = testbed::Target::tcp(address.ip(), address.port());
    worker.exec("nft", &["--json", &testbed::set_endpoint_slot(frontend, 1, None)]);
    let (outcome, kernels) = states(&[]);
    worker.shell(&format!("kill -CONT {process}"));
    assert_eq!(outcome, json!([1, ["agrees", "differs"], []]), "{kernels}");
    assert!(kernels.contains("lacks the endpoint"), "{kernels}");
    eventually_eq("the proxy repairs it", json!([0, ["agrees"], []]), || {
        states(&["--node", worker.name()]).0
    });

    let (outcome, kernels) = states(&["--as", "reader"]);
    assert_eq!(outcome, json!([0, ["not-checked", "not-checked"], []]), "{kernels}");
    assert!(kernels.contains("pods/exec"), "{kernels}");
}
