//! From each of kube-proxy's back ends to nodegate, and back, while a client keeps connecting.

use testbed::{Failure, Family, Iptables, Object, Program, Proxy, Service, Traffic, eventually_eq};

use crate::fixture::{Fixture, await_backend, metric, with_fixture};

#[derive(Clone, Copy, PartialEq)]
enum BackEnd {
    Nftables,
    IptablesNft,
    IptablesLegacy,
}

fn kube_proxy(fixture: &Fixture, back_end: BackEnd) -> Proxy {
    let mut proxy = fixture.cluster.proxy(&fixture.node, Program::KubeProxy);
    proxy.set("mode", if back_end == BackEnd::Nftables { "nftables" } else { "iptables" });
    proxy.iptables(if back_end == BackEnd::IptablesLegacy { Iptables::Legacy } else { Iptables::Nft });
    proxy
}

fn iptables(fixture: &Fixture, command: &str) -> String {
    fixture.node.exec("iptables-nft", &command.split(' ').collect::<Vec<_>>())
}

fn nodegate(fixture: &Fixture, back_end: BackEnd) -> Proxy {
    let mut proxy = fixture.nodegate();
    proxy.set("mode", if back_end == BackEnd::Nftables { "nftables" } else { "iptables" });
    proxy.start().wait_until_synced();
    proxy
}

/// Hands the node from kube-proxy to nodegate and back. `while_in_charge` runs once nodegate has taken over.
fn there_and_back(fixture: &Fixture, back_end: BackEnd, while_in_charge: impl FnOnce(&mut Proxy)) {
    let idle = fixture.cluster.api().create(Service::new("idle").tcp("http", 80));
    let mut old = kube_proxy(fixture, back_end);
    old.start().wait_until_synced();
    fixture.await_answer(&fixture.web, "first");
    let targets =
        fixture.web.cluster_targets().into_iter().chain(fixture.web.node_port_targets(fixture.node.ips()));
    let traffic = Traffic::start(&fixture.client, targets);
    traffic.let_run(20);
    old.stop();

    let mut new = nodegate(fixture, back_end);
    // kube-proxy's stale rules would refuse `idle`, and send `web` to the wrong pod.
    fixture.set_endpoints(&idle, &fixture.servers[..1]);
    fixture.set_endpoints(&fixture.web, &fixture.servers[1..]);
    fixture.await_answer(&idle, "first");
    fixture.await_answer(&fixture.web, "second");
    while_in_charge(&mut new);

    // nodegate's table stays in the kernel, and goes stale.
    new.kill();
    fixture.set_endpoints(&fixture.web, &fixture.servers[..1]);
    old.start().wait_until_synced();
    fixture.await_answer(&fixture.web, "first");
    assert!(fixture.ruleset().contains("table ip nodegate"));

    assert!(new.flag("--cleanup").start().daemon().wait_for_exit().success());
    assert!(!fixture.ruleset().contains("nodegate"));
    traffic.let_run(20);
    assert_eq!(traffic.stop().failures, []);
}

#[test]
fn from_nftables_mode_and_back() {
    with_fixture(|fixture| {
        there_and_back(fixture, BackEnd::Nftables, |_| {
            assert!(!fixture.ruleset().contains("map service-ips"));
        });
    });
}

