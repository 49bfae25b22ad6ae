//! `rival-proxy`: two proxies on one node.

use std::collections::HashSet;

use crate::prelude::*;
use crate::shared::overlap;

const IMPACT: &str = "They want the same ports, and whichever hooks in first decides where traffic goes, even when \
                      its rules are stale.";

pub fn check(cluster: &Cluster, out: &mut Findings) {
    let reported: HashSet<_> = overlap::report(cluster, Component::Proxy, IMPACT, out).into_iter().collect();
    // nodegate's pods also see a kube-proxy that the API knows nothing of.
    for daemon in &cluster.daemons {
        let pods = daemon.pods.iter().flatten().flatten();
        let sighted = pods.filter(|pod| pod.state.as_ref().is_ok_and(|state| state.rival_proxy));
        let nodes = Vec::from_iter(sighted.map(|pod| &*pod.node).filter(|node| !reported.contains(node)));
        if !nodes.is_empty() {
            let found = format!("On {} it sees a proxy that is not a pod.", counted(nodes.len(), "node"));
            let advice = "Stop it on each. It may be a service, or part of k3s (--disable-kube-proxy).";
            let fix = Fix::new(advice, [Command::new("systemctl disable --now kube-proxy")]);
            out.about(&daemon.target).add(Critical, found, IMPACT, fix).affecting("Nodes", nodes);
        }
    }
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::fixtures::{check, check_cluster, daemon_set, with_pod};

    const ID: &str = "rival-proxy";

    fn nodegate() -> String {
        daemon_set("new", "command: [nodegate, proxy]", "")
    }

    #[test]
    fn one_proxy_passes() {
        check(ID, &[&nodegate()]).assert_passes();
    }

    #[test]
    fn a_daemon_set_in_two_api_groups_is_one_proxy() {
        let in_version = |version| nodegate().replacen('{', &format!("{{apiVersion: {version}, "), 1);
        check(ID, &[&in_version("extensions/v1beta1"), &in_version("apps/v1")]).assert_passes();
    }

    #[test]
    fn two_proxies_for_every_node_are_critical() {
        let outcome = check(ID, &[&daemon_set("old", "command: [kube-proxy]", ""), &nodegate()]);
        assert_eq!(
            outcome.assert_finds(Critical, "the same nodes").target.object,
            "DaemonSet kube-system/old"
        );
    }

    #[test]
    fn of_two_nodegates_the_newer_is_to_go_whatever_its_name() {
        let created = |name, year| {
            let metadata = format!("metadata: {{creationTimestamp: '{year}-01-01T00:00:00Z', ");
            daemon_set(name, "command: [nodegate, proxy]", "").replacen("metadata: {", &metadata, 1)
        };
        for copy in ["a-copy", "z-copy"] {
            let outcome = check(ID, &[&created(copy, 2021), &created("nodegate", 2020)]);
            let finding = outcome.assert_finds(Critical, "the same nodes");
            assert_eq!(finding.target.object, format!("DaemonSet kube-system/{copy}"));
        }
    }

    #[test]
    fn without_nodes_a_narrower_selector_is_a_warning() {
        let old = daemon_set("old", "command: [kube-proxy]", "nodeSelector: {disabled: 'true'}");
        check(ID, &[&old, &nodegate()]).assert_finds(Warning, "may match none");
    }

    #[test]
    fn a_proxy_that_only_nodegate_sees_is_critical() {
        let state = json!({"dataAgeSeconds": 0, "rivalProxy": true});
        let cluster = with_pod(&nodegate(), "{kind: Pod, spec: {nodeName: one}}", Some(state));
        assert_eq!(check_cluster(ID, &cluster).assert_finds(Critical, "not a pod").affected, ["one"]);
    }
}
