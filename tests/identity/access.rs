//! Identities that lack permissions, and clusters that lack APIs.

use std::process::Command;

use serde_json::{Value, json};
use testbed::{Canary, Cluster, Proxy, eventually, sealed};

use crate::harness::{
    certificate, new_proxy, proxy_with_certificate, set_certificate, wait_until_authenticated_as,
};

const RBAC: &str = "rbac.authorization.k8s.io";

/// Lets `user` list and watch `resources`, and no more.
fn grant(cluster: &Cluster, user: &str, resources: &[&str]) {
    let object = |kind| json!({"apiVersion": format!("{RBAC}/v1"), "kind": kind, "metadata": {"name": user}});
    let (mut role, mut binding): (Value, Value) = (object("ClusterRole"), object("ClusterRoleBinding"));
    role["rules"] = json!([{"apiGroups": ["*"], "resources": resources, "verbs": ["list", "watch"]}]);
    binding["roleRef"] = json!({"apiGroup": RBAC, "kind": "ClusterRole", "name": user});
    binding["subjects"] = json!([{"apiGroup": RBAC, "kind": "User", "name": user}]);
    cluster.api().create(role);
    cluster.api().create(binding);
}

/// Waits for `times` more 403 responses, each of which could have made the proxy repeat its log message.
fn wait_for_denials(proxy: &Proxy, times: u32) {
    let denials = || proxy.metric("rest_client_requests_total{code=\"403\"");
    let enough = denials() + f64::from(times);
    eventually("it tries again", || (denials() >= enough).then_some(()).ok_or(()));
}

/// Asserts that exactly one log line names `permission`, and returns it.
#[track_caller]
fn only_line_with(proxy: &mut Proxy, permission: &str) -> String {
    proxy.daemon().wait_for_log(permission);
    let mut lines = proxy.daemon().lines_with(permission);
    assert_eq!(lines.len(), 1, "{lines:#?}");
    lines.remove(0)
}

/// Runs the command at the end of a log line, as an administrator would.
fn run_suggested_command(cluster: &Cluster, line: &str) {
    let command = line[line.find("kubectl ").expect("the line holds a command")..].trim_end_matches('"');
    let mut shell = Command::new("sh");
    shell.args(["-c", command]).env("KUBECONFIG", cluster.admin_kubeconfig()).env("HOME", "/run");
    assert!(cluster.gateway().start("kubectl", &mut shell).wait_for_exit().success(), "{command}");
}

#[test]
fn a_denial_is_logged_once_keeps_the_rules_and_is_fixed_by_the_suggested_command() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let mut canary = Canary::new(&cluster);
        let as_user = |name, subject| proxy_with_certificate(&cluster, name, &certificate(&cluster, subject));
        grant(&cluster, "no-nodes", &["services", "endpointslices", "servicecidrs"]);
        grant(&cluster, "no-cidrs", &["services", "endpointslices", "nodes"]);

        let mut unbound = as_user("unbound", "/CN=system:kube-proxy");
        canary.wait_at(unbound.start().node());
        unbound.stop();
        let before = canary.port();
        canary.update(cluster.api());
        set_certificate(&mut unbound, &certificate(&cluster, "/CN=system:node-proxier"));
        let mut no_nodes = as_user("no-nodes", "/CN=no-nodes");
        let mut no_cidrs = as_user("no-cidrs", "/CN=no-cidrs");
        let mut kubelet = as_user("kubelet", "/O=system:nodes/CN=system:node:kubelet");
        let mut account = new_proxy(&cluster, "account");
        let metadata = json!({"name": "fresh", "namespace": "default"});
        cluster.api().create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}));
        account.service_account().write("token", &cluster.api().token("default", "fresh"));
        for proxy in [&mut unbound, &mut no_nodes, &mut no_cidrs, &mut kubelet, &mut account] {
            proxy.start();
        }

        canary.wait_at(no_cidrs.wait_until_synced().node());
        assert!(only_line_with(&mut no_cidrs, "list servicecidrs").contains("Going on without"));

        wait_until_authenticated_as(&mut kubelet, "system:node:kubelet");
        kubelet.daemon().wait_for_log("is a kubelet's identity");
        let advice = only_line_with(&mut kubelet, "list servicecidrs");
        assert!(advice.contains("ServiceAccount of its own") && !advice.contains("--user"), "{advice}");
        assert_eq!(kubelet.health("/readyz"), 503);

        wait_for_denials(&unbound, 20);
        assert_eq!(canary.port_at(unbound.node()), Ok(before));
        for (proxy, user, permission) in [
            (&mut unbound, "system:node-proxier", "list services"),
            (&mut no_nodes, "no-nodes", "list nodes"),
            (&mut account, "system:serviceaccount:default:fresh", "list services"),
        ] {
            assert_eq!(["/readyz", "/livez"].map(|route| proxy.health(route)), [503, 200]);
            let line = only_line_with(proxy, permission);
            assert!(line.contains(&format!("{user} may not ")), "{line}");
            run_suggested_command(&cluster, &line);
        }
        for proxy in [&mut unbound, &mut no_nodes, &mut account] {
            canary.wait_at(proxy.wait_until_synced().node());
        }
    });
}

#[test]
fn a_cluster_without_service_cidrs_or_self_subject_reviews_works() {
    sealed(|| {
        let cluster = Cluster::start_with(1, |server| {
            let missing = "authentication.k8s.io/v1/selfsubjectreviews=false";
            server.set_flag("emulated-version", "1.31").set_flag("runtime-config", missing);
        });
        let (canary, mut proxy) = (Canary::new(&cluster), new_proxy(&cluster, "worker"));
        canary.wait_at(proxy.start().wait_until_synced().node());
        proxy.daemon().wait_for_log("This cluster has no servicecidrs");
        proxy.daemon().wait_for_log("does not say who we are");
        assert_eq!(proxy.daemon().lines_with("Cannot list"), [""; 0]);
        assert_eq!(proxy.daemon().lines_with("may not"), [""; 0], "no binding would help");
    });
}
