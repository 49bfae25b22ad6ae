//! Rules that another process changes are repaired, without any help from the API server.

use testbed::{
    Endpoint, EndpointSlice, Family, Proxy, Service, eventually, eventually_eq, ranges, scratch_file,
    set_endpoint_slot,
};

use crate::fixture::{Fixture, metric, with_fixture};

const REPAIRS: &str = "nodegate_repairs_total";
const COMPARISONS: &str = "nodegate_table_comparisons_total";
const FULL_SYNCS: &str = "kubeproxy_sync_full_proxy_rules_duration_seconds_count{ip_family=\"IPv4\"}";
const FAILURES: &str = "kubeproxy_sync_proxy_rules_iptables_restore_failures_total{ip_family=\"IPv4\"}";

/// Runs `test` while the proxy is stopped, so that its events queue up.
fn while_stopped(fixture: &Fixture, proxy: &mut Proxy, test: impl FnOnce()) {
    let pid = proxy.daemon().pid();
    fixture.node.exec("sh", &["-c", &format!("kill -STOP {pid}")]);
    test();
    fixture.node.exec("sh", &["-c", &format!("kill -CONT {pid}")]);
}

/// Loads a set of 100,000 elements into another table.
fn reload_large_set(fixture: &Fixture, table: &str) {
    let elements = (0..40).flat_map(|host| (1..=2500).map(move |port| format!("198.18.1.{host} . {port}")));
    let script = format!(
        "add table {table}; add set {table} big {{ type ipv4_addr . inet_service; }}; flush set {table} big
         add element {table} big {{ {} }}",
        Vec::from_iter(elements).join(", ")
    );
    fixture.node.exec("nft", &["-f", &scratch_file(&script).to_string_lossy()]);
}

/// Loads a block list of 25,000 networks, whose events come in two sizes.
fn reload_block_list(fixture: &Fixture) {
    let networks = (0..25_000).map(|number| format!("2001:db8:{number:x}::/64"));
    let script = format!(
        "add table inet filter; add set inet filter blocked {{ type ipv6_addr; flags interval; }}
         flush set inet filter blocked; add element inet filter blocked {{ {} }}",
        Vec::from_iter(networks).join(", ")
    );
    fixture.node.exec("nft", &["-f", &scratch_file(&script).to_string_lossy()]);
}

#[test]
fn anything_from_a_flush_to_one_element_is_repaired_logged_and_counted() {
    with_fixture(|fixture| {
        let mut proxy = fixture.started();
        fixture.cluster.servers()[0].black_hole();
        let (frontend, wrong_endpoint) =
            (fixture.web.cluster_targets()[0], (fixture.servers[1].ip(Family::V4), 8080).into());
        let edits = [
            "flush ruleset".to_owned(),
            "delete table ip6 nodegate".to_owned(),
            "delete chain ip nodegate nat-prerouting".to_owned(),
            "flush chain ip nodegate services".to_owned(),
            "insert rule ip nodegate check-forward drop".to_owned(),
            "add chain ip nodegate foreign".to_owned(),
            set_endpoint_slot(frontend, 0, None),
            set_endpoint_slot(frontend, 1, Some(wrong_endpoint)),
        ];
        for (count, edit) in (1..).zip(&edits) {
            fixture.node.exec("nft", &["--json", edit]);
            eventually_eq(&format!("`{edit}` is repaired"), Some(f64::from(count)), || {
                metric(&proxy, REPAIRS)
            });
            fixture.await_answer(&fixture.web, "first");
        }
        eventually_eq("each repair is logged once", edits.len(), || {
            proxy.daemon().lines_with("Repaired the rules: nft (pid ").len()
        });
        let reads_of_everything = [FULL_SYNCS, COMPARISONS].map(|series| metric(&proxy, series));
        assert_eq!(reads_of_everything, [Some(3.0), Some(0.0)], "only the start and the two deleted tables");
    });
}

#[test]
fn another_programs_large_set_has_no_effect() {
    with_fixture(|fixture| {
        let mut proxy = fixture.started();
        while_stopped(fixture, &mut proxy, || {
            for _ in 0..2 {
                reload_large_set(fixture, "inet filter");
                reload_block_list(fixture);
            }
            let sockets = fixture.node.exec("cat", &["/proc/net/netlink"]);
            let mut drops = sockets.lines().skip(1).map(|line| line.split_whitespace().nth(8));
            assert!(drops.all(|count| count == Some("0")), "a queue has overflowed:\n{sockets}");
        });
        // Events are read in order, so this repair shows that the earlier ones were.
        fixture.node.exec("nft", &["add chain ip nodegate foreign"]);
        proxy.daemon().wait_for_log("Repaired the rules: nft (pid ");
        assert_eq!([FULL_SYNCS, COMPARISONS].map(|series| metric(&proxy, series)), [Some(1.0), Some(0.0)]);
    });
}

#[test]
fn a_repair_that_races_with_the_next_edit_needs_no_full_sync() {
    with_fixture(|fixture| {
        let proxy = fixture.started();
        let chains = (0..5000).map(|number| format!("add chain ip nodegate trace-{number}\n"));
        // The second edit comes while the proxy is checking those chains, and makes the kernel refuse to delete one.
        let script = format!(
            "nft -f {}; sleep 0.02; nft 'add chain ip nodegate trace-0; add rule ip nodegate services jump trace-0'",
            scratch_file(&String::from_iter(chains)).display()
        );
        fixture.node.exec("sh", &["-c", &script]);
        eventually_eq("the chains go", false, || {
            fixture.node.exec("nft", &["list chains"]).contains("trace-")
        });
        eventually("it is counted", || metric(&proxy, REPAIRS).filter(|count| *count > 0.0).ok_or("not yet"));
        assert_eq!(metric(&proxy, FULL_SYNCS), Some(1.0));
    });
}

