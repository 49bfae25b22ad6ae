//! Preferring the same zone or node.

use serde_json::json;

use crate::harness::{Fixture, dual_stack, exposed};

scenarios![
    zone_hints_apply_when_complete_and_useful,
    node_hints_come_before_zone_hints,
    hints_do_not_bind_local_policies_or_terminating_endpoints,
    a_node_that_changes_zone_follows_other_hints,
];

fn zone_hints_apply_when_complete_and_useful(fixture @ &Fixture { a, b, .. }: &Fixture) {
    fixture.start_with_zones();
    let (here, there) = (a.node.zone(), b.node.zone());
    // The hint decides, not where the pod runs. An unready endpoint needs none.
    let hinted = vec![
        a.one.endpoint().for_zone(here),
        b.one.endpoint().for_zone(here),
        b.two.endpoint().for_zone(there),
        a.two.endpoint().unready(),
    ];
    let web = fixture.deploy(exposed(dual_stack("web")), &hinted);
    fixture.flows(&a.client, a.frontends(&web)).reach(&[&a.one, &b.one]);
    fixture.flows(&b.client, b.frontends(&web)).reach(&[&b.two]);

    fixture.set_endpoints(&web, [&hinted[..3], &[a.two.endpoint()]].concat());
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.one, &a.two, &b.one, &b.two]);

    let unready = a.one.endpoint().for_zone(here).unready();
    fixture
        .set_endpoints(&web, [unready, b.one.endpoint().for_zone(there), b.two.endpoint().for_zone("third")]);
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&b.one, &b.two]);

    // This field asks the EndpointSlice controller for hints. The proxy ignores it.
    let asks = json!({"trafficDistribution": "PreferClose"});
    let web = fixture.deploy(web.spec(asks), [a.one.endpoint(), b.one.endpoint()]);
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.one, &b.one]);
}

fn node_hints_come_before_zone_hints(fixture @ &Fixture { a, b, .. }: &Fixture) {
    fixture.start_with_zones();
    let [one, two] = [&a.one, &a.two].map(|pod| pod.endpoint().for_zone(a.node.zone()));
    let far = b.one.endpoint().for_zone(b.node.zone()).for_node("third");
    let mine = one.for_node(a.node.name());
    let web = fixture.deploy(dual_stack("web"), [mine.clone(), two.clone().for_node("third"), far.clone()]);
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.one]);
    // No hint names node `b`, so it goes by zone.
    fixture.flows(&b.client, web.cluster_targets()).reach(&[&b.one]);

    fixture.set_endpoints(&web, [mine.clone(), two, far]);
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.one, &a.two]);

    fixture.set_endpoints(&web, [mine, b.two.endpoint()]);
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.one, &b.two]);
}

fn hints_do_not_bind_local_policies_or_terminating_endpoints(fixture @ &Fixture { a, b, .. }: &Fixture) {
    fixture.start_with_zones();
    let (here, there) = (a.node.zone(), b.node.zone());
    let hinted =
        [a.one.endpoint().for_zone(here), a.two.endpoint().for_zone(there), b.one.endpoint().for_zone(here)];
    let web = fixture.deploy(dual_stack("web").node_port().internal_local().external_local(), &hinted);
    fixture
        .flows(&a.external_client, [web.cluster_targets(), a.node_ports(&web)].concat())
        .reach(&[&a.one, &a.two]);
    fixture.flows(&a.client, a.node_ports(&web)).reach(&[&a.one, &b.one]);

    fixture.set_endpoints(&web, hinted.map(|endpoint| endpoint.terminating()));
    fixture.flows(&a.client, a.node_ports(&web)).reach(&[&a.one, &a.two, &b.one]);
}

fn a_node_that_changes_zone_follows_other_hints(fixture @ &Fixture { a, b, .. }: &Fixture) {
    fixture.start_with_zones();
    let hinted = [a.one.endpoint().for_zone(a.node.zone()), b.one.endpoint().for_zone(b.node.zone())];
    let web = fixture.deploy(dual_stack("web"), hinted);
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.one]);

    fixture.api().apply(a.node.object().zone(b.node.zone()));
    fixture.flows(&a.client, web.cluster_targets()).eventually().reach(&[&b.one]);

    fixture.api().apply(a.node.object().zone(""));
    fixture.flows(&a.client, web.cluster_targets()).eventually().reach(&[&a.one, &b.one]);
}
