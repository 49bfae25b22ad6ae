//! kubeadm's own DaemonSet, with nothing changed but the image.

use testbed::real::{Connections, Mode, NODEGATE, RealCluster, Workload};
use testbed::{eventually, eventually_eq, sealed};

use crate::commands::{expect, findings};

#[test]
fn swapping_the_image_of_kubeadms_daemonset_fails_no_connection() {
    sealed(|| {
        let cluster = crate::start_cluster();
        cluster.install_kube_proxy(Mode::Iptables);
        let workload = Workload::start(&cluster);
        let connections = workload.keep_connecting(workload.add_service("before"));
        a_privileged_pod_cannot_resize_the_machines_conntrack_table(&cluster);

        cluster.kubectl(&["-n", "kube-system", "set", "image", "ds/kube-proxy", &format!("*={NODEGATE}")]);
        cluster.wait_for_rollout("kube-proxy");
        for node in cluster.nodes() {
            eventually_eq("kube-proxy's rules are gone", false, || {
                node.exec("iptables-nft-save", &[]).contains("KUBE-SVC-")
            });
        }
        let after = workload.add_service("after");
        connections.assert_none_failed("swapping the image");

        exec_and_logs_reach_nodegate(&cluster);
        crate::explain::kernels_are_read_through_pods_exec(&cluster, after);
        a_single_lost_syn_is_noticed(&cluster, &connections);
        drop(connections);
        crate::explain::what_runs_is_judged(&cluster, after);
        the_rules_of_an_undone_swap_are_found_and_removed(&cluster);
    });
}

fn a_privileged_pod_cannot_resize_the_machines_conntrack_table(cluster: &RealCluster) {
    let mounts = cluster.worker().shell(r#"grep " /sys/module " "/proc/$(busybox pidof kube-proxy)/mounts""#);
    assert!(mounts.contains(" sysfs ro,"), "{mounts}");
}

fn the_rules_of_an_undone_swap_are_found_and_removed(cluster: &RealCluster) {
    cluster.kubectl(&["-n", "kube-system", "rollout", "undo", "ds/kube-proxy"]);
    cluster.wait_for_rollout("kube-proxy");
    let has = |flags, id: &str| findings(cluster, flags).iter().any(|it| it == id);
    let on_nodes = ["--nodes", "--image", NODEGATE];
    assert!(has(&[], "left-behind"));
    eventually_eq("kube-proxy's rules are beside nodegate's", true, || has(&on_nodes, "proxy-leftovers"));
    expect(
        cluster,
        "uninstall",
        0,
        &["a swap to nodegate's image was undone", "worker-1: nodegate's rules are gone"],
    );
    assert!(!cluster.nodes().iter().any(|node| node.exec("nft", &["list", "tables"]).contains("nodegate")));
    assert!(!has(&[], "left-behind") && !has(&on_nodes, "proxy-leftovers"));
}

fn exec_and_logs_reach_nodegate(cluster: &RealCluster) {
    let version =
        cluster.kubectl(&["-n", "kube-system", "exec", "ds/kube-proxy", "--", "nodegate", "--version"]);
    assert_eq!(version.trim(), concat!("nodegate ", env!("CARGO_PKG_VERSION")));
    let log = cluster.kubectl(&["-n", "kube-system", "logs", "ds/kube-proxy"]);
    assert!(log.contains("nodegate"), "{log}");
}

/// Shows that `assert_none_failed` can fail.
fn a_single_lost_syn_is_noticed(cluster: &RealCluster, connections: &Connections) {
    let rule = "iifname cni0 tcp dport 80 tcp flags syn limit rate 1/day burst 1 packets drop";
    let table =
        format!("table ip fault {{ chain lose {{ type filter hook prerouting priority -300; {rule}; }}; }}");
    cluster.worker().exec("nft", &[&table]);
    let failures = eventually("the lost SYN is counted", || {
        let failures: Vec<_> = connections.tallies().into_iter().flat_map(|tally| tally.failures).collect();
        if failures.is_empty() { Err("no failure") } else { Ok(failures) }
    });
    assert!(matches!(&failures[..], [only] if only.ends_with("a SYN was lost")), "{failures:?}");
}
