//! `nodegate check` under the real kube-proxy, with one fault after another.

use std::net::UdpSocket;

use serde_json::{Value, json};
use testbed::real::{Mode, NODEGATE, RealCluster};
use testbed::{Endpoint, EndpointSlice, Family, Host, Object, Service, eventually, ranges, sealed};

use crate::commands::{
    expect, findings, finish, interrupt, report, start, wait_until_checks_are_gone, with_full_worker,
};

/// For a check in which paths are meant to fail.
const IMPATIENT: &str = "--sync-timeout=3s";

#[test]
#[ignore = "takes minutes; run scripts/test-long"]
fn every_path_passes_and_each_fault_is_named() {
    sealed(|| {
        let cluster = crate::start_cluster();
        cluster.install_kube_proxy(Mode::Iptables);
        let _dns = start_dns(&cluster);
        expect(&cluster, "check", 2, &["name its image with --image"]);

        let (code, all) = check(&cluster, &[]);
        // Forwarding, six paths from the node and from a pod, and one from outside, in two families; and DNS in one.
        assert_eq!((code, paths(&all, "passed").len(), paths(&all, "not-checked").len()), (0, 2 * 30, 0));
        wait_until_checks_are_gone(&cluster);

        forwarding_that_is_off_is_blamed_on_its_node(&cluster);
        a_firewall_is_blamed_on_its_node_even_from_another(&cluster);
        a_frozen_proxy_is_found(&cluster);
        what_a_network_policy_forbids_is_not_checked(&cluster);
        with_full_worker(&cluster, || {
            expect(
                &cluster,
                &format!("check --image {NODEGATE}"),
                0,
                &["worker-1: any path: the node has no room"],
            )
        });
        nothing_is_left_by_an_interrupt_or_a_kill(&cluster);
    });
}

fn check(cluster: &RealCluster, flags: &[&str]) -> (i32, Value) {
    report(cluster, &[&["check", "--image", NODEGATE], flags].concat())
}

/// The paths of all nodes that have this result.
fn paths<'a>(report: &'a Value, result: &str) -> Vec<&'a Value> {
    let all =
        report["nodes"].as_array().into_iter().flatten().flat_map(|node| node["paths"].as_array()).flatten();
    all.filter(|path| path["result"] == result).collect()
}

fn forwarding_that_is_off_is_blamed_on_its_node(cluster: &RealCluster) {
    let set =
        |value| cluster.worker().namespace().set_sysctl("ipv4/ip_forward", value).expect("set a sysctl");
    set("0");
    let (code, report) = check(cluster, &[IMPATIENT]);
    let is_named = |path: &&Value| {
        path["family"] == "IPv4"
            && path["atFault"] == "worker-1"
            && path["cause"].to_string().contains("net.ipv4.ip_forward is off")
    };
    assert!(code == 1 && paths(&report, "failed").iter().all(is_named));
    // The bridge plugin has turned it on again, for the check's pod.
    set("0");
    assert!(findings(cluster, &["--nodes", "--image", NODEGATE]).contains(&"forwarding-off".to_owned()));
    set("1");
}

fn a_firewall_is_blamed_on_its_node_even_from_another(cluster: &RealCluster) {
    cluster.worker().exec(
        "nft",
        &["table inet wall { chain wall { type filter hook forward priority 0; policy drop; }; }"],
    );
    let line = format!("check --image {NODEGATE} --node control-plane-1 {IMPATIENT}");
    expect(
        cluster,
        &line,
        1,
        &["On worker-1, the chain inet wall wall drops forwarded packets", "Seen from control-plane-1"],
    );
    cluster.worker().exec("nft", &["delete table inet wall"]);
}

fn a_frozen_proxy_is_found(cluster: &RealCluster) {
    wait_until_checks_are_gone(cluster);
    let signal =
        |name: &str| drop(cluster.worker().shell(&format!("kill -{name} $(busybox pidof kube-proxy)")));
    signal("STOP");
    let line = format!("check --image {NODEGATE} --node worker-1 {IMPATIENT}");
    expect(
        cluster,
        &line,
        1,
        &["On worker-1, the proxy did not take up a new Service", "ClusterIP from a pod (IPv6)"],
    );
    signal("CONT");
}

/// The bridge plugin enforces no policy, so a rule on the node does.
fn what_a_network_policy_forbids_is_not_checked(cluster: &RealCluster) {
    let policy =
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "spec": {"podSelector": {}}});
    let policy = cluster.api().create(policy.named("deny").in_namespace("kube-system"));
    let chain = "chain deny { type filter hook forward priority 0; iifname cni0 ct state new drop; }";
    cluster.worker().exec("nft", &[&format!("table inet cni {{ {chain}; }}")]);
    let (code, report) = check(cluster, &["--node=worker-1", IMPATIENT]);
    assert!(
        code == 0
            && paths(&report, "not-checked")
                .iter()
                .any(|it| it["reason"].to_string().contains("kube-system/deny"))
    );
    cluster.worker().exec("nft", &["delete table inet cni"]);
    cluster.kubectl(&[
        "-n",
        "kube-system",
        "delete",
        "networkpolicy",
        policy["metadata"]["name"].as_str().expect("it has a name"),
    ]);
}

fn nothing_is_left_by_an_interrupt_or_a_kill(cluster: &RealCluster) {
    let start_until_it_has_pods = || {
        let command = start(cluster, &["check", "--image", NODEGATE]);
        eventually("the check has pods", || {
            cluster.pods("app.kubernetes.io/component=check").pop().ok_or("none")
        });
        command
    };
    let command = start_until_it_has_pods();
    interrupt(&command);
    assert!(finish(command, 130).contains("Removing the check's pods"));
    wait_until_checks_are_gone(cluster);

    start_until_it_has_pods().kill();
    // The owner's deadline is brought forward, in place of a quarter of an hour's wait.
    let owner = cluster.kubectl(&["-n", "kube-system", "get", "jobs", "-o=name"]);
    cluster.kubectl(&[
        "-n",
        "kube-system",
        "patch",
        owner.trim(),
        r#"-p={"spec": {"activeDeadlineSeconds": 1}}"#,
    ]);
    wait_until_checks_are_gone(cluster);
}

/// The cluster's DNS Service, with a server outside the cluster that gives every name one IPv4 address.
fn start_dns(cluster: &RealCluster) -> Host {
    let host = cluster.add_host("dns");
    let socket = host.run(|| UdpSocket::bind("0.0.0.0:53")).expect("listen for queries");
    std::thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut query) {
            let (mut reply, asks_for_ipv4) =
                (query[..length].to_vec(), query[..length].ends_with(&[0, 1, 0, 1]));
            (reply[2], reply[3], reply[7]) = (0x81, 0x80, asks_for_ipv4.into());
            reply.extend(
                [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 5, 0, 4, 203, 0, 113, 9].iter().filter(|_| asks_for_ipv4),
            );
            socket.send_to(&reply, client).expect("answer a query");
        }
    });
    let service =
        Service::new("kube-dns").udp("dns", 53).spec(json!({"clusterIP": ranges::SERVICES.nth(10).v4}));
    let service = cluster.api().create(service.label("k8s-app", "kube-dns").in_namespace("kube-system"));
    cluster.api().create(EndpointSlice::new(&service, Family::V4, 53).endpoints([Endpoint::new(
        "dns",
        host.ips(),
        "dns",
        "z",
    )]));
    host
}
