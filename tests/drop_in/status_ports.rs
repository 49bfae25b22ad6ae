//! The metrics and health ports, compared with those of the real kube-proxy.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use serde_json::{Value, json};
use testbed::{EndpointSlice, Family, Object, Program, Proxy, Service, Target, WAIT_TIMEOUT, eventually};

use crate::fixture::{Fixture, TARGET_PORT, await_backend, metric, with_fixture};

/// Runs a proxy until it has exported every series that needs no failure, and returns `/metrics` and `/configz`.
fn exercise(fixture: &Fixture, mut proxy: Proxy, mode: &str) -> (String, Value) {
    proxy.set("mode", mode).start().wait_until_synced();
    let dns = fixture.cluster.api().create(Service::new("dns").udp("dns", 53).families(&Family::BOTH));
    let annotation = json!({ "endpoints.kubernetes.io/last-change-trigger-time": "2099-01-01T00:00:00Z" });
    for family in Family::BOTH {
        let slice = EndpointSlice::new(&dns, family, TARGET_PORT).endpoints([fixture.servers[0].endpoint()]);
        let slice =
            fixture.cluster.api().apply(slice.with(json!({ "metadata": { "annotations": annotation } })));
        let series =
            format!("kubeproxy_network_programming_duration_seconds_count{{ip_family=\"{family}\"}}");
        eventually("the change is timed", || metric(&proxy, &series).ok_or("not yet"));
        let series =
            format!("kubeproxy_conntrack_reconciler_deleted_entries_total{{ip_family=\"{family}\"}}");
        eventually("conntrack is cleaned", || metric(&proxy, &series).ok_or("not yet"));
        fixture.cluster.api().delete(&slice);
    }
    fixture.cluster.api().delete(&dns);
    for path in ["/healthz", "/livez"] {
        assert_eq!(proxy.get(Proxy::HEALTH_PORT, path).unwrap().status, 200);
    }
    let get = |path| proxy.get(Proxy::METRICS_PORT, path).unwrap();
    (get("/metrics").body, get("/configz").json())
}

/// The types and the series, with labels but without values, of the metrics that nodegate shares with kube-proxy.
fn series(metrics: &str) -> BTreeSet<String> {
    let is_kept = |line: &&str| {
        ["kubeproxy_", "process_"].iter().any(|prefix| line.trim_start_matches("# TYPE ").starts_with(prefix))
    };
    let without_value = |line: &str| {
        if line.starts_with('#') { line.to_owned() } else { line.rsplit_once(' ').unwrap().0.to_owned() }
    };
    metrics.lines().filter(is_kept).map(without_value).collect()
}

#[test]
fn metrics_and_configz_are_kube_proxys() {
    with_fixture(|fixture| {
        // nodegate omits these series. They count iptables rules, or packets by counters that only kube-proxy's
        // iptables mode has.
        let without_meaning = ["iptables_total", "iptables_last", "_packets_total"];
        for mode in ["nftables", "iptables"] {
            let (our_metrics, our_config) = exercise(fixture, fixture.nodegate(), mode);
            let (their_metrics, their_config) =
                exercise(fixture, fixture.cluster.proxy(&fixture.node, Program::KubeProxy), mode);
            let (ours, mut theirs) = (series(&our_metrics), series(&their_metrics));
            theirs.retain(|series| !without_meaning.iter().any(|part| series.contains(part)));
            assert!(theirs.len() > 300, "{theirs:?}");
            assert_eq!(
                ours.symmetric_difference(&theirs).collect::<Vec<_>>(),
                Vec::<&String>::new(),
                "{mode}"
            );
            let requests = format!(
                "rest_client_requests_total{{code=\"200\",host=\"{}\",method=\"GET\"}} ",
                fixture.cluster.servers()[0].address()
            );
            assert!(our_metrics.contains(&requests) && their_metrics.contains(&requests));

            let mut expected = their_config;
            expected["kubeproxy.config.k8s.io"]["MinSyncPeriod"] = "0s".into();
            assert_eq!(our_config, expected, "{mode}");
        }
        let events = fixture
            .cluster
            .api()
            .get("/apis/events.k8s.io/v1/namespaces/default/events?fieldSelector=reason=Starting");
        let shape = |event: &Value| {
            ["type", "action", "regarding", "reportingController"].map(|field| event[field].to_string())
        };
        let shapes: Vec<_> = events["items"].as_array().unwrap().iter().map(shape).collect();
        assert!(shapes.len() >= 3 && shapes.iter().all(|shape| *shape == shapes[0]), "{shapes:?}");
    });
}

#[test]
fn in_iptables_mode_primary_with_a_loopback_bind_address_means_every_address() {
    with_fixture(|fixture| {
        let (loopback, port) = (
            Ipv4Addr::LOCALHOST.into(),
            fixture.web.node_port_targets([fixture.node.ip(Family::V4)])[0].address.port(),
        );
        let shown = [fixture.nodegate(), fixture.cluster.proxy(&fixture.node, Program::KubeProxy)].map(
            |mut proxy| {
                fixture.node.exec("nft", &["flush ruleset"]);
                proxy.set("bindAddress", "127.0.0.1").set("nodePortAddresses", json!(["primary"]));
                proxy.start().wait_until_synced();
                await_backend(&fixture.client, Target::tcp(fixture.node.ip(Family::V4), port), "first");
                await_backend(&fixture.node, Target::tcp(loopback, port), "first");
                let configz = proxy.get(Proxy::METRICS_PORT, "/configz").unwrap().json();
                configz["kubeproxy.config.k8s.io"]["NodePortAddresses"].clone()
            },
        );
        assert_eq!(shown[0], shown[1]);
    });
}

fn connect() -> TcpStream {
    let stream = TcpStream::connect(("127.0.0.1", Proxy::HEALTH_PORT)).unwrap();
    stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    stream
}

#[test]
fn idle_connections_cannot_keep_a_probe_out() {
    with_fixture(|fixture| {
        let proxy = fixture.started();
        let _idle: Vec<_> = fixture.node.run(|| (0..600).map(|_| connect()).collect());
        assert_eq!(proxy.get(Proxy::HEALTH_PORT, "/livez").unwrap().status, 200);
        let open = metric(&proxy, "process_open_fds").unwrap();
        assert!(open < 320.0, "{open} descriptors");
    });
}

#[test]
fn an_oversized_request_is_refused() {
    with_fixture(|fixture| {
        let _proxy = fixture.started();
        let mut oversized = fixture.node.run(connect);
        write!(oversized, "GET /livez HTTP/1.1\r\nX: {}", "x".repeat(17 << 10)).unwrap();
        let mut status = [0; 12];
        oversized.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 431");
    });
}

#[test]
fn a_request_that_is_never_finished_is_disconnected() {
    with_fixture(|fixture| {
        let _proxy = fixture.started();
        let mut slow = fixture.node.run(connect);
        let _ = slow.write_all(b"GET /livez HTT");
        let outcome = slow.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert_ne!(outcome, Err(std::io::ErrorKind::WouldBlock), "the server never hung up");
    });
}
