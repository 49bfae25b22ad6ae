//! What the proxy takes from its Node.

use std::net::{IpAddr, Ipv4Addr};

use serde_json::json;
use testbed::{Family, NodeObject, Object, Proxy, Service, eventually};

use crate::differences::{
    BOTH_FAMILIES_ALWAYS_GET_THE_HEALTH_CHECK_PORT, Change, NODE_ADDRESS_CHANGE, POD_CIDR_CHANGE,
};
use crate::harness::Verdict::{Ignored, Served};
use crate::harness::{BALANCER, Scene, Site, dual_stack};

scenarios![
    a_node_without_an_address_or_an_object,
    a_loopback_bind_address_opens_node_ports_on_every_address,
    a_family_without_a_node_address_has_node_ports_on_every_address,
    node_ports_follow_the_nodes_addresses,
    external_ips_of_the_node_stand_in_for_internal_ones,
    a_pod_cidr_that_comes_late_is_used,
    a_pod_cidr_that_changes,
];

/// kube-proxy waits half a minute in either case, so they share one scenario.
fn a_node_without_an_address_or_an_object(scene @ &Scene { a, b, .. }: &Scene) {
    scene.register(NodeObject::new(a.node.name()));
    scene.api().delete(&b.node.object());
    let web = scene.deploy(dual_stack("web").node_port(), [a.one.endpoint()]);
    for (site, status) in [(a, 200), (b, 503)] {
        scene.flows(&site.client, web.cluster_targets()).reach(&[&a.one]);
        let anywhere = web.node_port_targets(site.node.ips().into_iter().chain(site.spare_ips));
        scene.flows(&site.outsider, anywhere).are(Served);
        let health = scene.proxy(site).get(Proxy::HEALTH_PORT, "/healthz").expect("the health port is open");
        assert_eq!(health.status, status, "{health:?}");
    }
}

/// NodePorts and health-check ports answer on every address of `family`, and NodePorts of the other do not.
#[track_caller]
fn expect_unrestricted(scene: &Scene, site: &Site, family: Family) -> Service {
    let web =
        scene.deploy(dual_stack("web").load_balancer(*BALANCER).external_local(), [site.one.endpoint()]);
    scene.flows(&site.outsider, site.node_ports(&web)).are(Served);
    let other = Family::BOTH[usize::from(family == Family::V4)];
    scene.flows(&site.outsider, web.node_port_targets([site.spare_ips[family]])).are(Served);
    scene.flows(&site.outsider, web.node_port_targets([site.spare_ips[other]])).are(Ignored);

    let probe = |ip| site.outsider.http_get((ip, web.health_check_port()), "/").map(|reply| reply.status);
    let addresses = [site.node.ip(other), site.node.ip(family), site.spare_ips[family]];
    let fewest =
        if scene.outcome(BOTH_FAMILIES_ALWAYS_GET_THE_HEALTH_CHECK_PORT) { addresses.len() } else { 1 };
    eventually("the health-check port answers", || {
        let statuses = addresses.map(probe);
        if statuses.iter().filter(|it| **it == Ok(200)).count() >= fewest { Ok(()) } else { Err(statuses) }
    });
    web
}

fn a_loopback_bind_address_opens_node_ports_on_every_address(scene @ &Scene { a, b, .. }: &Scene) {
    scene.proxy(a).set("bindAddress", "127.0.0.1");
    scene.proxy(b).set("bindAddress", "::1").set("metricsBindAddress", "127.0.0.1:10249");
    let web = expect_unrestricted(scene, a, Family::V4);
    scene.flows(&a.node, web.node_port_targets([IpAddr::from(Ipv4Addr::LOCALHOST)])).are(Ignored);
    expect_unrestricted(scene, b, Family::V6);
}

fn a_family_without_a_node_address_has_node_ports_on_every_address(scene @ &Scene { a, b, .. }: &Scene) {
    scene.register(a.node.object().addresses([a.node.ips().v4]));
    scene.register(b.node.object().addresses([Ipv4Addr::LOCALHOST.into(), b.node.ips().v6]));
    expect_unrestricted(scene, a, Family::V6);
    expect_unrestricted(scene, b, Family::V4);
}

