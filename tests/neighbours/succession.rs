//! From kube-proxy to nodegate and back, on a node whose other rules depend on the proxy.

use serde_json::json;
use testbed::{Failure, Family, Program, Traffic, eventually_eq, scratch_file};

use crate::site::{Mode, Site, await_outcome, expect, nodegate};
use crate::{portmap, scenarios};

scenarios! {
    a_swap_in_either_direction_fails_no_connection: Nodegate in ALL,
    once_kube_proxy_has_synced_what_we_left_does_nothing: Nodegate in ALL,
    nor_does_it_under_kube_proxy_in_another_mode: Nodegate in NFT_BACK_END,
    nor_if_kube_proxy_came_while_we_ran: Nodegate in NFT_BACK_END,
    rules_restored_from_kube_proxys_time_are_replaced: Nodegate in IPTABLES,
    a_change_of_mode_leaves_nothing_of_the_old_one: Nodegate in IPTABLES,
}

fn a_swap_in_either_direction_fails_no_connection(site: &Site) {
    if site.mode != Mode::Nftables {
        site.iptables("-P FORWARD DROP");
    }
    let web = site.deploy(site.service("web"));
    portmap::add(site, "pod", &site.node_ports(&web)[..2], json!({}));
    let mut old = site.proxy(Program::KubeProxy);
    old.start().wait_until_synced();
    // A CNI's network policies, which must stay ahead of the proxy's accept rules.
    site.iptables("-I FORWARD -i other0 -j DROP");
    let jumps = || {
        let is_shared = |line: &&str| ["-A FORWARD", "-A PREROUTING"].iter().any(|it| line.starts_with(it));
        let is_common = |line: &&str| !line.contains("NODEGATE") && !line.contains("--ctstate NEW");
        Vec::from_iter(site.saved().lines().filter(is_shared).filter(is_common).map(str::to_owned))
    };
    let order = jumps();
    let traffic = Traffic::start(&site.outsider, site.node_ports(&web));
    traffic.let_run(20);

    old.stop();
    let mut new = site.start();
    traffic.let_run(20);
    assert!(
        !site.saved().contains("KUBE-SVC-") && !site.node.exec("nft", &["list chains"]).contains("service-")
    );
    assert_eq!(jumps(), order);

    new.kill();
    old.start().wait_until_synced();
    traffic.let_run(20);
    assert!(new.flag("--cleanup").start().daemon().wait_for_exit().success());
    traffic.let_run(20);
    let left = site.saved() + &site.node.exec("nft", &["list ruleset"]);
    assert!(!left.to_lowercase().contains("nodegate"), "{left}");
    assert_eq!(jumps(), order);
    let report = traffic.stop();
    assert_eq!(
        (report.failures, Vec::from_iter(report.answers.into_keys())),
        (vec![], vec!["server".to_owned()])
    );
}

fn what_we_left_does_nothing(site: &Site, kube_proxys_mode: &str) {
    let [moved, deleted] = ["moved", "deleted"].map(|name| site.deploy(site.service(name)));
    let idle = site.store(site.service("idle"));
    let guarded = site
        .deploy(site.service("guarded").load_balancer(site.node.ips()).source_ranges(site.node.pod_cidrs()));
    let mut ours = site.start();
    expect(&site.outsider, &site.node_ports(&deleted), Ok("server"));
    ours.kill();

    site.point(&moved, &[&site.other]);
    [&deleted, &idle, &guarded].into_iter().for_each(|service| site.delete(service));
    let mut successor = site.proxy(Program::KubeProxy);
    successor.set("mode", kube_proxys_mode).start().wait_until_synced();
    assert!(site.node.exec("nft", &["list tables"]).contains("table ip nodegate"));
    let freed =
        [site.node_ports(&deleted), site.node_ports(&idle), guarded.targets(site.node.ips())].concat();
    let _listener = site.node.serve_at(freed.clone());
    for client in [&site.outsider, &site.client, &site.node] {
        expect(client, &site.node_ports(&moved), Ok("other"));
        expect(client, &freed, Ok(site.node.name()));
    }
    // Our tables know nothing of this one, and in nftables mode would drop it as unallocated.
    let later = site.deploy(site.service("later"));
    await_outcome(&site.client, &later.cluster_targets(), Ok("server"));
}

fn once_kube_proxy_has_synced_what_we_left_does_nothing(site: &Site) {
    what_we_left_does_nothing(site, if site.mode == Mode::Nftables { "nftables" } else { "iptables" });
}

fn nor_does_it_under_kube_proxy_in_another_mode(site: &Site) {
    what_we_left_does_nothing(site, if site.mode == Mode::Nftables { "iptables" } else { "nftables" });
}

fn nor_if_kube_proxy_came_while_we_ran(site: &Site) {
    let web = site.deploy(site.service("web"));
    let (mut ours, mut successor) = (site.start(), site.proxy(Program::KubeProxy));
    successor.set("mode", if site.mode == Mode::Nftables { "iptables" } else { "nftables" }).start();
    let [theirs, confirmation] = match site.mode {
        Mode::Nftables => ["--dst-type LOCAL -j KUBE-NODEPORTS", "chain nodegate-output"],
        _ => ["map service-ips", "table nodegate translates it"],
    };
    eventually_eq("it has synced both families, and we have given way", (2, 0), || {
        let rules = site.saved() + &site.node.exec("nft", &["list ruleset"]);
        (rules.matches(theirs).count(), rules.matches(confirmation).count())
    });
    ours.kill();
    site.delete(&web);
    let _listener = site.node.serve_at(site.node_ports(&web));
    await_outcome(&site.outsider, &site.node_ports(&web), Ok(site.node.name()));
}

fn rules_restored_from_kube_proxys_time_are_replaced(site: &Site) {
    let web = site.deploy(site.service("web"));
    site.proxy(Program::KubeProxy).start().wait_until_synced().stop();
    let program = |ending| site.mode.back_end().program(Family::V4, ending);
    let file = scratch_file(&site.node.exec(&program("-save"), &[]));
    site.point(&web, &[&site.other]);
    let _proxy = site.start();
    site.node.exec(&program("-restore"), &[&file.display().to_string(), "--wait"]);
    // No Service changes, so nothing but time shows that no kube-proxy is behind them.
    await_outcome(&site.client, &web.cluster_targets(), Ok("other"));
    assert!(!site.saved().contains("KUBE-SVC-"));
}

fn a_change_of_mode_leaves_nothing_of_the_old_one(site: &Site) {
    let (web, idle) = (site.deploy(site.service("web")), site.store(site.service("idle")));
    let mut proxy = site.proxy(nodegate());
    proxy.start().wait_until_synced();
    let traffic = Traffic::start(&site.outsider, site.node_ports(&web));
    for mode in ["nftables", "ipvs", "iptables"] {
        proxy.set("mode", mode).restart();
        traffic.let_run(20);
        expect(&site.client, &idle.cluster_targets(), Err(Failure::Refused));
        let has_table = || site.node.exec("nft", &["list tables"]).contains("kube-proxy");
        eventually_eq("only nftables mode has the table", mode == "nftables", has_table);
        assert_eq!(site.saved().contains("KUBE-SERVICES"), mode != "nftables");
    }
    assert_eq!(traffic.stop().failures, []);
}
