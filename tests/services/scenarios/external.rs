//! NodePorts, external IPs and load balancers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde_json::json;
use testbed::{Family, Host, Object, ranges};

use crate::differences::{KNOWS_THE_EXTERNAL_IPS_GATE, SOURCE_RANGES_OF_THE_OTHER_FAMILY};
use crate::harness::Verdict::{Dropped, Ignored, Served};
use crate::harness::{BALANCER, EXTERNAL_IP, Scene, dual_stack, exposed, tcp_and_udp};

scenarios![
    node_ports_answer_on_the_primary_addresses_only,
    node_port_addresses_choose_where_node_ports_answer,
    external_ips_work_whether_or_not_a_node_owns_them,
    a_feature_gate_turns_external_ips_off,
    one_of_two_services_wins_a_shared_address,
    load_balancer_addresses_are_intercepted_unless_proxied,
    source_ranges_guard_only_load_balancer_addresses,
    source_ranges_that_admit_the_node_admit_the_balancer,
    source_ranges_of_only_the_other_family,
];

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

fn only(host: &Host) -> Vec<IpNet> {
    host.ips().into_iter().map(IpNet::from).collect()
}

fn node_ports_answer_on_the_primary_addresses_only(scene @ &Scene { a, b, .. }: &Scene) {
    let web = scene.deploy(dual_stack("web").node_port(), [a.one.endpoint(), b.one.endpoint()]);
    for client in a.clients() {
        scene.flows(client, [a.node_ports(&web), b.node_ports(&web)].concat()).reach(&[&a.one, &b.one]);
    }
    scene.flows(&a.outsider, web.node_port_targets(a.spare_ips)).are(Ignored);
    scene.flows(&a.node, web.node_port_targets(LOOPBACK)).are(Ignored);
    scene.flows(&a.client, web.node_port_targets(*EXTERNAL_IP)).are(Ignored);
}

fn node_port_addresses_choose_where_node_ports_answer(scene @ &Scene { a, b, .. }: &Scene) {
    scene.proxy(a).set("nodePortAddresses", json!(["0.0.0.0/0", "::/0"]));
    scene.proxy(b).set("nodePortAddresses", json!([ranges::EXTERNAL.v4.to_string()]));
    let web = scene.deploy(dual_stack("web").node_port(), [a.one.endpoint()]);

    scene
        .flows(&a.outsider, [a.node_ports(&web), web.node_port_targets(a.spare_ips)].concat())
        .reach(&[&a.one]);
    scene.flows(&a.node, web.node_port_targets(LOOPBACK)).are(Ignored);
    scene.flows(&a.client, web.node_port_targets(*EXTERNAL_IP)).are(Ignored);

    // A family without a range of its own is not narrowed.
    scene
        .flows(&b.outsider, web.node_port_targets([b.spare_ips.v4, b.spare_ips.v6, b.node.ips().v6]))
        .reach(&[&a.one]);
    scene.flows(&b.outsider, web.node_port_targets([b.node.ips().v4])).are(Ignored);
    // A range names this node's addresses, not every address in it.
    scene.flows(&b.outsider, web.node_port_targets([EXTERNAL_IP.v4])).are(Ignored);
}

fn external_ips_work_whether_or_not_a_node_owns_them(scene @ &Scene { a, b, .. }: &Scene) {
    let ips: Vec<_> = EXTERNAL_IP.into_iter().chain(a.node.ips()).collect();
    let web = scene.deploy(dual_stack("web").external_ips(ips.clone()), [a.one.endpoint(), b.one.endpoint()]);
    for client in a.clients() {
        scene.flows(client, web.targets(ips.clone())).reach(&[&a.one, &b.one]);
        scene.flows(client, tcp_and_udp(ips.clone(), 81)).are(Ignored);
    }
    scene.apply(dual_stack("web"));
    scene.flows(&a.outsider, web.targets(ips)).are(Ignored);
}

fn a_feature_gate_turns_external_ips_off(scene @ &Scene { a, b, .. }: &Scene) {
    let web = scene.deploy(exposed(dual_stack("web")), [b.one.endpoint()]);
    scene.flows(&a.outsider, web.targets(*EXTERNAL_IP)).are(Served);

    let config = scene.proxy(a).config_map().read("config.conf");
    let gated = format!("{config}featureGates: {{AllowServiceExternalIPs: false}}\n");
    scene.proxy(a).config_map().write("config.conf", &gated);
    if !scene.outcome(KNOWS_THE_EXTERNAL_IPS_GATE) {
        let mut proxy = scene.proxy(a);
        proxy.stop();
        proxy.start().daemon().wait_for_log("unrecognized feature gate: AllowServiceExternalIPs");
        assert!(!proxy.daemon().wait_for_exit().success());
        proxy.config_map().write("config.conf", &config);
        proxy.start();
        return;
    }
    scene.restart(a);
    for client in a.clients() {
        scene.flows(client, web.targets(*EXTERNAL_IP)).are(Ignored);
        scene
            .flows(client, [web.cluster_targets(), a.node_ports(&web), web.targets(*BALANCER)].concat())
            .are(Served);
    }
}

