//! What the proxy takes from its Node.

use std::net::{IpAddr, Ipv4Addr};

use serde_json::json;
use testbed::{Family, NodeObject, Object, Proxy, Service, eventually, eventually_eq};

use crate::differences::{
    BOTH_FAMILIES_ALWAYS_GET_THE_HEALTH_CHECK_PORT, Change, NODE_ADDRESS_CHANGE, POD_CIDR_CHANGE,
};
use crate::harness::Outcome::{Ignored, Served};
use crate::harness::{BALANCER, Fixture, TestNode, dual_stack};

scenarios![
    a_node_without_an_address_or_an_object,
    a_loopback_bind_address_opens_node_ports_on_every_address,
    a_family_without_a_node_address_has_node_ports_on_every_address,
    node_ports_follow_the_nodes_addresses,
    external_ips_of_the_node_stand_in_for_internal_ones,
    a_pod_cidr_that_comes_late_is_used,
    a_pod_cidr_that_changes,
];

/// Node `a` has no address and node `b` has no Node object. kube-proxy waits half a minute in either case, so the
/// two cases share one scenario.
fn a_node_without_an_address_or_an_object(fixture @ &Fixture { a, b, .. }: &Fixture) {
    fixture.register(NodeObject::new(a.node.name()));
    fixture.api().delete(&b.node.object());
    let web = fixture.deploy(dual_stack("web").node_port(), [a.one.endpoint()]);
    for (test_node, status) in [(a, 200), (b, 503)] {
        fixture.flows(&test_node.client, web.cluster_targets()).reach(&[&a.one]);
        let anywhere = web.node_port_targets(test_node.node.ips().into_iter().chain(test_node.spare_ips));
        fixture.flows(&test_node.external_client, anywhere).are(Served);
        let health =
            fixture.proxy(test_node).get(Proxy::HEALTH_PORT, "/healthz").expect("the health port is open");
        assert_eq!(health.status, status, "{health:?}");
    }
}

/// NodePorts and health-check ports answer on every address of `family`, and NodePorts of the other do not.
#[track_caller]
fn expect_unrestricted(fixture: &Fixture, test_node: &TestNode, family: Family) -> Service {
    let web = fixture
        .deploy(dual_stack("web").load_balancer(*BALANCER).external_local(), [test_node.one.endpoint()]);
    fixture.flows(&test_node.external_client, test_node.node_ports(&web)).are(Served);
    let other = Family::BOTH[usize::from(family == Family::V4)];
    fixture
        .flows(&test_node.external_client, web.node_port_targets([test_node.spare_ips[family]]))
        .are(Served);
    fixture
        .flows(&test_node.external_client, web.node_port_targets([test_node.spare_ips[other]]))
        .are(Ignored);

    let probe =
        |ip| test_node.external_client.http_get((ip, web.health_check_port()), "/").map(|reply| reply.status);
    let addresses = [test_node.node.ip(other), test_node.node.ip(family), test_node.spare_ips[family]];
    let fewest =
        if fixture.expected(BOTH_FAMILIES_ALWAYS_GET_THE_HEALTH_CHECK_PORT) { addresses.len() } else { 1 };
    eventually("the health-check port answers", || {
        let statuses = addresses.map(probe);
        if statuses.iter().filter(|it| **it == Ok(200)).count() >= fewest { Ok(()) } else { Err(statuses) }
    });
    web
}

fn a_loopback_bind_address_opens_node_ports_on_every_address(fixture @ &Fixture { a, b, .. }: &Fixture) {
    fixture.proxy(a).set("bindAddress", "127.0.0.1");
    fixture.proxy(b).set("bindAddress", "::1").set("metricsBindAddress", "127.0.0.1:10249");
    let web = expect_unrestricted(fixture, a, Family::V4);
    fixture.flows(&a.node, web.node_port_targets([IpAddr::from(Ipv4Addr::LOCALHOST)])).are(Ignored);
    expect_unrestricted(fixture, b, Family::V6);
}

fn a_family_without_a_node_address_has_node_ports_on_every_address(
    fixture @ &Fixture { a, b, .. }: &Fixture,
) {
    fixture.register(a.node.object().addresses([a.node.ips().v4]));
    fixture.register(b.node.object().addresses([Ipv4Addr::LOCALHOST.into(), b.node.ips().v6]));
    expect_unrestricted(fixture, a, Family::V6);
    expect_unrestricted(fixture, b, Family::V4);
}

