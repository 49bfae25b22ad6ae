//! Rules that someone else changes are put right, with no word from the API server.

use testbed::{Family, Traffic, eventually, eventually_eq, set_endpoint_slot};

use crate::site::{metric, on_site};

const REPAIRS: &str = "nodegate_repairs_total";

#[test]
fn anything_from_a_flush_to_one_element_is_repaired_logged_and_counted() {
    on_site(|site| {
        let mut proxy = site.started();
        site.cluster.servers()[0].black_hole();
        let (frontend, stranger) =
            (site.web.cluster_targets()[0], (site.servers[1].ip(Family::V4), 8080).into());
        let edits = [
            "flush ruleset".to_owned(),
            "delete table ip6 nodegate".to_owned(),
            "delete chain ip nodegate nat-prerouting".to_owned(),
            "flush chain ip nodegate services".to_owned(),
            "insert rule ip nodegate check-forward drop".to_owned(),
            set_endpoint_slot(frontend, 0, None),
            set_endpoint_slot(frontend, 1, Some(stranger)),
        ];
        for (count, edit) in (1..).zip(&edits) {
            site.node.exec("nft", &["--json", edit]);
            eventually_eq(&format!("`{edit}` is repaired"), Some(f64::from(count)), || {
                metric(&proxy, REPAIRS)
            });
            site.await_answer(&site.web, "first");
        }
        eventually_eq("each repair is logged once", edits.len(), || {
            proxy.daemon().lines_with("Repaired the rules: nft (pid ").len()
        });
    });
}

#[test]
fn other_tables_are_left_alone_and_an_edit_hidden_in_a_flood_of_events_is_found() {
    on_site(|site| {
        site.node
            .exec("nft", &["add table ip other; add set ip other big { type ipv4_addr . inet_service; }"]);
        let mut proxy = site.started();
        let traffic = Traffic::start(&site.client, site.web.cluster_targets());
        site.node.exec("nft", &["add element ip other big { 198.18.0.1 . 1 }"]);
        site.point(&site.web, &site.servers[1..]);
        site.await_answer(&site.web, "second");
        assert_eq!(
            metric(&proxy, "kubeproxy_sync_full_proxy_rules_duration_seconds_count{ip_family=\"IPv4\"}"),
            Some(1.0)
        );
        assert_eq!(traffic.stop().failures, []);

        // While the proxy is stopped its queue fills, and the edit is among the events that are lost.
        let pid = proxy.daemon().pid().to_string();
        site.node.exec("sh", &["-c", &format!("kill -STOP {pid}")]);
        for host in 0..40 {
            let elements: Vec<_> = (1..=2500).map(|port| format!("198.18.1.{host} . {port}")).collect();
            site.node.exec("nft", &[&format!("add element ip other big {{ {} }}", elements.join(", "))]);
        }
        site.node.exec("nft", &["--json", &set_endpoint_slot(site.web.cluster_targets()[0], 0, None)]);
        site.node.exec("sh", &["-c", &format!("kill -CONT {pid}")]);
        proxy.daemon().wait_for_log("more changes to nftables than could be followed");
        site.await_answer(&site.web, "second");
        assert!(site.node.exec("nft", &["list set ip other big"]).contains("198.18.1.39 . 2500"));
    });
}

#[test]
fn a_table_that_cannot_be_written_fails_liveness_until_it_can() {
    on_site(|site| {
        let mut proxy = site.nodegate();
        proxy.set("iptables.syncPeriod", "1s").start().wait_until_synced();
        // A table with an owner refuses everyone else for as long as that process lives.
        let script =
            "(echo 'delete table ip nodegate; add table ip nodegate { flags owner; }'; sleep 600) | nft -i";
        let mut owner = site.node.start(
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
        site.await_answer(&site.web, "first");
    });
}

#[test]
fn a_service_that_the_kernel_refuses_is_set_aside_until_it_is_accepted() {
    on_site(|site| {
        let sticky = site.cluster.api().create(testbed::Service::new("sticky").tcp("http", 80).affinity(60));
        site.point(&sticky, &site.servers[..1]);
        // Nothing may jump to a hooked chain, so one under this name makes the kernel refuse that Service alone.
        let chain = format!("chain ip nodegate affinity/{}/tcp/80", sticky.cluster_ip(Family::V4));
        let hooked = format!("add table ip nodegate; add {chain} {{ type nat hook output priority 0; }}");
        site.node.exec("nft", &[&hooked]);

        let proxy = site.started();
        assert_eq!(site.await_event("ServiceSetAside")["regarding"]["name"], "sticky");
        assert_eq!(metric(&proxy, "nodegate_services_set_aside"), Some(1.0));
        assert_eq!(proxy.get(10256, "/state").unwrap().json()["servicesSetAside"], 1);
        site.point(&site.web, &site.servers[1..]);
        site.await_answer(&site.web, "second");

        site.node.exec("nft", &[&format!("delete {chain}")]);
        site.await_answer(&sticky, "first");
        eventually_eq("nothing is set aside", Some(0.0), || metric(&proxy, "nodegate_services_set_aside"));
    });
}
