//! From kube-proxy to nodegate and back, on a node whose other rules depend on the proxy.

use serde_json::json;
use testbed::{Failure, Family, Program, Traffic, eventually_eq, scratch_file};

use crate::fixture::{Fixture, Mode, await_outcome, expect, nodegate};
use crate::{portmap, scenarios};

scenarios! {
    a_swap_in_either_direction_fails_no_connection: Nodegate in ALL,
    leftover_tables_are_inactive_once_kube_proxy_has_synced: Nodegate in ALL,
    leftover_tables_are_inactive_under_kube_proxy_in_another_mode: Nodegate in NFT_BACK_END,
    leftover_tables_are_inactive_if_kube_proxy_started_while_nodegate_ran: Nodegate in NFT_BACK_END,
    rules_restored_from_kube_proxys_time_are_replaced: Nodegate in IPTABLES,
    a_change_of_mode_leaves_nothing_of_the_old_one: Nodegate in IPTABLES,
}

fn a_swap_in_either_direction_fails_no_connection(fixture: &Fixture) {
    if fixture.mode != Mode::Nftables {
        fixture.iptables("-P FORWARD DROP");
    }
    let web = fixture.deploy(fixture.service("web"));
    portmap::add(fixture, "pod", &fixture.node_ports(&web)[..2], json!({}));
    let mut old = fixture.proxy(Program::KubeProxy);
    old.start().wait_until_synced();
    // A CNI's network policies, which must stay ahead of the proxy's accept rules.
    fixture.iptables("-I FORWARD -i other0 -j DROP");
    let jumps = || {
        let is_shared = |line: &&str| ["-A FORWARD", "-A PREROUTING"].iter().any(|it| line.starts_with(it));
        let is_common = |line: &&str| !line.contains("NODEGATE") && !line.contains("--ctstate NEW");
        Vec::from_iter(fixture.saved().lines().filter(is_shared).filter(is_common).map(str::to_owned))
    };
    let order = jumps();
    let traffic = Traffic::start(&fixture.external_client, fixture.node_ports(&web));
    traffic.let_run(20);

    old.stop();
    let mut new = fixture.start();
    traffic.let_run(20);
    assert!(
        !fixture.saved().contains("KUBE-SVC-")
            && !fixture.node.exec("nft", &["list chains"]).contains("service-")
    );
    assert_eq!(jumps(), order);

    new.kill();
    old.start().wait_until_synced();
    traffic.let_run(20);
    assert!(new.flag("--cleanup").start().daemon().wait_for_exit().success());
    traffic.let_run(20);
    let left = fixture.saved() + &fixture.node.exec("nft", &["list ruleset"]);
    assert!(!left.to_lowercase().contains("nodegate"), "{left}");
    assert_eq!(jumps(), order);
    let report = traffic.stop();
    assert_eq!(
        (report.failures, Vec::from_iter(report.answers.into_keys())),
        (vec![], vec!["server".to_owned()])
    );
}

fn leftover_tables_are_inactive(fixture: &Fixture, kube_proxys_mode: &str) {
    let [moved, deleted] = ["moved", "deleted"].map(|name| fixture.deploy(fixture.service(name)));
    let idle = fixture.store(fixture.service("idle"));
    let guarded = fixture.deploy(
        fixture.service("guarded").load_balancer(fixture.node.ips()).source_ranges(fixture.node.pod_cidrs()),
    );
    let mut ours = fixture.start();
    expect(&fixture.external_client, &fixture.node_ports(&deleted), Ok("server"));
    ours.kill();

    fixture.set_endpoints(&moved, &[&fixture.other]);
    [&deleted, &idle, &guarded].into_iter().for_each(|service| fixture.delete(service));
    let mut successor = fixture.proxy(Program::KubeProxy);
    successor.set("mode", kube_proxys_mode).start().wait_until_synced();
    assert!(fixture.node.exec("nft", &["list tables"]).contains("table ip nodegate"));
    let freed =
        [fixture.node_ports(&deleted), fixture.node_ports(&idle), guarded.targets(fixture.node.ips())]
            .concat();
    let _listener = fixture.node.serve_at(freed.clone());
    for client in [&fixture.external_client, &fixture.client, &fixture.node] {
        expect(client, &fixture.node_ports(&moved), Ok("other"));
        expect(client, &freed, Ok(fixture.node.name()));
    }
    // nodegate's tables do not know this Service, and in nftables mode would drop its traffic if they were active.
    let later = fixture.deploy(fixture.service("later"));
    await_outcome(&fixture.client, &later.cluster_targets(), Ok("server"));
}

