//! Taking over the tables of an earlier release in place.

use std::collections::BTreeSet;

use serde_json::json;
use testbed::{Family, Iptables, Program, Service, Traffic, scratch_file};

use crate::fixture::{Fixture, with_fixture};

/// `nft list table ip nodegate` after the release 10b444c had served the Services of [`services`] in iptables mode.
const TABLE: &str = include_str!("10b444c.nft");

/// Creates a Service with session affinity, and one without.
fn services(fixture: &Fixture) -> [Service; 2] {
    fixture.cluster.api().delete(&fixture.web);
    let service = |name, last: u16| {
        let ports = json!([
            {"name": "tcp", "port": 80, "nodePort": 30_000 + last},
            {"name": "udp", "port": 80, "nodePort": 30_000 + last, "protocol": "UDP"},
        ]);
        Service::new(name).node_port().spec(json!({"clusterIP": format!("198.19.0.{last}"), "ports": ports}))
    };
    [service("sticky", 10).affinity(3600), service("plain", 11)].map(|service| {
        let service = fixture.cluster.api().create(service);
        fixture.set_endpoints(&service, &fixture.servers);
        service
    })
}

fn upgrade(fixture: &Fixture, mode: &str, prepare: impl FnOnce(&[Service; 2]) -> String) {
    let services = services(fixture);
    fixture.node.exec("nft", &["-f", &scratch_file(&prepare(&services)).display().to_string()]);
    // There are 16 flows, so if affinity were lost, they would all keep their endpoints only once in 65,536 runs.
    let clients: Vec<_> = (0..8).map(|number| fixture.node.add_pod(&format!("client-{number}"))).collect();
    let endpoints = || {
        let flows = clients
            .iter()
            .flat_map(|client| services[0].cluster_targets().into_iter().map(move |it| (client, it)));
        Vec::from_iter(flows.map(|(client, target)| client.probe(target).unwrap().backend))
    };
    let before = endpoints();
    let frontends =
        |it: &Service| [it.cluster_targets(), it.node_port_targets([fixture.node.ip(Family::V4)])].concat();
    let traffic = Traffic::start(&fixture.client, services.iter().flat_map(frontends));
    traffic.let_run(40);

    let mut proxy = fixture.nodegate();
    proxy.set("mode", mode).start().wait_until_synced();
    traffic.let_run(40);
    assert_eq!(traffic.stop().failures, []);
    assert_eq!(endpoints(), before);

    let contents =
        || testbed::ruleset_contents(&fixture.node.exec("nft", &["--json", "list table ip nodegate"]));
    let upgraded = contents();
    proxy.stop();
    fixture.node.exec("nft", &["flush ruleset"]);
    proxy.start().wait_until_synced();
    assert_eq!(BTreeSet::from_iter(upgraded.symmetric_difference(&contents())), BTreeSet::new());
}

#[test]
fn in_iptables_mode_an_upgrade_fails_no_connection_and_keeps_affinity() {
    with_fixture(|fixture| upgrade(fixture, "iptables", |_| TABLE.to_owned()));
}

#[test]
fn in_nftables_mode_an_upgrade_fails_no_connection_and_keeps_affinity() {
    with_fixture(|fixture| upgrade(fixture, "nftables", |_| TABLE.to_owned()));
}

#[test]
fn stale_legacy_rules_that_the_first_release_overrode_get_no_traffic() {
    with_fixture(|fixture| {
        upgrade(fixture, "iptables", |services| {
            // kube-proxy's stale rules point at the client pod, where nothing listens, so any traffic through them
            // fails.
            services
                .iter()
                .for_each(|service| fixture.set_endpoints(service, std::slice::from_ref(&fixture.client)));
            let mut kube_proxy = fixture.cluster.proxy(&fixture.node, Program::KubeProxy);
            kube_proxy.iptables(Iptables::Legacy).start().wait_until_synced().stop();
            services.iter().for_each(|service| fixture.set_endpoints(service, &fixture.servers));
            TABLE.replace("priority dstnat + 1;", "priority -101;").replace("priority -99;", "priority -101;")
        });
        assert!(!Iptables::Legacy.save(&fixture.node).contains("KUBE-SVC-"));
    });
}
