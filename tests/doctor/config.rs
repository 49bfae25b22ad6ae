//! `config-problem`.

use serde_json::json;
use testbed::Object;

use crate::Clinic;
use crate::clinic::{daemon_set, object};

const ID: &str = "config-problem";
pub const HEADER: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

pub fn flags_and_files_that_mislead_are_named(clinic: &Clinic) {
    let run = |words: &[&str]| {
        let volumes = json!([{"name": "own", "configMap": {"name": "own"}}]);
        let mounts = json!([{"name": "own", "mountPath": "/own"}]);
        let container =
            json!({"command": ["kube-proxy"], "args": words, "env": null, "volumeMounts": mounts});
        clinic.change_stock(container, json!({"volumes": volumes}));
    };
    run(&["--config=/own/good"]);
    clinic.audit(&[]).has(ID, "critical", &["the ConfigMap own does not exist"]);
    clinic.put(object("ConfigMap", "own").with(json!({"data": {
        "good": HEADER,
        "login": testbed::kubeconfig(json!({"server": "https://203.0.113.2:6443"}), json!({})),
        "old": format!("{HEADER}resourceContainer: /proxy\nclusterCidr: 198.18.0.0/16\n"),
        "named": format!("{HEADER}hostnameOverride: node-7\n"),
    }})));
    clinic.audit(&[]).is_quiet(ID);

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
        clinic.audit(&[]).has(ID, severity, texts);
    }
    run(&["--proxy_mode", "ipvs", "--config=/own/good", "--masquerade-all", "--v=2"]);
    clinic.mend(ID, "warning", &["--proxy-mode is ignored", "--masquerade-all is ignored"]);
    run(&["--config=/own/named"]);
    clinic.mend(ID, "critical", &["one node, node-7"]);

    let container =
        json!({"image": "example/nodegate", "command": ["nodegate", "proxy"], "volumeMounts": null});
    clinic.change_stock(container, json!({"volumes": null}));
    clinic.mend(ID, "note", &["does not mount the node's /run/xtables.lock"]);

    clinic.put(daemon_set("agent", &["nodegate", "iam", "--iptables"]));
    clinic.audit(&[]).has(ID, "critical", &["kube-system/agent", "needs --host-ip"]);
}
