//! NodePorts, external IPs and load balancers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde_json::json;
use testbed::{Family, Host, Object, ranges};

use crate::differences::{KNOWS_THE_EXTERNAL_IPS_GATE, SOURCE_RANGES_OF_THE_OTHER_FAMILY};
use crate::harness::Outcome::{Dropped, Ignored, Served};
use crate::harness::{BALANCER, EXTERNAL_IP, Fixture, dual_stack, exposed, tcp_and_udp};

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

fn node_ports_answer_on_the_primary_addresses_only(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(dual_stack("web").node_port(), [a.one.endpoint(), b.one.endpoint()]);
    for client in a.clients() {
        fixture.flows(client, [a.node_ports(&web), b.node_ports(&web)].concat()).reach(&[&a.one, &b.one]);
    }
    fixture.flows(&a.external_client, web.node_port_targets(a.spare_ips)).are(Ignored);
    fixture.flows(&a.node, web.node_port_targets(LOOPBACK)).are(Ignored);
    fixture.flows(&a.client, web.node_port_targets(*EXTERNAL_IP)).are(Ignored);
}

fn node_port_addresses_choose_where_node_ports_answer(fixture @ &Fixture { a, b, .. }: &Fixture) {
    fixture.proxy(a).set("nodePortAddresses", json!(["0.0.0.0/0", "::/0"]));
    fixture.proxy(b).set("nodePortAddresses", json!([ranges::EXTERNAL.v4.to_string()]));
    let web = fixture.deploy(dual_stack("web").node_port(), [a.one.endpoint()]);

    fixture
        .flows(&a.external_client, [a.node_ports(&web), web.node_port_targets(a.spare_ips)].concat())
        .reach(&[&a.one]);
    fixture.flows(&a.node, web.node_port_targets(LOOPBACK)).are(Ignored);
    fixture.flows(&a.client, web.node_port_targets(*EXTERNAL_IP)).are(Ignored);

    // A family without a range of its own is not narrowed.
    fixture
        .flows(&b.external_client, web.node_port_targets([b.spare_ips.v4, b.spare_ips.v6, b.node.ips().v6]))
        .reach(&[&a.one]);
    fixture.flows(&b.external_client, web.node_port_targets([b.node.ips().v4])).are(Ignored);
    // A range names this node's addresses, not every address in it.
    fixture.flows(&b.external_client, web.node_port_targets([EXTERNAL_IP.v4])).are(Ignored);
}

fn external_ips_work_whether_or_not_a_node_owns_them(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let ips: Vec<_> = EXTERNAL_IP.into_iter().chain(a.node.ips()).collect();
    let web =
        fixture.deploy(dual_stack("web").external_ips(ips.clone()), [a.one.endpoint(), b.one.endpoint()]);
    for client in a.clients() {
        fixture.flows(client, web.targets(ips.clone())).reach(&[&a.one, &b.one]);
        fixture.flows(client, tcp_and_udp(ips.clone(), 81)).are(Ignored);
    }
    fixture.apply(dual_stack("web"));
    fixture.flows(&a.external_client, web.targets(ips)).are(Ignored);
}

fn a_feature_gate_turns_external_ips_off(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(exposed(dual_stack("web")), [b.one.endpoint()]);
    fixture.flows(&a.external_client, web.targets(*EXTERNAL_IP)).are(Served);

    let config = fixture.proxy(a).config_map().read("config.conf");
    let gated = format!("{config}featureGates: {{AllowServiceExternalIPs: false}}\n");
    fixture.proxy(a).config_map().write("config.conf", &gated);
    if !fixture.expected(KNOWS_THE_EXTERNAL_IPS_GATE) {
        let mut proxy = fixture.proxy(a);
        proxy.stop();
        proxy.start().daemon().wait_for_log("unrecognized feature gate: AllowServiceExternalIPs");
        assert!(!proxy.daemon().wait_for_exit().success());
        proxy.config_map().write("config.conf", &config);
        proxy.start();
        return;
    }
    fixture.restart(a);
    for client in a.clients() {
        fixture.flows(client, web.targets(*EXTERNAL_IP)).are(Ignored);
        fixture
            .flows(client, [web.cluster_targets(), a.node_ports(&web), web.targets(*BALANCER)].concat())
            .are(Served);
    }
}

