//! Every check of flows also compares `nodegate explain` with what the packets did. These show that it can fail.
//!
//! When the proxy is killed its rules stay, so any later change to the cluster makes explain wrong.

use testbed::{Endpoint, Service};

use crate::harness::Outcome::Served;
use crate::harness::{Fixture, dual_stack};

scenarios![
    a_wrong_verdict_is_caught,
    an_endpoint_that_never_answers_is_caught,
    an_unexpected_endpoint_is_caught,
    a_wrong_source_address_is_caught,
];

/// Deploys a Service with one endpoint on each node, kills a's proxy, and then gives the Service `endpoints`.
fn with_stale_rules(scene @ &Fixture { a, b, .. }: &Fixture, endpoints: &[Endpoint]) -> Service {
    let web = scene.deploy(dual_stack("web"), [a.one.endpoint(), b.one.endpoint()]);
    scene.flows(&a.client, web.cluster_targets()).reach(&[&a.one, &b.one]);
    scene.proxy(a).kill();
    scene.set_endpoints(&web, endpoints);
    web
}

fn a_wrong_verdict_is_caught(scene @ &Fixture { a, .. }: &Fixture) {
    let web = with_stale_rules(scene, &[]);
    scene.flows(&a.client, web.cluster_targets()).unlike_explain("the verdict was forward").are(Served);
    scene.proxy(a).start().wait_until_synced();
}

fn an_endpoint_that_never_answers_is_caught(scene @ &Fixture { a, b, .. }: &Fixture) {
    let web = with_stale_rules(scene, &[a.one.endpoint(), b.one.endpoint(), b.two.endpoint()]);
    scene.flows(&a.client, web.cluster_targets()).unlike_explain("only").reach(&[&a.one, &b.one]);
    scene.proxy(a).start().wait_until_synced();
}

fn an_unexpected_endpoint_is_caught(scene @ &Fixture { a, b, .. }: &Fixture) {
    let web = with_stale_rules(scene, &[a.one.endpoint()]);
    scene.flows(&a.client, web.cluster_targets()).unlike_explain("another endpoint").reach(&[&a.one, &b.one]);
    scene.proxy(a).start().wait_until_synced();
}

fn a_wrong_source_address_is_caught(scene @ &Fixture { a, b, .. }: &Fixture) {
    let web = with_stale_rules(scene, &[a.one.endpoint(), b.one.endpoint()]);
    scene.proxy(a).set("nftables.masqueradeAll", true);
    scene.flows(&a.client, web.cluster_targets()).unlike_explain("the source").reach(&[&a.one, &b.one]);
    scene.proxy(a).start().wait_until_synced();
}
