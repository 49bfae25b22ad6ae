//! `nodegate explain` reading real nodes' kernels through `pods/exec`.
//! `image_swap` calls this, to save starting a cluster.

use std::net::SocketAddr;

use serde_json::{Value, json};
use testbed::real::RealCluster;
use testbed::{Object, eventually_eq};

use crate::commands::{expect, findings};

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

/// The cluster is as above, and its proxy's ConfigMap can be edited.
pub fn what_runs_is_judged(cluster: &RealCluster, address: SocketAddr) {
    let explain = format!("explain {address} --all-nodes");
    let forward =
        |value| cluster.worker().namespace().set_sysctl("ipv4/ip_forward", value).expect("set a sysctl");
    forward("0");
    expect(cluster, &explain, 1, &["net.ipv4.ip_forward is off"]);
    assert!(findings(cluster, &[]).contains(&"node-fault".to_owned()));
    forward("1");

    let path = "/api/v1/namespaces/kube-system/configmaps/kube-proxy";
    let original = cluster.api().get(path)["data"]["config.conf"].take();
    let write = |config: &str| {
        let reply = cluster.api().request("PATCH", path, Some(&json!({"data": {"config.conf": config}})));
        assert_eq!(reply.expect("the server answers").status, 200);
    };
    let original = original.as_str().expect("kubeadm wrote a configuration");
    write(&original.replace("nodePortAddresses: null", "nodePortAddresses: [198.19.1.0/24]"));
    expect(cluster, &explain, 1, &["the proxy still runs with nodePortAddresses: null"]);
    // A change to a pod has the kubelet update its files at once, and not within a minute.
    cluster.kubectl(&["-n", "kube-system", "annotate", "pods", "-l=k8s-app=kube-proxy", "sync=now"]);
    eventually_eq("doctor reports the change", true, || {
        findings(cluster, &[]).contains(&"pending-restart".to_owned())
    });
    expect(cluster, "status", 1, &["waits for a restart"]);
    write(original);
}