fn one_of_two_services_wins_a_shared_address(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let first = fixture.deploy(dual_stack("first").external_ips(*EXTERNAL_IP), [a.one.endpoint()]);
    fixture.wait_for_sync();
    let second = fixture.deploy(dual_stack("second").external_ips(*EXTERNAL_IP), [b.one.endpoint()]);
    fixture.flows(&a.client, first.cluster_targets()).reach(&[&a.one]);
    fixture.flows(&a.client, second.cluster_targets()).reach(&[&b.one]);
    for target in first.targets(*EXTERNAL_IP) {
        let backends = fixture.flows(&a.client, [target]).backends(24);
        assert!(backends.iter().all(|name| *name == backends[0]), "{target} is split: {backends:?}");
    }
}

fn load_balancer_addresses_are_intercepted_unless_proxied(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let service =
        || dual_stack("web").load_balancer(*BALANCER).spec(json!({"allocateLoadBalancerNodePorts": false}));
    let web = fixture.deploy(service(), [a.one.endpoint(), b.one.endpoint()]);
    for client in a.clients() {
        fixture.flows(client, web.targets(*BALANCER)).reach(&[&a.one, &b.one]);
    }

    let ingress = json!([
        {"hostname": "balancer.example.org"},
        {"ip": BALANCER.v4, "ipMode": "Proxy"},
        {"ip": BALANCER.v6, "ipMode": "Proxy"},
        {"ip": EXTERNAL_IP.v4, "ipMode": "VIP"},
        {"ip": EXTERNAL_IP.v6, "ipMode": "VIP", "hostname": "balancer.example.org"},
    ]);
    fixture.apply(service().with(json!({"status": {"loadBalancer": {"ingress": ingress}}})));
    for client in a.clients() {
        fixture.flows(client, web.targets(*BALANCER)).are(Ignored);
        fixture.flows(client, web.targets(*EXTERNAL_IP)).reach(&[&a.one, &b.one]);
    }
}

fn source_ranges_guard_only_load_balancer_addresses(fixture @ &Fixture { a, b, .. }: &Fixture) {
    // The API allows spaces around a range.
    let padded = only(&a.external_client).into_iter().map(|range| format!(" {range} "));
    let web = fixture.deploy(exposed(dual_stack("web")).source_ranges(padded), [b.one.endpoint()]);
    let balancer = web.targets(*BALANCER);
    let exempt = [web.cluster_targets(), web.targets(*EXTERNAL_IP), a.node_ports(&web)].concat();
    fixture.flows(&a.external_client, &balancer).reach(&[&b.one]);
    for client in [&b.external_client, &a.client, &a.node] as [&Host; 3] {
        fixture.flows(client, &balancer).are(Dropped);
        fixture.flows(client, &exempt).are(Served);
    }

    let mut established = a.external_client.open(balancer[0]).expect("the external client is still allowed");
    fixture.apply(web.clone().source_ranges(a.node.pod_cidrs()));
    fixture.flows(&a.client, &balancer).reach(&[&b.one]);
    fixture.flows(&a.external_client, &balancer).are(Dropped);
    established.ask().expect("only new connections are checked");

    fixture.apply(exposed(dual_stack("web")));
    fixture.flows(&b.external_client, &balancer).reach(&[&b.one]);
}

fn source_ranges_that_admit_the_node_admit_the_balancer(fixture @ &Fixture { a, b, .. }: &Fixture) {
    // A node that holds the balancer's address connects to it from that address.
    let service = dual_stack("web").load_balancer(a.spare_ips);
    let web = fixture.deploy(service.clone().source_ranges(only(&a.node)), [b.one.endpoint()]);
    fixture.flows(&a.node, web.targets(a.spare_ips)).reach(&[&b.one]);

    fixture.apply(service.source_ranges(only(&a.external_client)));
    fixture.flows(&a.node, web.targets(a.spare_ips)).are(Dropped);
}

fn source_ranges_of_only_the_other_family(fixture @ &Fixture { a, b, .. }: &Fixture) {
    for (listed, other) in [(Family::V4, Family::V6), (Family::V6, Family::V4)] {
        let service = dual_stack("web").load_balancer(*BALANCER).source_ranges([ranges::LAN[listed]]);
        let web = fixture.deploy(service, [b.one.endpoint()]);
        fixture.flows(&a.external_client, web.targets([BALANCER[listed]])).are(Served);
        fixture
            .flows(&a.external_client, web.targets([BALANCER[other]]))
            .are(fixture.expected(SOURCE_RANGES_OF_THE_OTHER_FAMILY));
    }
}
