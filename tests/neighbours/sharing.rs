//! Sharing tables, and nftables as a whole, with other programs.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use testbed::{EndpointSlice, Failure, Family, Iptables, Proxy, Service, eventually_eq, scratch_file};

use crate::fixture::{Fixture, Mode, TARGET_PORT, await_outcome, expect};
use crate::scenarios;

scenarios! {
    readers_finish_while_endpoints_keep_changing: Both in NFT_BACK_END,
    a_saved_ruleset_loads_over_the_running_one: Both in NFTABLES,
a_loaded_ruleset_is_brought_up_to_date_each_time: Nodegate in NFTABLES,
    calico_can_tell_the_mode_and_the_back_end: Both in ALL,
    the_shared_rules_are_repaired: Nodegate in ALL,
    services_outlast_a_flush_of_iptables_with_no_daemon: Nodegate in IPTABLES,
    iptables_reads_our_rules_as_those_that_it_would_write: Nodegate in IPTABLES,
    others_rules_and_counters_come_through_unchanged: Nodegate in ALL,
    an_old_kubelet_keeps_its_chains: Nodegate in ALL,
    a_table_that_cannot_be_written_fails_readiness_but_no_service: Nodegate in LEGACY,
}

const REPAIRS: &str = "nodegate_repairs_total";

fn readers_finish_while_endpoints_keep_changing(fixture: &Fixture) {
    let rule = |number: u32| {
        format!("-A POLICY -s 198.51.100.{} -p tcp --dport {} -j RETURN\n", number % 250, 1 + number)
    };
    let policy = format!("*filter\n:POLICY - [0:0]\n{}COMMIT\n", String::from_iter((0..10_000).map(rule)));
    let policy = scratch_file(&policy).display().to_string();
    fixture.node.exec("iptables-nft-restore", &["--noflush", &policy]);
    let web = fixture.deploy(fixture.service("web"));
    let proxy = fixture.start();
    let syncs = || proxy.metric("kubeproxy_sync_proxy_rules_duration_seconds_count");
    let (api, is_over) = (fixture.cluster.api(), AtomicBool::new(false));
    let slices = [&fixture.other, &fixture.server]
        .map(|pod| EndpointSlice::new(&web, Family::V4, TARGET_PORT).endpoints([pod.endpoint()]));
    std::thread::scope(|scope| {
        let churn = scope.spawn(|| {
            // The limit ends the churn if the test fails.
            for slice in slices.iter().cycle().take(4000).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                api.apply(slice.clone());
                std::thread::sleep(Duration::from_millis(25));
            }
        });
        for reader in [
            &["iptables-nft-save"][..],
            &["iptables-nft-restore", "--noflush", &policy],
            &["nft", "list", "ruleset"],
        ] {
            let before = syncs();
            eventually_eq("changes are flowing", true, || syncs() > before + 2.0);
            let mut command = Command::new("sh");
            command.args(["-c", "exec \"$@\" >/dev/null", "-"]).args(reader);
            assert!(fixture.node.start(reader[0], &mut command).wait_for_exit().success());
        }
        assert!(!churn.is_finished(), "the readers finished only because the changes had");
        is_over.store(true, Ordering::Relaxed);
    });
}

/// Saves the ruleset together with a firewall's table, which is then deleted so that loading the file shows.
fn save_ruleset(fixture: &Fixture) -> String {
    fixture.node.exec("nft", &["add table inet firewall"]);
    let saved = fixture.node.exec("nft", &["list ruleset"]);
    fixture.node.exec("nft", &["delete table inet firewall"]);
    saved
}

fn load_ruleset(fixture: &Fixture, text: &str) {
    fixture.node.exec("nft", &["-f", &scratch_file(text).display().to_string()]);
    fixture.node.exec("nft", &["delete table inet firewall"]);
}