#[test]
fn an_edit_whose_event_is_lost_in_a_flood_is_repaired_without_holding_up_changes() {
    with_fixture(|fixture| {
        fixture.set_endpoints(&fixture.web, &fixture.servers[1..]);
        let mut proxy = fixture.started();
        while_stopped(fixture, &mut proxy, || {
            // The socket filter cannot tell this name from nodegate's, so the queue overflows.
            reload_large_set(fixture, "ip nodes");
            fixture
                .node
                .exec("nft", &["--json", &set_endpoint_slot(fixture.web.cluster_targets()[0], 0, None)]);
        });
        proxy.daemon().wait_for_log("nftables changed faster than its events could be read");
        fixture.await_answer(&fixture.web, "second");
        assert_eq!(metric(&proxy, FULL_SYNCS), Some(1.0), "the engine never read the tables itself");
        assert!(fixture.node.exec("nft", &["list set ip nodes big"]).contains("198.18.1.39 . 2500"));
    });
}

#[test]
fn flushes_during_loads_cause_no_back_off_and_leave_no_rule_missing() {
    with_fixture(|fixture| {
        let (api, pod) =
            (fixture.cluster.api(), |it| Endpoint::new("pod", ranges::PODS.nth(it), "other", "zone"));
        let large =
            api.create((1..=30).fold(Service::new("large"), |it, port| it.tcp(&format!("p{port}"), port)));
        api.create(EndpointSlice::new(&large, Family::V4, 8080).endpoints((5000..6000).map(pod)));
        // In this mode no Service answers unless the shared rules are back too.
        let mut proxy = fixture.nodegate();
        proxy.set("mode", "nftables").start().wait_until_synced();
        for count in 1..=9 {
            eventually("a load fails", || {
                fixture.node.exec("nft", &["flush ruleset"]);
                let failures = metric(&proxy, &FAILURES.replace("iptables_restore", "nftables_sync"));
                failures.filter(|failures| *failures >= f64::from(count)).ok_or("not yet")
            });
        }
        fixture.await_answer(&fixture.web, "first");
        assert_eq!(proxy.daemon().lines_with("The rules are out of date"), [""; 0]);
    });
}

#[test]
fn a_table_that_cannot_be_written_fails_liveness_until_it_can() {
    with_fixture(|fixture| {
        let mut proxy = fixture.nodegate();
        proxy.set("iptables.syncPeriod", "1s").start().wait_until_synced();
        // A table with `flags owner` refuses changes by other processes for as long as its owner lives.
        let script =
            "(echo 'delete table ip nodegate; add table ip nodegate { flags owner; }'; sleep 600) | nft -i";
        let mut owner = fixture.node.start(
            "owner",
            std::process::Command::new("unshare").args(["--pid", "--kill-child", "sh", "-c", script]),
        );
        let status = |path| proxy.get(Proxy::HEALTH_PORT, path).map(|reply| reply.status);
        eventually_eq("the proxy is not live", Ok(503), || status("/livez"));
        assert_eq!([status("/healthz"), status("/readyz")], [Ok(503); 2]);
        eventually("failures are counted", || {
            metric(&proxy, FAILURES).filter(|count| *count > 1.0).ok_or("no")
        });

        owner.kill();
        eventually_eq("the proxy is live again", Ok(200), || status("/livez"));
        proxy.daemon().wait_for_log("made the table with `flags owner`");
        fixture.await_answer(&fixture.web, "first");
    });
}

#[test]
fn a_service_that_the_kernel_refuses_is_set_aside_until_it_is_accepted() {
    with_fixture(|fixture| {
        // Without earlier rules, the proxy could clear the table before it had listed the Service.
        drop(fixture.started());
        let sticky = fixture.cluster.api().create(Service::new("sticky").tcp("http", 80).affinity(60));
        fixture.set_endpoints(&sticky, &fixture.servers[..1]);
        // No rule may jump to a base chain. So a base chain with the name of the Service's affinity chain makes the
        // kernel refuse that Service alone.
        let chain = format!("chain ip nodegate affinity/{}/tcp/80", sticky.cluster_ip(Family::V4));
        fixture.node.exec("nft", &[&format!("add {chain} {{ type nat hook output priority 0; }}")]);

        let proxy = fixture.started();
        assert_eq!(fixture.await_event("ServiceSetAside")["regarding"]["name"], "sticky");
        assert_eq!(metric(&proxy, "nodegate_services_set_aside"), Some(1.0));
        assert_eq!(proxy.get(10256, "/state").unwrap().json()["servicesSetAside"], 1);
        fixture.set_endpoints(&fixture.web, &fixture.servers[1..]);
        fixture.await_answer(&fixture.web, "second");

        fixture.node.exec("nft", &[&format!("delete {chain}")]);
        fixture.await_answer(&sticky, "first");
        eventually_eq("nothing is set aside", Some(0.0), || metric(&proxy, "nodegate_services_set_aside"));
    });
}