fn node_ports_follow_the_nodes_addresses(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(dual_stack("web").node_port(), [b.one.endpoint()]);
    let (old, new) = (a.node_ports(&web), web.node_port_targets(a.spare_ips));
    fixture.flows(&a.external_client, &old).are(Served);

    fixture.api().apply(a.node.object().addresses(a.spare_ips));
    if fixture.expected(NODE_ADDRESS_CHANGE) == Change::WaitsForRestart {
        fixture.set_endpoints(&web, [b.two.endpoint()]);
        fixture.flows(&a.external_client, &old).unlike_explain("the verdict").are(Served);
        fixture.flows(&a.external_client, &new).unlike_explain("the verdict").are(Ignored);
        fixture.restart(a);
    }
    fixture.flows(&a.external_client, &new).eventually().are(Served);
    fixture.flows(&a.external_client, &old).eventually().are(Ignored);
}

fn external_ips_of_the_node_stand_in_for_internal_ones(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let entry = |kind, ip| json!({"type": kind, "address": ip});
    let external = |test_node: &TestNode| {
        test_node.spare_ips.into_iter().map(|ip| entry("ExternalIP", ip)).collect::<Vec<_>>()
    };
    let internal: Vec<_> = b.node.ips().into_iter().map(|ip| entry("InternalIP", ip)).collect();
    for (test_node, addresses) in [(a, external(a)), (b, [external(b), internal].concat())] {
        fixture.register(test_node.node.object().with(json!({"status": {"addresses": addresses}})));
    }
    let web = fixture.deploy(dual_stack("web").node_port(), [a.one.endpoint()]);
    fixture.flows(&a.external_client, web.node_port_targets(a.spare_ips)).are(Served);
    fixture.flows(&a.external_client, a.node_ports(&web)).are(Ignored);
    fixture.flows(&b.external_client, b.node_ports(&web)).are(Served);
    fixture.flows(&b.external_client, web.node_port_targets(b.spare_ips)).are(Ignored);
}

/// The number of open watches on a single Node. Only the proxies open any.
fn node_watches(fixture: &Fixture) -> f64 {
    let metrics = fixture.api().request("GET", "/metrics", None).expect("the API server answers");
    let labels = [r#"resource="nodes""#, r#"scope="resource""#, r#"verb="WATCH""#];
    let series = metrics.series("apiserver_longrunning_requests");
    series
        .iter()
        .filter(|(name, _)| labels.iter().all(|label| name.contains(label)))
        .map(|(_, count)| count)
        .sum()
}

fn a_pod_cidr_that_comes_late_is_used(fixture @ &Fixture { a, b, .. }: &Fixture) {
    fixture.register(a.node.object().pod_cidrs([]));
    fixture.configure("detectLocalMode", "NodeCIDR");
    eventually_eq("the proxies of earlier scenarios have closed their watches", 0.0, || {
        node_watches(fixture)
    });
    fixture.launch();
    eventually_eq("both proxies have read their Node", 2.0, || node_watches(fixture));
    fixture.proxy(b).wait_until_synced();

    fixture.api().apply(a.node.object());
    let web =
        fixture.deploy(dual_stack("web").node_port().external_local(), [a.one.endpoint(), b.one.endpoint()]);
    fixture.flows(&a.client, a.node_ports(&web)).eventually().reach(&[&a.one, &b.one]);
    fixture.flows(&a.external_client, web.cluster_targets()).reach(&[&a.one, &b.one]).masqueraded_by(a);
}

fn a_pod_cidr_that_changes(fixture @ &Fixture { a, b, .. }: &Fixture) {
    fixture.register(a.node.object().pod_cidrs(b.node.pod_cidrs()));
    fixture.configure("detectLocalMode", "NodeCIDR");
    let web =
        fixture.deploy(dual_stack("web").node_port().external_local(), [a.one.endpoint(), b.one.endpoint()]);
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.one, &b.one]).masqueraded_by(a);

    fixture.register(a.node.object());
    if fixture.expected(POD_CIDR_CHANGE) == Change::EndsTheProcess {
        assert!(!fixture.proxy(a).daemon().wait_for_exit().success());
        fixture.proxy(a).start().wait_until_synced();
    }
    fixture.flows(&a.client, a.node_ports(&web)).eventually().reach(&[&a.one, &b.one]);
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.one, &b.one]).unmasqueraded();
}