/// Starts the proxy with a Service that has affinity and one that has none, and saves the ruleset. Then changes the
/// second Service's endpoint, since a saved file is usually stale by the time that it is loaded.
fn start_and_save(fixture: &Fixture) -> (Proxy, [Service; 2], String) {
    let web = fixture.deploy(fixture.service("web").affinity(60));
    let plain = fixture.deploy(fixture.service("plain"));
    let proxy = fixture.start();
    expect(&fixture.client, &[web.cluster_targets(), plain.cluster_targets()].concat(), Ok("server"));
    let saved = save_ruleset(fixture);
    fixture.set_endpoints(&plain, &[&fixture.other]);
    await_outcome(&fixture.client, &plain.cluster_targets(), Ok("other"));
    (proxy, [web, plain], saved)
}

fn a_saved_ruleset_loads_over_the_running_one(fixture: &Fixture) {
    let (_proxy, [web, _], saved) = start_and_save(fixture);
    load_ruleset(fixture, &saved);
    expect(&fixture.client, &web.cluster_targets(), Ok("server"));
}

fn a_loaded_ruleset_is_brought_up_to_date_each_time(fixture: &Fixture) {
    let (proxy, [web, plain], saved) = start_and_save(fixture);
    let iptables = || fixture.saved().replace(char::is_numeric, "");
    let before = iptables();
    // After the flush, all of nodegate's sets are ones that nft created. The third load is over those.
    for preamble in ["", "flush ruleset\n", ""] {
        let repairs = proxy.metric(REPAIRS);
        load_ruleset(fixture, &format!("{preamble}{saved}"));
        expect(&fixture.client, &web.cluster_targets(), Ok("server"));
        eventually_eq("the rules are repaired", true, || proxy.metric(REPAIRS) > repairs);
        expect(&fixture.client, &plain.cluster_targets(), Ok("other"));
        eventually_eq("iptables reads its tables as before", before.clone(), iptables);
    }
}

fn calico_can_tell_the_mode_and_the_back_end(fixture: &Fixture) {
    let _proxy = fixture.start();
    let chains = fixture.node.exec("nft", &["list chains"]);
    for family in ["ip", "ip6"] {
        let has_sign = chains.contains(&format!("table {family} kube-proxy {{\n\tchain "));
        assert_eq!(has_sign, fixture.mode == Mode::Nftables, "{chains}");
    }
    for back_end in [Iptables::Nft, Iptables::Legacy] {
        let is_used = fixture.mode != Mode::Nftables && back_end == fixture.mode.back_end();
        assert_eq!(back_end.save(&fixture.node).contains("\n-A "), is_used, "{back_end:?}");
    }
}

fn the_shared_rules_are_repaired(fixture: &Fixture) {
    if fixture.mode != Mode::Nftables {
        fixture.iptables("-P FORWARD DROP");
    }
    let (web, idle) = (fixture.deploy(fixture.service("web")), fixture.store(fixture.service("idle")));
    let mut proxy = fixture.start();
    let rules = || match fixture.mode {
        Mode::Nftables => BTreeSet::from([fixture.node.exec("nft", &["list table ip kube-proxy"])]),
        _ => fixture.saved().lines().filter(|line| line.starts_with("-A")).map(str::to_owned).collect(),
    };
    let right = rules();
    let iptables = fixture.mode.back_end().program(Family::V4, " --wait");
    let edits = match fixture.mode {
        Mode::Nftables => ["delete table ip kube-proxy", "flush chain ip kube-proxy services"]
            .map(|it| format!("nft {it}"))
            .to_vec(),
        _ => [
            "-t nat -F",
            "-F",
            "-t nat -F KUBE-SERVICES",
            "-t nat -D PREROUTING 2",
            "-I KUBE-FORWARD -j DROP",
        ]
        .map(|it| format!("{iptables} {it}"))
        .to_vec(),
    };
    for (count, edit) in (1..).zip(&edits) {
        fixture.node.exec("sh", &["-c", edit]);
        eventually_eq(&format!("`{edit}` is repaired"), f64::from(count), || proxy.metric(REPAIRS));
        assert_eq!(rules(), right, "{edit}");
        expect(&fixture.external_client, &fixture.node_ports(&web), Ok("server"));
        expect(&fixture.client, &idle.cluster_targets(), Err(Failure::Refused));
    }
    eventually_eq("each repair is logged once", edits.len(), || {
        proxy.daemon().lines_with("Repaired our rules in shared tables").len()
    });

    // A restart must write nothing. A rewritten rule would have a new handle.
    let state = || {
        fixture.node.exec("nft", &["--handle", "--stateless", "list ruleset"])
            + &fixture.saved().replace(char::is_numeric, "")
    };
    let before = state();
    proxy.restart();
    assert_eq!(state(), before);
}

