//! Cases in which the obvious fix would cause an outage, or the obvious finding would be wrong.

use serde_json::{Value, json};
use testbed::{NodeObject, Object};

use crate::harness::{Audit, daemon_set, object, pod_spec, workload};

tests! {
    a_rival_is_deleted_only_if_the_other_covers_its_nodes,
    a_staged_install_is_left_to_install,
    kiams_agent_is_not_spread_to_its_servers,
    no_daemon_is_spread_to_nodes_that_have_another,
    a_daemon_set_for_windows_is_neither_blamed_nor_a_rival,
    restrictions_wait_for_the_roles_in_use,
    a_mount_that_holds_the_authority_is_not_removed,
    a_new_account_is_made_bound_and_used_in_one_namespace,
    a_daemon_set_stays_on_the_hosts_network,
    a_nodes_name_from_an_undefined_variable_is_reported,
}

const UNCOVERED: &str = "uncovered-node";
const COMPUTE_TYPE: &str = "eks.amazonaws.com/compute-type";

fn audit(objects: &[&Value]) -> Audit {
    crate::files::audit(json!({"kind": "List", "items": objects}))
}

fn placed(name: &str, command: &[&str], placement: Value) -> Value {
    daemon_set(name, command).with(pod_spec(placement))
}

fn requiring(key: &str, operator: &str, values: &[&str]) -> Value {
    let terms = json!([{"matchExpressions": [{"key": key, "operator": operator, "values": values}]}]);
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
    json!({"affinity": {"nodeAffinity": required}})
}

fn node(name: &str, key: &str, value: &str) -> Value {
    NodeObject::new(name).label("kubernetes.io/os", "linux").label(key, value).json().clone()
}

/// The fix has this text, and changes no DaemonSet by itself.
#[track_caller]
fn assert_safe(fix: &str, text: &str) {
    let changes = ["patch", "delete", "restart", "env"].map(|verb| format!("{verb} daemonset/"));
    assert!(fix.contains(text) && !changes.iter().any(|it| fix.contains(it)), "{fix}");
}

fn a_rival_is_deleted_only_if_the_other_covers_its_nodes() {
    let old = daemon_set("old", &["kube-proxy"]);
    let fix = |preferred: Value| {
        // With no Node in the files, a selector may match none.
        let severity = if preferred.to_string().contains("nodeSelector") { "warning" } else { "critical" };
        audit(&[&preferred, &old]).fix("rival-proxy", severity, &["/old It"]).to_owned()
    };
    let canary = json!({"nodeSelector": {"wave": "1"}});
    assert_safe(&fix(placed("new", &["nodegate", "proxy"], canary.clone())), "nodegate install");
    assert_safe(&fix(placed("new", &["kube-proxy"], canary)), "edit daemonset/old");
    assert_safe(&fix(placed("new", &["kube-proxy"], json!({"tolerations": null}))), "edit daemonset/old");
    assert!(fix(daemon_set("new", &["kube-proxy"])).contains("delete daemonset/old"));
    audit(&[&old, &old]).is_quiet("rival-proxy");
}

fn a_staged_install_is_left_to_install() {
    let label = "nodegate/iam-handover";
    let handover = |operator| requiring(label, operator, &["to-nodegate", "nodegate"]);
    let old = placed("old", &["kube2iam", "--node=one", "--auto-discover-default-role"], handover("NotIn"))
        .with(pod_spec(json!({"nodeSelector": {"role": "worker", "pool": "a"}, "serviceAccountName": null})));
    let new = placed("new", &["nodegate", "iam", "--namespace-restrictions"], handover("In"));
    let (moved, master) = (node("moved", label, "nodegate"), node("master", "role", "master"));
    let staged = audit(&[&old, &new, &moved, &master]);
    for (id, severity, text) in [
        (UNCOVERED, "critical", "/old It misses 1 node: nodeSelector"),
        ("config-problem", "critical", "one node, one"),
        ("node-role-as-default", "warning", "/old"),
        ("borrowed-identity", "warning", "/old"),
    ] {
        assert_safe(
            staged.fix(id, severity, &[text]),
            "\nnodegate install --component=iam --image=example/nodegate --dry-run",
        );
    }
    assert!(!audit(&[&old, &new]).ids().contains(&"rival-agent"));
    let orphaned = audit(&[&new, &master]);
    assert_safe(orphaned.fix(UNCOVERED, "critical", &["a daemon that is not there"]), "nodegate install");
}

fn kiams_agent_is_not_spread_to_its_servers() {
    let agent =
        placed("agent", &["kiam", "agent"], json!({"nodeSelector": {"role": "node"}, "tolerations": null}));
    let with_node = audit(&[&agent, &node("master", "role", "master")]);
    assert_safe(with_node.fix(UNCOVERED, "critical", &[]), "kiam's servers");
    assert_safe(audit(&[&agent]).fix(UNCOVERED, "warning", &[]), "kiam's servers");
}

