//! Rules that another process changes are repaired, without any help from the API server.

use testbed::{Family, Traffic, eventually, eventually_eq, set_endpoint_slot};

use crate::fixture::{metric, with_fixture};

const OTHER_TABLE: &str = "add table ip other; add set ip other big { type ipv4_addr . inet_service; }";
const REPAIRS: &str = "nodegate_repairs_total";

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
    });
}

#[test]
fn a_change_to_another_table_causes_no_full_sync() {
    with_fixture(|fixture| {
        fixture.node.exec("nft", &[OTHER_TABLE]);
        let proxy = fixture.started();
        let traffic = Traffic::start(&fixture.client, fixture.web.cluster_targets());
        fixture.node.exec("nft", &["add element ip other big { 198.18.0.1 . 1 }"]);
        fixture.set_endpoints(&fixture.web, &fixture.servers[1..]);
        fixture.await_answer(&fixture.web, "second");
        assert_eq!(
            metric(&proxy, "kubeproxy_sync_full_proxy_rules_duration_seconds_count{ip_family=\"IPv4\"}"),
            Some(1.0)
        );
        assert_eq!(traffic.stop().failures, []);
    });
}

#[test]
fn an_edit_whose_event_is_lost_in_a_flood_is_repaired() {
    with_fixture(|fixture| {
        fixture.node.exec("nft", &[OTHER_TABLE]);
        fixture.set_endpoints(&fixture.web, &fixture.servers[1..]);
        let mut proxy = fixture.started();
        // While the proxy is stopped, its queue of events overflows, and the event for the edit is lost.
        let pid = proxy.daemon().pid().to_string();
        fixture.node.exec("sh", &["-c", &format!("kill -STOP {pid}")]);
        for host in 0..40 {
            let elements: Vec<_> = (1..=2500).map(|port| format!("198.18.1.{host} . {port}")).collect();
            fixture.node.exec("nft", &[&format!("add element ip other big {{ {} }}", elements.join(", "))]);
        }
        fixture.node.exec("nft", &["--json", &set_endpoint_slot(fixture.web.cluster_targets()[0], 0, None)]);
        fixture.node.exec("sh", &["-c", &format!("kill -CONT {pid}")]);
        proxy.daemon().wait_for_log("nftables changed faster than its events could be read");
        fixture.await_answer(&fixture.web, "second");
        assert!(fixture.node.exec("nft", &["list set ip other big"]).contains("198.18.1.39 . 2500"));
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
        let status = |path| proxy.get(testbed::Proxy::HEALTH_PORT, path).map(|reply| reply.status);
        eventually_eq("the proxy is not live", Ok(503), || status("/livez"));
        assert_eq!([status("/healthz"), status("/readyz")], [Ok(503); 2]);
        let failures = "kubeproxy_sync_proxy_rules_iptables_restore_failures_total{ip_family=\"IPv4\"}";
        eventually("failures are counted", || {
            metric(&proxy, failures).filter(|count| *count > 1.0).ok_or("no")
        });

        owner.kill();
        eventually_eq("the proxy is live again", Ok(200), || status("/livez"));
        fixture.await_answer(&fixture.web, "first");
    });
}

#[test]
fn a_service_that_the_kernel_refuses_is_set_aside_until_it_is_accepted() {
    with_fixture(|fixture| {
        let sticky =
            fixture.cluster.api().create(testbed::Service::new("sticky").tcp("http", 80).affinity(60));
        fixture.set_endpoints(&sticky, &fixture.servers[..1]);
        // No rule may jump to a base chain. So a base chain with the name of the Service's affinity chain makes the
        // kernel refuse that Service alone.
        let chain = format!("chain ip nodegate affinity/{}/tcp/80", sticky.cluster_ip(Family::V4));
        let hooked = format!("add table ip nodegate; add {chain} {{ type nat hook output priority 0; }}");
        fixture.node.exec("nft", &[&hooked]);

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
