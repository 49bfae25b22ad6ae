//! The Local traffic policies.

use testbed::Host;

use crate::harness::Outcome::Dropped;
use crate::harness::{Fixture, dual_stack, exposed};

scenarios![
    internal_local_stays_on_the_node,
    external_local_keeps_external_clients_on_the_node_with_their_address,
    local_without_a_local_endpoint_drops_all_but_the_short_circuits,
    both_local_policies_together,
    local_falls_back_to_terminating_endpoints_on_the_node,
];

fn internal_local_stays_on_the_node(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let endpoints = [a.one.endpoint(), a.two.endpoint(), b.one.endpoint()];
    let web = fixture.deploy(exposed(dual_stack("web")).internal_local(), endpoints);
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.one, &a.two]).unmasqueraded();
    fixture.flows(&b.client, web.cluster_targets()).reach(&[&b.one]).unmasqueraded();
    for client in [&a.node, &a.external_client] {
        fixture.flows(client, web.cluster_targets()).reach(&[&a.one, &a.two]).masqueraded_by(a);
    }
    for client in a.clients() {
        fixture.flows(client, a.external_frontends(&web)).reach(&[&a.one, &a.two, &b.one]).masqueraded_by(a);
    }

    fixture.set_endpoints(&web, [b.one.endpoint()]);
    fixture.flows(&a.client, web.cluster_targets()).are(Dropped);
    fixture.flows(&a.node, web.cluster_targets()).are(Dropped);
    fixture.flows(&a.client, a.external_frontends(&web)).reach(&[&b.one]);
}

fn external_local_keeps_external_clients_on_the_node_with_their_address(
    fixture @ &Fixture { a, b, .. }: &Fixture,
) {
    let endpoints = [a.one.endpoint(), a.two.endpoint(), b.one.endpoint()];
    let web = fixture.deploy(exposed(dual_stack("web")).external_local(), endpoints);
    let everyone: &[&Host] = &[&a.one, &a.two, &b.one];
    fixture.flows(&a.external_client, a.external_frontends(&web)).reach(&[&a.one, &a.two]).unmasqueraded();
    fixture.flows(&b.external_client, b.external_frontends(&web)).reach(&[&b.one]).unmasqueraded();
    fixture.flows(&a.client, a.external_frontends(&web)).reach(everyone).unmasqueraded();
    fixture.flows(&a.node, a.external_frontends(&web)).reach(everyone).masqueraded_by(a);
    // Traffic from another node counts as external.
    fixture.flows(&b.node, a.node_ports(&web)).reach(&[&a.one, &a.two]).unmasqueraded();
    fixture.flows(&a.external_client, web.cluster_targets()).reach(everyone).masqueraded_by(a);

    let web = fixture.apply(exposed(dual_stack("web")));
    fixture.flows(&a.external_client, a.external_frontends(&web)).reach(everyone).masqueraded_by(a);
}

fn local_without_a_local_endpoint_drops_all_but_the_short_circuits(
    fixture @ &Fixture { a, b, .. }: &Fixture,
) {
    let web = fixture
        .deploy(exposed(dual_stack("web")).external_local(), [a.one.endpoint().unready(), b.one.endpoint()]);
    fixture.flows(&a.external_client, a.external_frontends(&web)).are(Dropped);
    fixture.flows(&a.client, a.frontends(&web)).reach(&[&b.one]).unmasqueraded();
    fixture.flows(&a.node, a.frontends(&web)).reach(&[&b.one]).masqueraded_by(a);
}

fn both_local_policies_together(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let service = exposed(dual_stack("web")).internal_local().external_local();
    let web = fixture.deploy(service, [a.one.endpoint(), b.one.endpoint()]);
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.one]).unmasqueraded();
    fixture.flows(&a.external_client, a.external_frontends(&web)).reach(&[&a.one]).unmasqueraded();
    fixture.flows(&a.client, a.external_frontends(&web)).reach(&[&a.one, &b.one]).unmasqueraded();
    fixture.flows(&a.node, a.external_frontends(&web)).reach(&[&a.one, &b.one]).masqueraded_by(a);
}

fn local_falls_back_to_terminating_endpoints_on_the_node(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let service = exposed(dual_stack("web")).internal_local().external_local();
    let web = fixture.deploy(service, [a.one.endpoint().terminating(), a.two.endpoint(), b.one.endpoint()]);
    fixture.flows(&a.external_client, a.frontends(&web)).reach(&[&a.two]);

    let not_serving = a.two.endpoint().conditions(false, false, true);
    fixture.set_endpoints(&web, [a.one.endpoint().terminating(), not_serving.clone(), b.one.endpoint()]);
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.one]).unmasqueraded();
    fixture.flows(&a.external_client, a.external_frontends(&web)).reach(&[&a.one]).unmasqueraded();
    // The short circuit uses the whole cluster, which has a ready endpoint.
    fixture.flows(&a.client, a.external_frontends(&web)).reach(&[&b.one]);

    // A terminating endpoint elsewhere is still usable, so this is a drop and not a refusal.
    fixture.set_endpoints(&web, [not_serving, b.one.endpoint().terminating()]);
    fixture.flows(&a.external_client, a.node_ports(&web)).are(Dropped);
    fixture.flows(&a.client, a.external_frontends(&web)).reach(&[&b.one]);
}
