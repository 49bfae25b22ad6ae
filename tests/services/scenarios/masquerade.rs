//! Which source address a backend sees.

use serde_json::json;
use testbed::{Family, Host, Node, ranges};

use crate::harness::{Fixture, dual_stack, exposed};

scenarios![
    cluster_ips_masquerade_all_but_pods_and_other_frontends_everyone,
    masquerade_all_spares_only_external_local,
    node_cidr_detector_knows_only_this_nodes_pods,
    bridge_detector_knows_only_pods_on_the_bridge,
    interface_prefix_detector_knows_only_pods_on_matching_links,
    a_family_without_a_cluster_cidr_has_no_detector,
    a_pod_reaches_itself_through_every_frontend,
    a_pod_reaches_itself_through_another_nodes_node_port,
    source_ports_are_randomised,
    only_the_configured_mark_bit_is_used,
];

fn cluster_ips_masquerade_all_but_pods_and_other_frontends_everyone(
    fixture @ &Fixture { a, b, .. }: &Fixture,
) {
    let web = fixture.deploy(exposed(dual_stack("web")), [a.one.endpoint(), b.one.endpoint()]);
    for pod in [&a.client, &a.bridged] {
        fixture.flows(pod, web.cluster_targets()).reach(&[&a.one, &b.one]).unmasqueraded();
    }
    for client in [&a.node, &a.external_client] {
        fixture.flows(client, web.cluster_targets()).reach(&[&a.one, &b.one]).masqueraded_by(a);
    }
    for client in a.clients() {
        fixture.flows(client, a.external_frontends(&web)).reach(&[&a.one, &b.one]).masqueraded_by(a);
    }
}

fn masquerade_all_spares_only_external_local(fixture @ &Fixture { a, b, .. }: &Fixture) {
    fixture.configure("nftables.masqueradeAll", true);
    let web =
        fixture.deploy(exposed(dual_stack("web")).external_local(), [a.one.endpoint(), b.one.endpoint()]);
    for client in a.clients() {
        fixture.flows(client, web.cluster_targets()).reach(&[&a.one, &b.one]).masqueraded_by(a);
    }
    fixture.flows(&a.external_client, a.external_frontends(&web)).reach(&[&a.one]).unmasqueraded();
    fixture.flows(&a.client, a.external_frontends(&web)).reach(&[&a.one, &b.one]).unmasqueraded();

    let web = fixture.apply(web.internal_local());
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.one]).masqueraded_by(a);
}

/// Checks both uses of the local-traffic detector on node `a`: masquerading at a ClusterIP, and exempting pods from
/// `externalTrafficPolicy: Local` (the short circuit).
fn check_detector(fixture @ &Fixture { a, b, .. }: &Fixture, pods: &[&Host], others: &[&Host]) {
    let web =
        fixture.deploy(exposed(dual_stack("web")).external_local(), [a.one.endpoint(), b.one.endpoint()]);
    for pod in pods {
        fixture.flows(pod, a.frontends(&web)).reach(&[&a.one, &b.one]).unmasqueraded();
    }
    for other in others {
        fixture.flows(other, web.cluster_targets()).reach(&[&a.one, &b.one]).masqueraded_by(a);
        fixture.flows(other, a.external_frontends(&web)).reach(&[&a.one]).unmasqueraded();
    }
    // These packets have no input interface at all.
    fixture.flows(&a.node, a.frontends(&web)).reach(&[&a.one, &b.one]).masqueraded_by(a);
    fixture.flows(&b.client, a.node_ports(&web)).reach(&[&a.one]).unmasqueraded();
}

fn node_cidr_detector_knows_only_this_nodes_pods(fixture @ &Fixture { a, .. }: &Fixture) {
    fixture.configure("detectLocalMode", "NodeCIDR");
    check_detector(fixture, &[&a.client, &a.bridged], &[&a.external_client]);
}

fn bridge_detector_knows_only_pods_on_the_bridge(fixture @ &Fixture { a, .. }: &Fixture) {
    fixture.configure("detectLocalMode", "BridgeInterface");
    fixture.configure("detectLocal.bridgeInterface", Node::BRIDGE);
    check_detector(fixture, &[&a.bridged], &[&a.client, &a.external_client]);
}

