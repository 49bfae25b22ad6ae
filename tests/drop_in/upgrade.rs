//! Taking over the tables of an earlier release in place.

use std::collections::BTreeSet;

use serde_json::json;
use testbed::{Family, Iptables, Program, Service, Traffic, scratch_file};

use crate::site::{Site, on_site};

/// `nft list table ip nodegate` after the release 10b444c had served the Services of [`services`] in iptables mode.
const TABLE: &str = include_str!("10b444c.nft");

/// One with affinity, and one without.
fn services(site: &Site) -> [Service; 2] {
    site.cluster.api().delete(&site.web);
    let service = |name, last: u16| {
        let ports = json!([
            {"name": "tcp", "port": 80, "nodePort": 30_000 + last},
            {"name": "udp", "port": 80, "nodePort": 30_000 + last, "protocol": "UDP"},
        ]);
        Service::new(name).node_port().spec(json!({"clusterIP": format!("198.19.0.{last}"), "ports": ports}))
    };
    [service("sticky", 10).affinity(3600), service("plain", 11)].map(|service| {
        let service = site.cluster.api().create(service);
        site.point(&service, &site.servers);
        service
    })
}

fn upgrade(site: &Site, mode: &str, prepare: impl FnOnce(&[Service; 2]) -> String) {
    let services = services(site);
    site.node.exec("nft", &["-f", &scratch_file(&prepare(&services)).display().to_string()]);
    // Were affinity lost, all would keep their endpoints once in 65,536 times.
    let clients: Vec<_> = (0..8).map(|number| site.node.add_pod(&format!("client-{number}"))).collect();
    let endpoints = || {
        let flows = clients
            .iter()
            .flat_map(|client| services[0].cluster_targets().into_iter().map(move |it| (client, it)));
        Vec::from_iter(flows.map(|(client, target)| client.probe(target).unwrap().backend))
    };
    let before = endpoints();
    let frontends =
        |it: &Service| [it.cluster_targets(), it.node_port_targets([site.node.ip(Family::V4)])].concat();
    let traffic = Traffic::start(&site.client, services.iter().flat_map(frontends));
    traffic.let_run(40);

    let mut proxy = site.nodegate();
    proxy.set("mode", mode).start().wait_until_synced();
    traffic.let_run(40);
    assert_eq!(traffic.stop().failures, []);
    assert_eq!(endpoints(), before);

    let contents =
        || testbed::ruleset_contents(&site.node.exec("nft", &["--json", "list table ip nodegate"]));
    let upgraded = contents();
    proxy.stop();
    site.node.exec("nft", &["flush ruleset"]);
    proxy.start().wait_until_synced();
    assert_eq!(BTreeSet::from_iter(upgraded.symmetric_difference(&contents())), BTreeSet::new());
}

#[test]
fn in_iptables_mode_it_fails_no_connection_and_keeps_affinity() {
    on_site(|site| upgrade(site, "iptables", |_| TABLE.to_owned()));
}

#[test]
fn in_nftables_mode_it_fails_no_connection_and_keeps_affinity() {
    on_site(|site| upgrade(site, "nftables", |_| TABLE.to_owned()));
}

#[test]
fn stale_rules_in_iptables_legacy_that_it_ran_ahead_of_get_no_traffic() {
    on_site(|site| {
        upgrade(site, "iptables", |services| {
            // Nothing listens in the client.
            services.iter().for_each(|service| site.point(service, std::slice::from_ref(&site.client)));
            let mut kube_proxy = site.cluster.proxy(&site.node, Program::KubeProxy);
            kube_proxy.iptables(Iptables::Legacy).start().wait_until_synced().stop();
            services.iter().for_each(|service| site.point(service, &site.servers));
            TABLE.replace("priority dstnat + 1;", "priority -101;").replace("priority -99;", "priority -101;")
        });
        assert!(!Iptables::Legacy.save(&site.node).contains("KUBE-SVC-"));
    });
}