fn services_outlast_a_flush_of_iptables_with_no_daemon(fixture: &Fixture) {
    let web = fixture.deploy(fixture.service("web"));
    fixture.start().kill();
    fixture.iptables("-t nat -F");
    expect(&fixture.client, &web.cluster_targets(), Ok("server"));
    for target in fixture.node_ports(&web) {
        assert_eq!(
            fixture.external_client.probe(target).unwrap().source,
            fixture.node.router_ips()[target.family()]
        );
    }
}

fn iptables_reads_our_rules_as_those_that_it_would_write(fixture: &Fixture) {
    let web = fixture.deploy(fixture.service("web").load_balancer([]).external_local());
    let mut proxy = fixture.start();
    let rules =
        || Vec::from_iter(fixture.saved().lines().filter(|line| !line.starts_with(':')).map(str::to_owned));
    let ours = rules();
    assert!(ours.iter().any(|rule| rule.contains(&format!("--dport {}", web.health_check_port()))));
    for family in Family::BOTH {
        let [check, save, restore] =
            [" --wait", "-save", "-restore --wait"].map(|it| fixture.mode.back_end().program(family, it));
        // This is how kube-proxy and the kubelet look for their rules.
        let each_rule = format!(
            "for t in nat filter; do {save} -t $t | sed -n 's/^-A/-C/p' | xargs -L1 {check} -t $t || exit 1; done"
        );
        fixture.node.exec("sh", &["-c", &each_rule]);
        fixture.node.exec("sh", &["-c", &format!("saved=$({save}) && echo \"$saved\" | {restore}")]);
    }
    assert_eq!(BTreeSet::from_iter(rules()), BTreeSet::from_iter(ours));
    // A restart compares everything, and must find nothing to write.
    let handles = || fixture.node.exec("nft", &["--handle", "--stateless", "list ruleset"]);
    let restored = handles();
    assert_eq!(proxy.daemon().lines_with("Repaired"), [""; 0]);
    proxy.restart();
    assert_eq!(handles(), restored);
    // iptables-nft has rewritten the mark match in its native form, which nodegate must accept.
    assert_eq!(restored.contains("meta mark & 0x00004000 != 0x00004000"), fixture.mode == Mode::Iptables);
    expect(&fixture.external_client, &fixture.node_ports(&web), Ok("server"));
}

