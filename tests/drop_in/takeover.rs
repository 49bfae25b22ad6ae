//! From each of kube-proxy's back ends to nodegate, and back, while a client keeps connecting.

use testbed::{Failure, Family, Iptables, Object, Program, Proxy, Service, Traffic, eventually_eq};

use crate::site::{Site, await_backend, metric, on_site};

#[derive(Clone, Copy, PartialEq)]
enum BackEnd {
    Nftables,
    IptablesNft,
    IptablesLegacy,
}

fn kube_proxy(site: &Site, back_end: BackEnd) -> Proxy {
    let mut proxy = site.cluster.proxy(&site.node, Program::KubeProxy);
    proxy.set("mode", if back_end == BackEnd::Nftables { "nftables" } else { "iptables" });
    proxy.iptables(if back_end == BackEnd::IptablesLegacy { Iptables::Legacy } else { Iptables::Nft });
    proxy
}

fn iptables(site: &Site, command: &str) -> String {
    site.node.exec("iptables-nft", &command.split(' ').collect::<Vec<_>>())
}

fn nodegate(site: &Site, back_end: BackEnd) -> Proxy {
    let mut proxy = site.nodegate();
    proxy.set("mode", if back_end == BackEnd::Nftables { "nftables" } else { "iptables" });
    proxy.start().wait_until_synced();
    proxy
}

/// `while_in_charge` runs once nodegate has taken over.
fn there_and_back(site: &Site, back_end: BackEnd, while_in_charge: impl FnOnce(&mut Proxy)) {
    let idle = site.cluster.api().create(Service::new("idle").tcp("http", 80));
    let mut old = kube_proxy(site, back_end);
    old.start().wait_until_synced();
    site.await_answer(&site.web, "first");
    let targets = site.web.cluster_targets().into_iter().chain(site.web.node_port_targets(site.node.ips()));
    let traffic = Traffic::start(&site.client, targets);
    traffic.let_run(20);
    old.stop();

    let mut new = nodegate(site, back_end);
    // Its old rule refuses this one, and sends the other to the wrong pod.
    site.point(&idle, &site.servers[..1]);
    site.point(&site.web, &site.servers[1..]);
    site.await_answer(&idle, "first");
    site.await_answer(&site.web, "second");
    while_in_charge(&mut new);

    // Our table stays, and goes stale.
    new.kill();
    site.point(&site.web, &site.servers[..1]);
    old.start().wait_until_synced();
    site.await_answer(&site.web, "first");
    assert!(site.ruleset().contains("table ip nodegate"));

    assert!(new.flag("--cleanup").start().daemon().wait_for_exit().success());
    assert!(!site.ruleset().contains("nodegate"));
    traffic.let_run(20);
    assert_eq!(traffic.stop().failures, []);
}

#[test]
fn from_nftables_mode_and_back() {
    on_site(|site| {
        there_and_back(site, BackEnd::Nftables, |_| {
            assert!(!site.ruleset().contains("map service-ips"));
        });
    });
}

#[test]
fn uninstall_removes_our_rules_only_after_kube_proxys_first_sync() {
    on_site(|site| {
        let hand_back = || {
            let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_nodegate"));
            command.args(["on-node", "hand-back", "proxy", "--address=127.0.0.1", "--port=10249"]);
            site.node.start("hand-back", &mut command)
        };
        let mut new = nodegate(site, BackEnd::Nftables);
        site.await_answer(&site.web, "first");
        let traffic = Traffic::start(&site.client, site.web.cluster_targets());
        // A nodegate that runs is no kube-proxy.
        assert!(hand_back().wait_for_exit().success());
        new.stop();
        let mut waiting = hand_back();
        waiting.wait_for_log("cannot be read");

        // It runs, and so its pod would be ready, but it cannot see the Services.
        let role =
            site.cluster.api().get("/apis/rbac.authorization.k8s.io/v1/clusterroles/system:node-proxier");
        let nodes_alone = serde_json::json!([{"apiGroups": [""], "resources": ["nodes"], "verbs": ["*"]}]);
        site.cluster.api().apply(role.clone().with(serde_json::json!({"rules": nodes_alone})));
        let mut old = kube_proxy(site, BackEnd::Nftables);
        old.start().daemon().wait_for_log("forbidden");
        waiting.wait_for_log("has not finished its first sync");
        traffic.let_run(20);
        assert!(waiting.exit_status().is_none() && site.ruleset().contains("table ip nodegate"));

        site.cluster.api().apply(role);
        assert!(waiting.wait_for_exit().success());
        assert!(!site.ruleset().contains("nodegate"));
        traffic.let_run(20);
        assert_eq!(traffic.stop().failures, []);
    });
}

#[test]
fn from_iptables_mode_and_back_keeping_what_others_need() {
    on_site(|site| {
        for command in [
            "-N KUBE-KUBELET-CANARY",
            "-t nat -N KUBE-MARK-MASQ",
            "-t nat -N CNI",
            "-t nat -A CNI -j KUBE-MARK-MASQ",
        ] {
            iptables(site, command);
        }
        there_and_back(site, BackEnd::IptablesNft, |_| {
            let chains = || {
                let saved =
                    site.node.exec("iptables-nft-save", &[]) + &site.node.exec("ip6tables-nft-save", &[]);
                let mut names: Vec<_> =
                    saved.lines().filter_map(|line| line.strip_prefix(":KUBE-")?.split(' ').next()).collect();
                names.sort_unstable();
                names.dedup();
                names.join(" ")
            };
            let left =
                "FIREWALL FORWARD KUBELET-CANARY MARK-MASQ NODEPORTS POSTROUTING PROXY-FIREWALL SERVICES";
            assert_eq!(chains(), left, "only ours and others' are left");
            assert!(iptables(site, "-t nat -S KUBE-MARK-MASQ").contains("-j MARK"));
        });
    });
}