fn node_ports_follow_the_nodes_addresses(scene @ &Scene { a, b, .. }: &Scene) {
    let web = scene.deploy(dual_stack("web").node_port(), [b.one.endpoint()]);
    let (old, new) = (a.node_ports(&web), web.node_port_targets(a.spare_ips));
    scene.flows(&a.outsider, &old).are(Served);

    scene.api().apply(a.node.object().addresses(a.spare_ips));
    if scene.outcome(NODE_ADDRESS_CHANGE) == Change::WaitsForRestart {
        scene.set_endpoints(&web, [b.two.endpoint()]);
        scene.flows(&a.outsider, &old).unlike_explain("the verdict").are(Served);
        scene.flows(&a.outsider, &new).unlike_explain("the verdict").are(Ignored);
        scene.restart(a);
    }
    scene.flows(&a.outsider, &new).soon().are(Served);
    scene.flows(&a.outsider, &old).soon().are(Ignored);
}

fn external_ips_of_the_node_stand_in_for_internal_ones(scene @ &Scene { a, b, .. }: &Scene) {
    let entry = |kind, ip| json!({"type": kind, "address": ip});
    let external =
        |site: &Site| site.spare_ips.into_iter().map(|ip| entry("ExternalIP", ip)).collect::<Vec<_>>();
    let internal: Vec<_> = b.node.ips().into_iter().map(|ip| entry("InternalIP", ip)).collect();
    for (site, addresses) in [(a, external(a)), (b, [external(b), internal].concat())] {
        scene.register(site.node.object().with(json!({"status": {"addresses": addresses}})));
    }
    let web = scene.deploy(dual_stack("web").node_port(), [a.one.endpoint()]);
    scene.flows(&a.outsider, web.node_port_targets(a.spare_ips)).are(Served);
    scene.flows(&a.outsider, a.node_ports(&web)).are(Ignored);
    scene.flows(&b.outsider, b.node_ports(&web)).are(Served);
    scene.flows(&b.outsider, web.node_port_targets(b.spare_ips)).are(Ignored);
}

fn a_pod_cidr_that_comes_late_is_used(scene @ &Scene { a, b, .. }: &Scene) {
    scene.register(a.node.object().pod_cidrs([]));
    scene.configure("detectLocalMode", "NodeCIDR");
    scene.launch();
    // By the time that one proxy has synced, the other has very likely seen its Node.
    scene.proxy(b).wait_until_synced();

    scene.api().apply(a.node.object());
    let web =
        scene.deploy(dual_stack("web").node_port().external_local(), [a.one.endpoint(), b.one.endpoint()]);
    scene.flows(&a.client, a.node_ports(&web)).soon().reach(&[&a.one, &b.one]);
    scene.flows(&a.outsider, web.cluster_targets()).reach(&[&a.one, &b.one]).masqueraded_by(a);
}

fn a_pod_cidr_that_changes(scene @ &Scene { a, b, .. }: &Scene) {
    scene.register(a.node.object().pod_cidrs(b.node.pod_cidrs()));
    scene.configure("detectLocalMode", "NodeCIDR");
    let web =
        scene.deploy(dual_stack("web").node_port().external_local(), [a.one.endpoint(), b.one.endpoint()]);
    scene.flows(&a.client, web.cluster_targets()).reach(&[&a.one, &b.one]).masqueraded_by(a);

    scene.register(a.node.object());
    if scene.outcome(POD_CIDR_CHANGE) == Change::EndsTheProcess {
        assert!(!scene.proxy(a).daemon().wait_for_exit().success());
        scene.proxy(a).start().wait_until_synced();
    }
    scene.flows(&a.client, a.node_ports(&web)).soon().reach(&[&a.one, &b.one]);
    scene.flows(&a.client, web.cluster_targets()).reach(&[&a.one, &b.one]).unmasqueraded();
}