fn interface_prefix_detector_knows_only_pods_on_matching_links(fixture @ &Fixture { a, .. }: &Fixture) {
    fixture.configure("detectLocalMode", "InterfaceNamePrefix");
    fixture.configure("detectLocal.interfaceNamePrefix", Node::POD_LINK_PREFIX);
    check_detector(fixture, &[&a.client], &[&a.bridged, &a.external_client]);
}

fn a_family_without_a_cluster_cidr_has_no_detector(fixture @ &Fixture { a, b, .. }: &Fixture) {
    fixture.configure("clusterCIDR", ranges::PODS.v4.to_string());
    let web =
        fixture.deploy(dual_stack("web").node_port().external_local(), [a.one.endpoint(), b.one.endpoint()]);
    fixture.flows(&a.client, web.node_port_targets([a.node.ips().v4])).reach(&[&a.one, &b.one]);
    fixture.flows(&a.client, web.node_port_targets([a.node.ips().v6])).reach(&[&a.one]);

    // Only a local endpoint's replies come back through the node without masquerade.
    fixture.set_endpoints(&web, [a.one.endpoint()]);
    let [v4, v6] = Family::BOTH.map(|family| web.targets([web.cluster_ip(family)]));
    fixture.flows(&a.external_client, v4).reach(&[&a.one]).masqueraded_by(a);
    fixture.flows(&a.external_client, v6).reach(&[&a.one]).unmasqueraded();
}

fn a_pod_reaches_itself_through_every_frontend(fixture @ &Fixture { a, .. }: &Fixture) {
    let service = || exposed(dual_stack("web"));
    for service in [service(), service().internal_local().external_local(), service().affinity(600)] {
        let web = fixture.deploy(service, [a.one.endpoint()]);
        fixture.flows(&a.one, a.frontends(&web)).reach(&[&a.one]).masqueraded_by(a);
    }

    // A pod that is an endpoint is masqueraded only when its flow goes back to itself.
    let web = fixture.deploy(service(), [a.one.endpoint(), a.two.endpoint()]);
    fixture.flows(&a.one, web.cluster_targets()).reach(&[&a.one, &a.two]).at(&a.two).unmasqueraded();

    // An endpoint's `nodeName` is optional.
    fixture.set_endpoints(&web, [a.two.endpoint().with(json!({"nodeName": null}))]);
    fixture.flows(&a.two, web.cluster_targets()).reach(&[&a.two]).masqueraded_by(a);
}

fn a_pod_reaches_itself_through_another_nodes_node_port(fixture @ &Fixture { a, b, .. }: &Fixture) {
    // Under Local the short circuit masquerades nothing, so only the hairpin rule makes the flow work, on a
    // node that the endpoint is not local to.
    for service in [dual_stack("web").node_port(), dual_stack("web").node_port().external_local()] {
        let web = fixture.deploy(service, [a.one.endpoint()]);
        fixture.flows(&a.one, b.node_ports(&web)).reach(&[&a.one]).masqueraded_by(b);
    }
}

fn source_ports_are_randomised(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(dual_stack("web").node_port(), [b.one.endpoint()]);
    fixture.wait_for_sync();
    for target in a.node_ports(&web) {
        let keeps_its_port = |_| {
            let mut flow = a.external_client.open(target).expect("the NodePort is served");
            flow.ask().expect("the backend answers").source_port == flow.source_port()
        };
        assert!(!(0..4).all(keeps_its_port), "flows to {target} keep their source ports");
    }
}

fn only_the_configured_mark_bit_is_used(fixture @ &Fixture { a, b, .. }: &Fixture) {
    fixture.configure("nftables.masqueradeBit", 5);
    let web = fixture.deploy(dual_stack("web"), [b.one.endpoint()]);
    // Another program takes the default bit, and lets nothing leave with its mark changed.
    let other_program = "table inet other {
        chain before { type filter hook prerouting priority -300; meta mark set 0x4000; }
        chain after { type filter hook postrouting priority 300; th dport 8080 meta mark != 0x4000 drop; }
    }";
    a.node.exec("nft", &[other_program]);
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&b.one]).unmasqueraded();
    fixture.flows(&a.external_client, web.cluster_targets()).reach(&[&b.one]).masqueraded_by(a);
}