fn leftover_tables_are_inactive_once_kube_proxy_has_synced(fixture: &Fixture) {
    leftover_tables_are_inactive(
        fixture,
        if fixture.mode == Mode::Nftables { "nftables" } else { "iptables" },
    );
}

fn leftover_tables_are_inactive_under_kube_proxy_in_another_mode(fixture: &Fixture) {
    leftover_tables_are_inactive(
        fixture,
        if fixture.mode == Mode::Nftables { "iptables" } else { "nftables" },
    );
}

fn leftover_tables_are_inactive_if_kube_proxy_started_while_nodegate_ran(fixture: &Fixture) {
    let web = fixture.deploy(fixture.service("web"));
    let (mut ours, mut successor) = (fixture.start(), fixture.proxy(Program::KubeProxy));
    successor.set("mode", if fixture.mode == Mode::Nftables { "iptables" } else { "nftables" }).start();
    let [theirs, confirmation] = match fixture.mode {
        Mode::Nftables => ["--dst-type LOCAL -j KUBE-NODEPORTS", "chain nodegate-output"],
        _ => ["map service-ips", "table nodegate translates it"],
    };
    eventually_eq("kube-proxy has synced both families, and nodegate has yielded", (2, 0), || {
        let rules = fixture.saved() + &fixture.node.exec("nft", &["list ruleset"]);
        (rules.matches(theirs).count(), rules.matches(confirmation).count())
    });
    ours.kill();
    fixture.delete(&web);
    let _listener = fixture.node.serve_at(fixture.node_ports(&web));
    await_outcome(&fixture.external_client, &fixture.node_ports(&web), Ok(fixture.node.name()));
}

fn rules_restored_from_kube_proxys_time_are_replaced(fixture: &Fixture) {
    let web = fixture.deploy(fixture.service("web"));
    fixture.proxy(Program::KubeProxy).start().wait_until_synced().stop();
    let program = |ending| fixture.mode.back_end().program(Family::V4, ending);
    let file = scratch_file(&fixture.node.exec(&program("-save"), &[]));
    fixture.set_endpoints(&web, &[&fixture.other]);
    let _proxy = fixture.start();
    fixture.node.exec(&program("-restore"), &[&file.display().to_string(), "--wait"]);
    // No Service changes here, so only a timeout can show nodegate that no kube-proxy is behind the restored rules.
    await_outcome(&fixture.client, &web.cluster_targets(), Ok("other"));
    assert!(!fixture.saved().contains("KUBE-SVC-"));
}

fn a_change_of_mode_leaves_nothing_of_the_old_one(fixture: &Fixture) {
    let (web, idle) = (fixture.deploy(fixture.service("web")), fixture.store(fixture.service("idle")));
    let mut proxy = fixture.proxy(nodegate());
    proxy.start().wait_until_synced();
    let traffic = Traffic::start(&fixture.external_client, fixture.node_ports(&web));
    for mode in ["nftables", "ipvs", "iptables"] {
        proxy.set("mode", mode).restart();
        traffic.let_run(20);
        expect(&fixture.client, &idle.cluster_targets(), Err(Failure::Refused));
        let has_table = || fixture.node.exec("nft", &["list tables"]).contains("kube-proxy");
        eventually_eq("only nftables mode has the table", mode == "nftables", has_table);
        assert_eq!(fixture.saved().contains("KUBE-SERVICES"), mode != "nftables");
    }
    assert_eq!(traffic.stop().failures, []);
}