#[test]
fn in_nftables_mode_where_the_firewall_drops_forwarded_packets_the_old_accept_rules_stay() {
    on_site(|site| {
        let outsider = site.cluster.add_outsider("outsider", &site.node);
        let target = site.web.node_port_targets([site.node.ip(Family::V4)])[0];
        for (firewall, failure) in
            [("-A FORWARD -j REJECT", Failure::Refused), ("-P FORWARD DROP", Failure::TimedOut)]
        {
            site.node.exec("nft", &["flush ruleset"]);
            iptables(site, firewall);
            kube_proxy(site, BackEnd::IptablesNft).start().wait_until_synced().stop();
            let mut new = nodegate(site, BackEnd::Nftables);
            new.daemon().wait_for_log("so the chain KUBE-FORWARD is kept");
            assert!(!iptables(site, "-t nat -S").contains("KUBE-SERVICES"));
            await_backend(&outsider, target, "first");

            iptables(site, "-F KUBE-FORWARD");
            eventually_eq("without them the firewall wins", Err(failure), || outsider.glance(target));
        }
    });
}

#[test]
fn from_iptables_legacy_and_back() {
    on_site(|site| {
        there_and_back(site, BackEnd::IptablesLegacy, |_| {
            let saved = Iptables::Legacy.save(&site.node);
            assert!(saved.contains("-A KUBE-SERVICES") && !saved.contains("KUBE-SVC-"), "{saved}");
            assert!(!Iptables::Nft.save(&site.node).contains("KUBE"));
        });
    });
}

#[test]
fn the_addresses_that_ipvs_mode_leaves_on_an_interface_do_no_harm() {
    on_site(|site| {
        site.node.namespace().add_bridge("kube-ipvs0").unwrap();
        site.node.namespace().add_address("kube-ipvs0", site.web.cluster_ip(Family::V4).into()).unwrap();
        let mut proxy = site.nodegate();
        proxy.set("mode", "ipvs").set("clusterCIDR", "").start().wait_until_synced();
        proxy.daemon().wait_for_log("IPVS state (the interface kube-ipvs0)");
        site.await_answer(&site.web, "first");
        assert_eq!(site.node.probe(site.web.cluster_targets()[0]).unwrap().source, site.node.router_ips().v4);
    });
}

#[test]
fn a_rival_is_reported_and_its_rules_go_when_it_does() {
    on_site(|site| {
        let mut rival = kube_proxy(site, BackEnd::Nftables);
        rival.start().wait_until_synced();
        let traffic = Traffic::start(&site.client, site.web.cluster_targets());
        let mut proxy = site.nodegate();
        proxy
            .start()
            .daemon()
            .wait_for_log("A rival proxy, kube-proxy, is running on this node (it holds our ports)");
        assert!(site.ruleset().contains("table ip kube-proxy"));
        site.await_event("RivalProxy");
        rival.stop();
        eventually_eq("its tables are gone", false, || site.ruleset().contains("kube-proxy"));
        assert_eq!(traffic.stop().failures, []);
    });
}

#[test]
fn a_rival_that_comes_second_is_noticed_and_its_stale_rules_stop_counting() {
    on_site(|site| {
        let dns = site.cluster.api().create(Service::new("dns").udp("dns", 53));
        for back_end in [BackEnd::Nftables, BackEnd::IptablesNft, BackEnd::IptablesLegacy] {
            site.point(&dns, &site.servers[..1]);
            let (proxy, mut rival) = (site.started(), kube_proxy(site, back_end));
            rival.start();
            eventually_eq("the rival is reported", Some(1.0), || metric(&proxy, "nodegate_rival_proxy"));
            let mut flow = site.client.open(dns.cluster_targets()[0]).unwrap();
            eventually_eq("the flow has a server", Ok("first".to_owned()), || {
                flow.glance().map(|it| it.backend)
            });
            rival.kill();

            site.point(&dns, &site.servers[1..]);
            eventually_eq("the flow moves", Ok("second".to_owned()), || {
                // A CNI plugin that keeps writing is no sign of the rival.
                iptables(site, "-t nat -A POSTROUTING -d 203.0.113.255 -j RETURN");
                flow.glance().map(|it| it.backend)
            });
        }
    });
}

#[test]
fn a_rival_is_expected_to_follow_a_change_that_was_written_during_a_repair() {
    on_site(|site| {
        let mut proxy = site.nodegate();
        // Changes then wait for a repair.
        proxy.set("iptables.syncPeriod", "2h").set("iptables.minSyncPeriod", "1h");
        proxy.start().wait_until_synced();
        let await_metric =
            |name, value| eventually_eq(&format!("{name} is set"), Some(value), || metric(&proxy, name));
        let run_and_kill_a_rival = || {
            let mut rival = kube_proxy(site, BackEnd::Nftables);
            rival.start();
            await_metric("nodegate_rival_proxy", 1.0);
            rival.kill();
        };
        run_and_kill_a_rival();
        await_metric("nodegate_rival_proxy", 0.0);
        // Rules that come back are left alone until they miss a change.
        run_and_kill_a_rival();

        let changes = "kubeproxy_sync_proxy_rules_endpoint_changes_total";
        let before = metric(&proxy, changes).unwrap();
        site.point(&site.web, &site.servers[1..]);
        await_metric(changes, before + 2.0);
        site.node.exec("nft", &["insert rule ip nodegate check-forward counter"]);
        site.await_answer(&site.web, "second");
    });
}
