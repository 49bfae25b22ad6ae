//! `config-problem`.

use serde_json::json;
use testbed::Object;

use crate::harness::{TestCluster, daemon_set, object};

tests! {
    flags_and_files_that_mislead_are_named,
}

const ID: &str = "config-problem";
pub const HEADER: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

fn flags_and_files_that_mislead_are_named() {
    let cluster = &TestCluster::shared();
    let run = |words: &[&str]| {
        let volumes = json!([{"name": "own", "configMap": {"name": "own"}}]);
        let mounts = json!([{"name": "own", "mountPath": "/own"}]);
        let container =
            json!({"command": ["kube-proxy"], "args": words, "env": null, "volumeMounts": mounts});
        cluster.change_kube_proxy(container, json!({"volumes": volumes}));
    };
    run(&["--config=/own/good"]);
    cluster.audit(&[]).has(ID, "critical", &["the ConfigMap own does not exist"]);
    cluster.put(object("ConfigMap", "own").with(json!({"data": {
        "good": HEADER,
        "login": testbed::kubeconfig(json!({"server": "https://203.0.113.2:6443"}), json!({})),
        "old": format!("{HEADER}resourceContainer: /proxy\nclusterCidr: 198.18.0.0/16\n"),
        "named": format!("{HEADER}hostnameOverride: node-7\n"),
    }})));
    cluster.audit(&[]).is_quiet(ID);

    for (flag, severity, texts) in [
        ("--config=/own/login", "critical", &["is a kubeconfig"][..]),
        ("--kubeconfig=/own/good", "critical", &["is a KubeProxyConfiguration, not a kubeconfig"]),
        ("--kubeconfig=/own", "critical", &["is the folder"]),
        (
            "--config=/own/old",
            "warning",
            &["old:3: resourceContainer was retired", "did you mean clusterCIDR?"],
        ),
        ("--proxy-mod=ipvs", "warning", &["did you mean --proxy-mode?"]),
    ] {
        run(&[flag]);
        cluster.audit(&[]).has(ID, severity, texts);
    }
    run(&["--proxy_mode", "ipvs", "--config=/own/good", "--masquerade-all", "--v=2"]);
    cluster.find_and_fix(ID, "warning", &["--proxy-mode is ignored", "--masquerade-all is ignored"]);
    run(&["--config=/own/named"]);
    cluster.find_and_fix(ID, "critical", &["one node, node-7"]);

    let container =
        json!({"image": "example/nodegate", "command": ["nodegate", "proxy"], "volumeMounts": null});
    cluster.change_kube_proxy(container, json!({"volumes": null}));
    cluster.find_and_fix(ID, "note", &["does not mount the node's /run/xtables.lock"]);

    cluster.put(daemon_set("agent", &["nodegate", "iam", "--iptables"]));
    cluster.audit(&[]).has(ID, "critical", &["kube-system/agent", "needs --host-ip"]);
}