fn one_of_two_services_wins_a_shared_address(scene @ &Scene { a, b, .. }: &Scene) {
    let first = scene.deploy(dual_stack("first").external_ips(*EXTERNAL_IP), [a.one.endpoint()]);
    scene.settle();
    let second = scene.deploy(dual_stack("second").external_ips(*EXTERNAL_IP), [b.one.endpoint()]);
    scene.flows(&a.client, first.cluster_targets()).reach(&[&a.one]);
    scene.flows(&a.client, second.cluster_targets()).reach(&[&b.one]);
    for target in first.targets(*EXTERNAL_IP) {
        let answerers = scene.flows(&a.client, [target]).answerers(24);
        assert!(answerers.iter().all(|name| *name == answerers[0]), "{target} is split: {answerers:?}");
    }
}

fn load_balancer_addresses_are_intercepted_unless_proxied(scene @ &Scene { a, b, .. }: &Scene) {
    let service =
        || dual_stack("web").load_balancer(*BALANCER).spec(json!({"allocateLoadBalancerNodePorts": false}));
    let web = scene.deploy(service(), [a.one.endpoint(), b.one.endpoint()]);
    for client in a.clients() {
        scene.flows(client, web.targets(*BALANCER)).reach(&[&a.one, &b.one]);
    }

    let ingress = json!([
        {"hostname": "balancer.example.org"},
        {"ip": BALANCER.v4, "ipMode": "Proxy"},
        {"ip": BALANCER.v6, "ipMode": "Proxy"},
        {"ip": EXTERNAL_IP.v4, "ipMode": "VIP"},
        {"ip": EXTERNAL_IP.v6, "ipMode": "VIP", "hostname": "balancer.example.org"},
    ]);
    scene.apply(service().with(json!({"status": {"loadBalancer": {"ingress": ingress}}})));
    for client in a.clients() {
        scene.flows(client, web.targets(*BALANCER)).are(Ignored);
        scene.flows(client, web.targets(*EXTERNAL_IP)).reach(&[&a.one, &b.one]);
    }
}

fn source_ranges_guard_only_load_balancer_addresses(scene @ &Scene { a, b, .. }: &Scene) {
    // The API allows spaces around a range.
    let padded = only(&a.outsider).into_iter().map(|range| format!(" {range} "));
    let web = scene.deploy(exposed(dual_stack("web")).source_ranges(padded), [b.one.endpoint()]);
    let balancer = web.targets(*BALANCER);
    let exempt = [web.cluster_targets(), web.targets(*EXTERNAL_IP), a.node_ports(&web)].concat();
    scene.flows(&a.outsider, &balancer).reach(&[&b.one]);
    for client in [&b.outsider, &a.client, &a.node] as [&Host; 3] {
        scene.flows(client, &balancer).are(Dropped);
        scene.flows(client, &exempt).are(Served);
    }

    let mut established = a.outsider.open(balancer[0]).expect("the outsider is still allowed");
    scene.apply(web.clone().source_ranges(a.node.pod_cidrs()));
    scene.flows(&a.client, &balancer).reach(&[&b.one]);
    scene.flows(&a.outsider, &balancer).are(Dropped);
    established.ask().expect("only new connections are checked");

    scene.apply(exposed(dual_stack("web")));
    scene.flows(&b.outsider, &balancer).reach(&[&b.one]);
}

fn source_ranges_that_admit_the_node_admit_the_balancer(scene @ &Scene { a, b, .. }: &Scene) {
    // A node that holds the balancer's address connects to it from that address.
    let service = dual_stack("web").load_balancer(a.spare_ips);
    let web = scene.deploy(service.clone().source_ranges(only(&a.node)), [b.one.endpoint()]);
    scene.flows(&a.node, web.targets(a.spare_ips)).reach(&[&b.one]);

    scene.apply(service.source_ranges(only(&a.outsider)));
    scene.flows(&a.node, web.targets(a.spare_ips)).are(Dropped);
}

fn source_ranges_of_only_the_other_family(scene @ &Scene { a, b, .. }: &Scene) {
    for (listed, other) in [(Family::V4, Family::V6), (Family::V6, Family::V4)] {
        let service = dual_stack("web").load_balancer(*BALANCER).source_ranges([ranges::LAN[listed]]);
        let web = scene.deploy(service, [b.one.endpoint()]);
        scene.flows(&a.outsider, web.targets([BALANCER[listed]])).are(Served);
        scene
            .flows(&a.outsider, web.targets([BALANCER[other]]))
            .are(scene.outcome(SOURCE_RANGES_OF_THE_OTHER_FAMILY));
    }
}
