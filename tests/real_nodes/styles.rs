//! The proxy, from each style of `nodegate manifests`.

use serde_json::{Value, json};
use testbed::real::{BROKEN, NODEGATE, ROLLOUT_TIMEOUT, RealCluster, Workload};
use testbed::{eventually_within, scratch_file, sealed};

use crate::{assert_unprivileged, start_cluster};

const PODS: &str = "app.kubernetes.io/component=proxy";
const DAEMON_SET: &str = "nodegate-proxy";

#[test]
#[ignore = "takes minutes; run scripts/test-long"]
fn each_style_serves_unprivileged_on_tainted_nodes_and_a_broken_image_stops_at_one() {
    sealed(|| {
        let cluster = start_cluster();
        cluster.kubectl(&[
            "taint",
            "node",
            cluster.worker().name(),
            "gpu=yes:NoSchedule",
            "fenced:NoExecute",
        ]);
        let workload = Workload::start(&cluster);

        cluster.apply(manifests(&cluster, "configmap", NODEGATE, 1001));
        cluster.wait_for_rollout(DAEMON_SET);
        assert_running(&cluster, &workload, 1001);
        let connections = workload.keep_connecting(workload.add_service("throughout"));

        cluster.apply(manifests(&cluster, "in-cluster", NODEGATE, 1002));
        cluster.wait_for_rollout(DAEMON_SET);
        assert_running(&cluster, &workload, 1002);

        a_broken_image_stops_at_one_node(&cluster);

        cluster.kubectl(&["-n", "kube-system", "delete", "daemonset", DAEMON_SET]);
        cluster.wait_for_pods(PODS, 0);
        add_static_pods(&cluster, &manifests(&cluster, "static-pod", NODEGATE, 1003));
        assert_running(&cluster, &workload, 1003);
        connections.assert_none_failed("two changes of style and a failed update");
    });
}

/// Each rollout sets a different conntrack `timeout`, which shows that its configuration is in effect.
fn manifests(cluster: &RealCluster, style: &str, image: &str, timeout: u32) -> String {
    let config = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": format!("{timeout}s")},
    });
    let config = scratch_file(&config.to_string()).display().to_string();
    let server = cluster.servers()[0].url();
    cluster.run(
        "nodegate",
        &["manifests", "--style", style, "--image", image, "--api-server", &server, "--config", &config],
    )
}

fn assert_running(cluster: &RealCluster, workload: &Workload, timeout: u32) {
    workload.add_service(&format!("web-{timeout}"));
    for node in cluster.nodes() {
        assert_unprivileged(node);
        let set = node.exec("cat", &["/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established"]);
        assert_eq!(set.trim(), timeout.to_string(), "on {}", node.name());
    }
}

fn a_broken_image_stops_at_one_node(cluster: &RealCluster) {
    let before = cluster.wait_for_pods(PODS, 2);
    cluster.apply(manifests(cluster, "in-cluster", BROKEN, 1002));
    let container = |pod: &Value| pod["status"]["containerStatuses"][0].clone();
    // The second restart comes after a pause that is longer than the DaemonSet's `minReadySeconds`.
    let pods = eventually_within(ROLLOUT_TIMEOUT, "a broken pod has been restarted twice", || {
        let pods = cluster.pods(PODS);
        let restarts: Vec<_> = pods.iter().map(|pod| container(pod)["restartCount"].as_u64()).collect();
        if restarts.iter().any(|count| *count >= Some(2)) { Ok(pods) } else { Err(restarts) }
    });
    let (broken, untouched): (Vec<_>, Vec<_>) =
        pods.iter().partition(|pod| pod["spec"]["containers"][0]["image"] == BROKEN);
    assert_eq!((broken.len(), untouched.len()), (1, 1));
    assert!(
        before.iter().any(|pod| container(pod) == container(untouched[0])),
        "the other node was disturbed"
    );
    assert!(untouched[0]["metadata"]["deletionTimestamp"].is_null());
}

/// Follows the instructions at the top of the manifest.
fn add_static_pods(cluster: &RealCluster, manifest: &str) {
    let comments = || manifest.lines().filter_map(|line| line.strip_prefix('#'));
    let command = comments().find(|line| line.contains("kubeadm kubeconfig")).expect("a command is printed");
    let mut words = comments().flat_map(str::split_whitespace);
    let destination = words.find(|word| word.ends_with("/kubeconfig.conf")).expect("a path is printed");
    let kubeconfig = cluster.control_plane().shell(&format!("cd /var/lib; {command}; cat kubeconfig.conf"));
    for node in cluster.nodes() {
        node.write(destination, &kubeconfig);
        node.add_static_pod("nodegate-proxy.yaml", manifest);
    }
    cluster.wait_for_pods(PODS, 2);
}