#[test]
fn uninstall_removes_our_rules_only_after_kube_proxys_first_sync() {
    with_fixture(|fixture| {
        let hand_back = || {
            let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_nodegate"));
            command.args(["on-node", "hand-back", "proxy", "--address=127.0.0.1", "--port=10249"]);
            fixture.node.start("hand-back", &mut command)
        };
        let mut new = nodegate(fixture, BackEnd::Nftables);
        fixture.await_answer(&fixture.web, "first");
        let traffic = Traffic::start(&fixture.client, fixture.web.cluster_targets());
        // While nodegate itself is the running proxy, the command succeeds and removes nothing.
        assert!(hand_back().wait_for_exit().success());
        new.stop();
        let mut waiting = hand_back();
        waiting.wait_for_log("cannot be read");

        // Start a kube-proxy that may not list Services. Its pod would be ready, but it never syncs.
        let role =
            fixture.cluster.api().get("/apis/rbac.authorization.k8s.io/v1/clusterroles/system:node-proxier");
        let nodes_alone = serde_json::json!([{"apiGroups": [""], "resources": ["nodes"], "verbs": ["*"]}]);
        fixture.cluster.api().apply(role.clone().with(serde_json::json!({"rules": nodes_alone})));
        let mut old = kube_proxy(fixture, BackEnd::Nftables);
        old.start().daemon().wait_for_log("forbidden");
        waiting.wait_for_log("has not finished its first sync");
        traffic.let_run(20);
        assert!(waiting.exit_status().is_none() && fixture.ruleset().contains("table ip nodegate"));

        fixture.cluster.api().apply(role);
        assert!(waiting.wait_for_exit().success());
        assert!(!fixture.ruleset().contains("nodegate"));
        traffic.let_run(20);
        assert_eq!(traffic.stop().failures, []);
    });
}

#[test]
fn from_iptables_mode_and_back_keeping_what_others_need() {
    with_fixture(|fixture| {
        for command in [
            "-N KUBE-KUBELET-CANARY",
            "-t nat -N KUBE-MARK-MASQ",
            "-t nat -N CNI",
            "-t nat -A CNI -j KUBE-MARK-MASQ",
        ] {
            iptables(fixture, command);
        }
        there_and_back(fixture, BackEnd::IptablesNft, |_| {
            let chains = || {
                let saved = fixture.node.exec("iptables-nft-save", &[])
                    + &fixture.node.exec("ip6tables-nft-save", &[]);
                let mut names: Vec<_> =
                    saved.lines().filter_map(|line| line.strip_prefix(":KUBE-")?.split(' ').next()).collect();
                names.sort_unstable();
                names.dedup();
                names.join(" ")
            };
            let left =
                "FIREWALL FORWARD KUBELET-CANARY MARK-MASQ NODEPORTS POSTROUTING PROXY-FIREWALL SERVICES";
            assert_eq!(chains(), left, "only ours and others' are left");
            assert!(iptables(fixture, "-t nat -S KUBE-MARK-MASQ").contains("-j MARK"));
        });
    });
}

#[test]
fn in_nftables_mode_the_old_accept_rules_stay_if_a_rule_rejects_forwarded_packets() {
    the_old_accept_rules_stay("-A FORWARD -j REJECT", Failure::Refused);
}

#[test]
fn in_nftables_mode_the_old_accept_rules_stay_if_the_forward_policy_is_drop() {
    the_old_accept_rules_stay("-P FORWARD DROP", Failure::Dropped);
}

fn the_old_accept_rules_stay(firewall: &str, failure: Failure) {
    with_fixture(|fixture| {
        let external_client = fixture.cluster.add_external_client("external", &fixture.node);
        let target = fixture.web.node_port_targets([fixture.node.ip(Family::V4)])[0];
        iptables(fixture, firewall);
        kube_proxy(fixture, BackEnd::IptablesNft).start().wait_until_synced().stop();
        let mut new = nodegate(fixture, BackEnd::Nftables);
        new.daemon().wait_for_log("so the chain KUBE-FORWARD is kept");
        assert!(!iptables(fixture, "-t nat -S").contains("KUBE-SERVICES"));
        await_backend(&external_client, target, "first");

        iptables(fixture, "-F KUBE-FORWARD");
        eventually_eq("without them the firewall wins", Err(failure), || external_client.probe_once(target));
    });
}

#[test]
fn from_iptables_legacy_and_back() {
    with_fixture(|fixture| {
        there_and_back(fixture, BackEnd::IptablesLegacy, |_| {
            let saved = Iptables::Legacy.save(&fixture.node);
            assert!(saved.contains("-A KUBE-SERVICES") && !saved.contains("KUBE-SVC-"), "{saved}");
            assert!(!Iptables::Nft.save(&fixture.node).contains("KUBE"));
        });
    });
}

