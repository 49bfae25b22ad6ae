//! Flows that no endpoint takes: refused, or dropped.

use serde_json::json;
use testbed::{Family, Service, Target, ranges};

use crate::differences::{Change, SERVICE_CIDR_CHANGE};
use crate::harness::Outcome::{Dropped, Ignored, Refused, Served};
use crate::harness::{Fixture, dual_stack, exposed, tcp_and_udp};

scenarios![
    no_endpoint_anywhere_refuses_on_every_frontend,
    a_cluster_ip_refuses_ports_that_it_does_not_define,
    unused_service_addresses_are_dropped_unless_translated,
    service_cidrs_come_and_go,
];

/// An offset in the Service CIDR. The allocator reserves the start of the range for Services that
/// ask for a specific address.
const NEVER_ALLOCATED: u32 = 200;

fn no_endpoint_anywhere_refuses_on_every_frontend(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let refuses = |service: &Service| {
        for client in a.clients() {
            fixture.flows(client, a.frontends(service)).are(Refused);
        }
    };
    let web = fixture.apply(exposed(dual_stack("web")));
    refuses(&web);

    fixture.set_endpoints(&web, [a.one.endpoint()]);
    fixture.flows(&a.external_client, a.frontends(&web)).are(Served);
    let mut established = a.external_client.open(a.node_ports(&web)[0]).expect("the NodePort is served");
    fixture
        .set_endpoints(&web, [a.one.endpoint().unready(), b.one.endpoint().conditions(false, false, true)]);
    refuses(&web);
    established.ask().expect("only new connections are refused");

    refuses(&fixture.apply(web.internal_local().external_local()));

    let owned = fixture.apply(dual_stack("owned").external_ips(a.spare_ips));
    fixture.flows(&a.external_client, owned.targets(a.spare_ips)).are(Refused);
}

fn a_cluster_ip_refuses_ports_that_it_does_not_define(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(Service::new("web").families(&Family::BOTH).tcp("tcp", 80), [b.one.endpoint()]);
    let wrong_protocol: Vec<_> = web.cluster_ips().into_iter().map(|ip| Target::udp(ip, 80)).collect();
    for client in a.clients() {
        fixture.flows(client, web.cluster_targets()).are(Served);
        fixture.flows(client, &wrong_protocol).are(Refused);
        fixture.flows(client, tcp_and_udp(web.cluster_ips(), 81)).are(Refused);
    }
}

fn unused_service_addresses_are_dropped_unless_translated(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let unused = ranges::SERVICES.nth(NEVER_ALLOCATED);
    for client in a.clients() {
        fixture.flows(client, tcp_and_udp(unused, 80)).are(Dropped);
    }

    // This is how a Service that was handed to another proxy works.
    let ips = b.one.ips();
    let other_proxy = format!(
        "table inet other {{ chain translate {{ type nat hook prerouting priority dstnat;
            ip daddr {} th dport 80 meta l4proto {{ tcp, udp }} dnat ip to {}:8080;
            ip6 daddr {} th dport 80 meta l4proto {{ tcp, udp }} dnat ip6 to [{}]:8080; }}; }}",
        unused.v4, ips.v4, unused.v6, ips.v6
    );
    a.node.exec("nft", &[&other_proxy]);
    fixture.flows(&a.client, tcp_and_udp(unused, 80)).unlike_explain("the verdict").reach(&[&b.one]);
}

fn service_cidrs_come_and_go(fixture @ &Fixture { a, .. }: &Fixture) {
    let (start, inside) = (ranges::EXTERNAL.nth(224), tcp_and_udp(ranges::EXTERNAL.nth(230), 80));
    let follows = |before, after| {
        if fixture.expected(SERVICE_CIDR_CHANGE) == Change::WaitsForRestart {
            fixture.flows(&a.client, &inside).unlike_explain("the verdict").are(before);
            fixture.restart(a);
        }
        fixture.flows(&a.client, &inside).eventually().are(after);
    };
    fixture.flows(&a.client, &inside).are(Ignored);

    let more = fixture.apply(json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "ServiceCIDR",
        "metadata": {"name": "more"},
        "spec": {"cidrs": [format!("{}/27", start.v4), format!("{}/123", start.v6)]},
    }));
    follows(Ignored, Dropped);
    fixture.delete(&more);
    follows(Dropped, Ignored);
}