fn others_rules_and_counters_come_through_unchanged(fixture: &Fixture) {
    for rule in [
        "-N A-FIRST",
        "-N Z-LAST",
        "-N EMPTY",
        "-A FORWARD -i other0 -m comment --comment theirs -c 5 600 -j Z-LAST",
        "-A FORWARD -i other0 -c 7 800",
        "-A Z-LAST -p udp -m multiport --dports 1,2 -m limit --limit 3/s -c 1 2 -g A-FIRST",
        "-A A-FIRST -p tcp -j REJECT --reject-with tcp-reset",
        "-A A-FIRST -j EMPTY",
        "-t nat -A POSTROUTING -o other0 -c 3 4 -j MASQUERADE",
    ] {
        fixture.iptables(rule);
    }
    let theirs = || {
        let saved = Family::BOTH
            .map(|family| fixture.node.exec(&fixture.mode.back_end().program(family, "-save"), &["-c"]));
        let is_kept = |line: &&str| line.starts_with('[') || line.starts_with(':') && line.contains(" - ");
        let mut lines = Vec::from_iter(saved.concat().lines().filter(is_kept).map(str::to_owned));
        lines.sort();
        lines
    };
    let before = theirs();
    let mut proxy = fixture.start();
    let during = theirs();
    assert!(before.iter().all(|line| during.contains(line)), "{during:#?}");
    proxy.stop();
    assert!(proxy.flag("--cleanup").start().daemon().wait_for_exit().success());
    assert_eq!(theirs(), before);
    let tables = fixture.node.exec("nft", &["list tables"]);
    assert!(!tables.contains("nodegate") && !tables.contains("kube-proxy"), "{tables}");
}

fn an_old_kubelet_keeps_its_chains(fixture: &Fixture) {
    let chains = ["KUBE-MARK-DROP", "KUBE-MARK-MASQ", "KUBE-POSTROUTING"].map(|name| format!("-N {name}"));
    let rules = [
        "KUBE-MARK-DROP -j MARK --or-mark 0x8000",
        "KUBE-MARK-MASQ -j MARK --or-mark 0x4000",
        "POSTROUTING -m comment --comment 'kubernetes postrouting rules' -j KUBE-POSTROUTING",
        "KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN",
        "KUBE-POSTROUTING -j MARK --xor-mark 0x4000",
        "KUBE-POSTROUTING -m comment --comment 'kubernetes service traffic requiring SNAT' -j MASQUERADE --random-fully",
    ];
    let run = |command: &str| {
        for family in Family::BOTH {
            let program = fixture.mode.back_end().program(family, " --wait -t nat");
            fixture.node.exec("sh", &["-c", &format!("{program} {command}")]);
        }
    };
    chains.iter().cloned().chain(rules.map(|rule| format!("-A {rule}"))).for_each(|command| run(&command));
    fixture.iptables("-A OUTPUT -m mark --mark 0x8000/0x8000 -j DROP");
    let web = fixture.deploy(fixture.service("web"));
    let mut proxy = fixture.start();
    expect(&fixture.node, &web.cluster_targets(), Ok("server"));
    rules.iter().for_each(|rule| run(&format!("-C {rule}")));
    proxy.stop();
    assert!(proxy.flag("--cleanup").start().daemon().wait_for_exit().success());
    rules.iter().for_each(|rule| run(&format!("-C {rule}")));
}

fn a_table_that_cannot_be_written_fails_readiness_but_no_service(fixture: &Fixture) {
    let (web, idle) = (fixture.deploy(fixture.service("web")), fixture.store(fixture.service("idle")));
    // Give this proxy a lock file of its own, so that holding it does not block other scenarios.
    let lock = scratch_file("");
    let holder = std::fs::File::open(&lock).unwrap();
    holder.lock().unwrap();
    let mut proxy = fixture.proxy(fixture.program.clone());
    proxy.mount(&lock, "/run/xtables.lock").start();
    proxy.daemon().wait_for_log("Our rules in shared tables cannot be written");
    await_outcome(&fixture.client, &web.cluster_targets(), Ok("server"));
    await_outcome(&fixture.client, &idle.cluster_targets(), Err(Failure::Refused));
    let readiness = proxy.get(Proxy::HEALTH_PORT, "/readyz").unwrap();
    assert_eq!((readiness.status, &readiness.json()["waitingFor"][0]), (503, &"the shared tables".into()));
    assert!(!fixture.saved().contains("KUBE-SERVICES"));

    drop(holder);
    proxy.wait_until_synced();
    assert!(fixture.saved().contains("KUBE-SERVICES"));
}