#[test]
fn a_rival_is_reported_and_its_rules_go_when_it_does() {
    with_fixture(|fixture| {
        let mut rival = kube_proxy(fixture, BackEnd::Nftables);
        rival.start().wait_until_synced();
        let traffic = Traffic::start(&fixture.client, fixture.web.cluster_targets());
        let mut proxy = fixture.nodegate();
        proxy
            .start()
            .daemon()
            .wait_for_log("A rival proxy, kube-proxy, is running on this node (it holds our ports)");
        assert!(fixture.ruleset().contains("table ip kube-proxy"));
        fixture.await_event("RivalProxy");
        rival.stop();
        eventually_eq("its tables are gone", false, || fixture.ruleset().contains("kube-proxy"));
        assert_eq!(traffic.stop().failures, []);
    });
}

#[test]
fn the_stale_nftables_rules_of_a_rival_that_came_second_are_replaced() {
    a_rival_comes_second_and_dies(BackEnd::Nftables);
}

#[test]
fn the_stale_iptables_nft_rules_of_a_rival_that_came_second_are_replaced() {
    a_rival_comes_second_and_dies(BackEnd::IptablesNft);
}

#[test]
fn the_stale_iptables_legacy_rules_of_a_rival_that_came_second_are_replaced() {
    a_rival_comes_second_and_dies(BackEnd::IptablesLegacy);
}

fn a_rival_comes_second_and_dies(back_end: BackEnd) {
    with_fixture(|fixture| {
        let dns = fixture.cluster.api().create(Service::new("dns").udp("dns", 53));
        fixture.set_endpoints(&dns, &fixture.servers[..1]);
        let (proxy, mut rival) = (fixture.started(), kube_proxy(fixture, back_end));
        rival.start();
        eventually_eq("the rival is reported", Some(1.0), || metric(&proxy, "nodegate_rival_proxy"));
        let mut flow = fixture.client.open(dns.cluster_targets()[0]).unwrap();
        eventually_eq("the flow has a server", Ok("first".to_owned()), || {
            flow.ask_once().map(|it| it.backend)
        });
        rival.kill();

        fixture.set_endpoints(&dns, &fixture.servers[1..]);
        eventually_eq("the flow moves", Ok("second".to_owned()), || {
            // A CNI plugin's writes to the nat table must not count as a sign that the rival still runs.
            iptables(fixture, "-t nat -A POSTROUTING -d 203.0.113.255 -j RETURN");
            flow.ask_once().map(|it| it.backend)
        });
    });
}

#[test]
fn a_rival_is_expected_to_follow_a_change_that_was_written_during_a_repair() {
    with_fixture(|fixture| {
        let mut proxy = fixture.nodegate();
        // With these periods, a change is written only as part of a repair.
        proxy.set("iptables.syncPeriod", "2h").set("iptables.minSyncPeriod", "1h");
        proxy.start().wait_until_synced();
        let await_metric =
            |name, value| eventually_eq(&format!("{name} is set"), Some(value), || metric(&proxy, name));
        let run_and_kill_a_rival = || {
            let mut rival = kube_proxy(fixture, BackEnd::Nftables);
            rival.start();
            await_metric("nodegate_rival_proxy", 1.0);
            rival.kill();
        };
        run_and_kill_a_rival();
        await_metric("nodegate_rival_proxy", 0.0);
        // Rules that reappear after a takeover are left alone until they fail to follow a change.
        run_and_kill_a_rival();

        let changes = "kubeproxy_sync_proxy_rules_endpoint_changes_total";
        let before = metric(&proxy, changes).unwrap();
        fixture.set_endpoints(&fixture.web, &fixture.servers[1..]);
        await_metric(changes, before + 2.0);
        fixture.node.exec("nft", &["insert rule ip nodegate check-forward counter"]);
        fixture.await_answer(&fixture.web, "second");
    });
}
