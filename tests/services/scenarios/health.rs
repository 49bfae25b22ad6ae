//! What load balancers and the kubelet are told over HTTP.

use std::net::{Ipv4Addr, SocketAddr};

use serde_json::json;
use testbed::{Failure, Object, Proxy, Response, Service, eventually_eq};

use crate::differences::PROBE_AFTER_A_PROXY_HEADER;
use crate::harness::{BALANCER, Fixture, TestNode, dual_stack};

scenarios![
    health_and_mode_urls_answer,
    a_node_that_is_being_removed_fails_healthz_but_not_livez,
    the_health_check_port_counts_ready_local_endpoints,
    a_draining_node_fails_its_health_check_but_still_serves,
    a_probe_may_follow_a_proxy_protocol_header,
];

fn balanced() -> Service {
    dual_stack("web").load_balancer(*BALANCER).external_local()
}

#[track_caller]
fn assert_is_json(reply: &Response) {
    assert_eq!(reply.header("Content-Type"), Some("application/json"));
    assert_eq!(reply.header("X-Content-Type-Options"), Some("nosniff"));
}

/// Waits until the health check port of `service` on `test_node` reports `count` endpoints in both families.
#[track_caller]
fn expect_local_endpoints(test_node: &TestNode, service: &Service, count: usize) {
    let body = json!({
        "service": {"namespace": "default", "name": service.name()},
        "localEndpoints": count,
        "serviceProxyHealthy": true,
    });
    let expected = (if count > 0 { 200 } else { 503 }, Some(count.to_string()), body);
    for ip in test_node.node.ips() {
        eventually_eq(
            &format!("the health check at {ip} is right"),
            Ok::<_, Failure>(expected.clone()),
            || {
                let reply =
                    test_node.external_client.http_get((ip, service.health_check_port()), "/any/path")?;
                assert_is_json(&reply);
                Ok((
                    reply.status,
                    reply.header("X-Load-Balancing-Endpoint-Weight").map(str::to_owned),
                    reply.json(),
                ))
            },
        );
    }
}

fn health_and_mode_urls_answer(fixture @ &Fixture { a, .. }: &Fixture) {
    fixture.wait_for_sync();
    for ip in a.node.ips() {
        let get = |path| {
            a.external_client.http_get((ip, Proxy::HEALTH_PORT), path).expect("the health port is open")
        };
        for (path, eligible) in [("/healthz", json!(true)), ("/livez", json!(null))] {
            let reply = get(path);
            assert_is_json(&reply);
            let body = reply.json();
            assert_eq!(
                (reply.status, &body["healthy"], &body["nodeEligible"]),
                (200, &json!(true), &eligible),
                "{body}"
            );
            assert!(body["lastUpdated"].is_string() && body["currentTime"].is_string(), "{body}");
            assert!(
                ["IPv4", "IPv6"].iter().all(|family| body["status"][family]["healthy"] == true),
                "{body}"
            );
        }
        assert_eq!(get("/other").status, 404);
        let metrics = a.external_client.http_get((ip, Proxy::METRICS_PORT), "/proxyMode");
        assert_eq!(metrics.err(), Some(Failure::Refused), "the metrics port is for loopback only");
    }
    for (path, body) in [("/proxyMode", "nftables"), ("/healthz", "ok")] {
        let reply = fixture.proxy(a).get(Proxy::METRICS_PORT, path).expect("the metrics port is open");
        assert_eq!((reply.status, reply.body.as_str()), (200, body));
    }
}