fn no_daemon_is_spread_to_nodes_that_have_another() {
    let proxy = placed("proxy", &["kube-proxy"], requiring(COMPUTE_TYPE, "NotIn", &["auto", "hybrid"]));
    let auto = node("auto", COMPUTE_TYPE, "auto");
    audit(&[&proxy, &auto]).is_quiet(UNCOVERED);
    let hybrid = audit(&[&proxy, &node("hybrid", COMPUTE_TYPE, "hybrid")]);
    assert_safe(hybrid.fix(UNCOVERED, "warning", &["Nodes: hybrid."]), "edit daemonset/proxy");

    let pool = |name: &str| placed(name, &["kube2iam"], json!({"nodeSelector": {"pool": name}}));
    let pools = audit(&[&pool("a"), &pool("b"), &auto]);
    assert_safe(pools.fix(UNCOVERED, "critical", &["Nodes: auto."]), "edit daemonset/a");
}

fn a_daemon_set_for_windows_is_neither_blamed_nor_a_rival() {
    let linux = placed("linux", &["kube-proxy"], json!({"nodeSelector": {"pool": "a", "zone": "a"}}));
    let os = "kubernetes.io/os";
    for placement in [json!({"nodeSelector": {os: "windows"}}), requiring(os, "In", &["windows"])] {
        let windows = placed("windows", &["kube-proxy"], placement);
        audit(&[&windows, &linux, &node("one", "pool", "b")]).has(
            UNCOVERED,
            "warning",
            &["/linux It misses"],
        );
        audit(&[&daemon_set("all", &["kube-proxy"]), &windows]).is_quiet("rival-proxy");
    }
}

fn restrictions_wait_for_the_roles_in_use() {
    let agent = daemon_set("agent", &["kube2iam"]);
    let role = json!({"metadata": {"annotations": {"iam.amazonaws.com/role": "cart"}}});
    let cart = workload("Deployment", "cart", &["cart"], json!({})).with(json!({"spec": {"template": role}}));
    let audit = audit(&[&agent, &cart, &object("Namespace", "other")]);
    let fix = audit.fix("loose-role-restriction", "warning", &["kube-system/deployment/cart (cart)"]);
    assert_safe(fix, "allow those first");
    assert!(!fix.contains("annotate"), "an annotation that is out of sight is overwritten: {fix}");
}

fn a_mount_that_holds_the_authority_is_not_removed() {
    let mut proxy = placed(
        "proxy",
        &["kube-proxy", "--kubeconfig=/c/login"],
        json!({"volumes": [
            {"name": "c", "configMap": {"name": "login"}}, {"name": "keys", "hostPath": {"path": "/etc/kubernetes/pki"}},
        ]}),
    );
    proxy["spec"]["template"]["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "c", "mountPath": "/c"}, {"name": "keys", "mountPath": "/keys"}]);
    let fix = |authority: &str| {
        let cluster = json!({"server": "https://203.0.113.2:6443", "certificate-authority": authority});
        let user = json!({"tokenFile": "/var/run/secrets/kubernetes.io/serviceaccount/token"});
        let map =
            object("ConfigMap", "login").with(json!({"data": {"login": testbed::kubeconfig(cluster, user)}}));
        audit(&[&proxy, &map]).fix("borrowed-identity", "warning", &["/etc/kubernetes/pki"]).to_owned()
    };
    assert_safe(&fix("/keys/ca.crt"), "edit daemonset/proxy");
    assert!(fix("/c/ca.crt").contains("patch daemonset/proxy"));
}

fn a_new_account_is_made_bound_and_used_in_one_namespace() {
    let agent = placed("agent", &["kube2iam"], json!({"serviceAccountName": null}));
    let audit = audit(&[&agent.with(json!({"metadata": {"namespace": null}}))]);
    let fix = audit.fix("borrowed-identity", "warning", &["DaemonSet agent"]);
    for step in ["-n kube-system create serviceaccount", "=kube-system:agent", "-n kube-system patch"] {
        assert!(fix.contains(step), "{fix}");
    }
}

fn a_daemon_set_stays_on_the_hosts_network() {
    let role = json!({"metadata": {"annotations": {"iam.amazonaws.com/role": "any"}}});
    let audit = audit(&[&daemon_set("agent", &["kube2iam"]).with(json!({"spec": {"template": role}}))]);
    assert_safe(audit.fix("host-network-role", "warning", &[]), "drop the annotation");
}

fn a_nodes_name_from_an_undefined_variable_is_reported() {
    let is_reported = |command: &[&str], field: &str, value: Value| {
        let mut agent = daemon_set("agent", &["kube2iam"]);
        let container = &mut agent["spec"]["template"]["spec"]["containers"][0];
        (container["command"], container[field]) = (json!(command), value);
        audit(&[&agent]).0.to_string().contains("no such variable")
    };
    let plain = ["kube2iam", "--node=$(NODE_NAME)"];
    let from_node = json!({"fieldRef": {"fieldPath": "spec.nodeName"}});
    assert!(is_reported(&plain, "env", json!([{"name": "NODE", "valueFrom": from_node}])));
    assert!(!is_reported(&plain, "env", json!([{"name": "NODE_NAME", "valueFrom": from_node}])));
    assert!(!is_reported(&plain, "envFrom", json!([{"configMapRef": {"name": "more"}}])));
    assert!(!is_reported(&["sh", "-c", "kube2iam --node=$(hostname)"], "env", json!([])));
}
