//! Changing settings on real nodes: a bad change is refused or undone, and none is called a success.

use testbed::real::{Mode, NODEGATE, RealCluster, Workload};
use testbed::{eventually, eventually_eq, sealed};

use crate::commands::{config, expect, findings, finish, interrupt, report, with_full_worker};

/// No node has an address in this range.
const BAD: &str = "--set=nodePortAddresses=198.19.1.0/24";
const CONNTRACK_TIMEOUT: &str = "/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established";

#[test]
fn a_bad_change_is_refused_or_rolled_back_and_a_good_one_can_be_undone() {
    sealed(|| {
        let cluster = crate::start_cluster();
        cluster.install_kube_proxy(Mode::Iptables);
        let workload = Workload::start(&cluster);
        let connections = workload.keep_connecting(workload.add_service("web"));
        let install = format!("install --image {NODEGATE}");

        expect(&cluster, &format!("{install} {BAD}"), 1, &["holds no address of 2 nodes"]);
        with_full_worker(&cluster, || {
            expect(&cluster, &install, 1, &["worker-1: there is no room", "Nothing was changed."])
        });
        let works = "worker-1: nodegate is ready, and its traffic works";
        expect(&cluster, &format!("{install} --set=conntrack.tcpEstablishedTimeout=1001s"), 0, &[works]);
        expect(&cluster, "status", 0, &["2 nodes (control-plane-1 and worker-1): ready", "data current"]);
        crate::suspects::a_refusing_endpoint_is_named(&cluster);
        crate::traffic::one_refusing_pod_of_three_is_named(&cluster, &workload);
        let good = config(&cluster);

        let broken = [
            "worker-1: NodePort from the node (IPv4)",
            "worked before the change",
            "nodePortAddresses",
            "rolled back",
        ];
        expect(&cluster, &format!("install {BAD} --ignore-node-port-addresses"), 1, &broken);
        an_interrupted_bad_change_shows_and_does_not_spread(&cluster);
        let wrong_port = cluster.servers()[0].url().replace(":6443", ":6444");
        expect(
            &cluster,
            &format!("install --api-server {wrong_port}"),
            1,
            &["a new node could never start", "Nothing was changed."],
        );
        assert_eq!(config(&cluster), good);

        kubectl_and_rollback_bring_settings_back(&cluster);
        expect(
            &cluster,
            "uninstall",
            0,
            &["conntrack.tcpEstablishedTimeout: \"16m42s\"", "its traffic works"],
        );
        assert!(
            cluster
                .kubectl(&["-n", "kube-system", "get", "configmap/kube-proxy", "-o=yaml"])
                .contains("16m42s")
        );
        connections.assert_none_failed("changes of settings");
    });
}

fn an_interrupted_bad_change_shows_and_does_not_spread(cluster: &RealCluster) {
    let mut command = cluster.command("nodegate");
    command.args(["install", "--yes", "--canary-wait=1h", "--no-check", "--ignore-node-port-addresses", BAD]);
    let command = cluster.gateway().start("install", &mut command);
    eventually("the canary says that it has no NodePorts", || {
        let (code, status) = report(cluster, &["status"]);
        let problems = status["components"][0]["nodes"][1]["problems"].to_string();
        if code == 1 && problems.contains("no NodePort answers") { Ok(()) } else { Err(problems) }
    });
    interrupt(&command);
    assert!(
        finish(command, 130)
            .contains("`nodegate install` goes on from here, and `nodegate rollback` goes back.")
    );
    assert_eq!(findings(cluster, &[]), ["node-fault", "unfinished-rollout"]);
    eventually_eq("the proxy warns of it", true, || {
        cluster.api().get("/api/v1/events").to_string().contains("NoNodePortAddress")
    });

    expect(cluster, &format!("install --image {NODEGATE} --no-check"), 0, &["1/1 worker-1"]);
    assert_eq!(findings(cluster, &[]), [""; 0]);
}

fn kubectl_and_rollback_bring_settings_back(cluster: &RealCluster) {
    let assert_timeout = |seconds: &str| {
        cluster
            .nodes()
            .iter()
            .for_each(|node| assert_eq!(node.exec("cat", &[CONNTRACK_TIMEOUT]).trim(), seconds));
    };
    let change = "install --no-check --set=conntrack.tcpEstablishedTimeout=1002s";
    expect(cluster, change, 0, &["The settings that change: conntrack.tcpEstablishedTimeout: \"16m42s\"."]);
    assert_timeout("1002");
    expect(cluster, "rollback --no-check", 0, &["16m41s", "2/2"]);
    assert_timeout("1001");
    cluster.kubectl(&["-n", "kube-system", "rollout", "undo", "ds/nodegate-proxy"]);
    cluster.wait_for_rollout("nodegate-proxy");
    assert_timeout("1002");
}