fn a_node_that_is_being_removed_fails_healthz_but_not_livez(fixture @ &Fixture { a, .. }: &Fixture) {
    let web = fixture.deploy(balanced(), [a.one.endpoint()]);
    let get = |path| fixture.proxy(a).get(Proxy::HEALTH_PORT, path).expect("the health port is open");
    let expect_eligible = |eligible| {
        eventually_eq("/healthz follows the Node", if eligible { 200 } else { 503 }, || {
            get("/healthz").status
        });
        let body = get("/healthz").json();
        assert_eq!((&body["nodeEligible"], &body["healthy"]), (&json!(eligible), &json!(true)));
        assert_eq!(get("/livez").status, 200);
        expect_local_endpoints(a, &web, 1);
    };
    let tainted =
        |key| a.node.object().with(json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}));

    fixture.api().apply(tainted("ToBeDeletedByClusterAutoscaler"));
    expect_eligible(false);
    fixture.api().apply(tainted("example.org/other"));
    expect_eligible(true);

    let deleting =
        fixture.api().apply(a.node.object().with(json!({"metadata": {"finalizers": ["example.org/hold"]}})));
    fixture.api().delete(&deleting);
    expect_eligible(false);
    let release = json!({"metadata": {"finalizers": null}});
    let released =
        fixture.api().request("PATCH", &format!("/api/v1/nodes/{}", deleting.name()), Some(&release));
    assert_eq!(released.expect("the API server answers").status, 200);
}

fn the_health_check_port_counts_ready_local_endpoints(fixture @ &Fixture { a, b, .. }: &Fixture) {
    // The Service has two ports, but a pod counts once.
    let web = fixture.deploy(balanced(), [a.one.endpoint(), a.two.endpoint()]);
    expect_local_endpoints(a, &web, 2);
    expect_local_endpoints(b, &web, 0);

    fixture.set_endpoints(&web, [a.one.endpoint(), a.two.endpoint().unready(), b.one.endpoint()]);
    expect_local_endpoints(a, &web, 1);
    expect_local_endpoints(b, &web, 1);

    let connect = |ip| a.external_client.http_get((ip, web.health_check_port()), "/").err();
    for ip in a.spare_ips {
        assert_eq!(connect(ip), Some(Failure::Refused), "{ip} is not a NodePort address");
    }
    fixture.apply(dual_stack("web").load_balancer(*BALANCER));
    for ip in a.node.ips() {
        eventually_eq("the port closes under the Cluster policy", Some(Failure::Refused), || connect(ip));
    }
}

fn a_draining_node_fails_its_health_check_but_still_serves(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(balanced(), [a.one.endpoint(), b.one.endpoint()]);
    expect_local_endpoints(a, &web, 1);

    fixture.set_endpoints(&web, [a.one.endpoint().terminating(), b.one.endpoint()]);
    expect_local_endpoints(a, &web, 0);
    expect_local_endpoints(b, &web, 1);
    fixture
        .flows(&a.external_client, [web.targets(*BALANCER), a.node_ports(&web)].concat())
        .reach(&[&a.one])
        .unmasqueraded();
}

fn a_probe_may_follow_a_proxy_protocol_header(fixture @ &Fixture { a, .. }: &Fixture) {
    let web = fixture.deploy(balanced(), [a.one.endpoint()]);
    expect_local_endpoints(a, &web, 1);
    let ports = [web.health_check_port(), Proxy::HEALTH_PORT];
    let servers = a.node.ips().into_iter().flat_map(|ip| ports.map(|port| SocketAddr::new(ip, port)));
    let versions = ["send-proxy", "send-proxy-v2 proxy-v2-options crc32c"];
    let cases: Vec<_> =
        (7000..).zip(servers.flat_map(|server| versions.map(|it| format!("{server} {it}")))).collect();
    let sections = cases
        .iter()
        .map(|(port, server)| format!("listen {port}\n  bind 127.0.0.1:{port}\n  server node {server}\n"));
    let _balancer = a.external_client.haproxy(&String::from_iter(sections));
    for (port, server) in cases {
        let reply = a
            .external_client
            .http_get((Ipv4Addr::LOCALHOST, port), "/healthz")
            .expect("haproxy passes it on");
        assert_eq!(reply.status, fixture.expected(PROBE_AFTER_A_PROXY_HEADER), "{server}");
    }
}
