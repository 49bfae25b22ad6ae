//! Which entries of which slices count.

use serde_json::{Value, json};
use testbed::{Endpoint, EndpointSlice, Family, Object, Service};

use crate::differences::READY_COPY_ALWAYS_WINS;
use crate::harness::Outcome::{Ignored, Refused};
use crate::harness::{EXTERNAL_IP, Fixture, TARGET_PORT, dual_stack};

scenarios![
    slices_add_up_and_duplicates_count_once,
    ready_and_terminating_copies_of_one_address,
    conditions_decide_who_serves,
    only_the_first_address_of_an_endpoint_counts,
    ports_match_by_name_and_protocol,
    slices_of_other_owners_and_kinds_are_skipped,
    headless_and_external_name_services_are_skipped,
];

/// Applies further slices of `service`, told apart by `suffix`.
fn add_slices(
    fixture: &Fixture,
    service: &Service,
    suffix: &str,
    endpoints: &[Endpoint],
    patch: Value,
) -> [EndpointSlice; 2] {
    fixture.apply_slices(service, endpoints, |slice| {
        let name = format!("{}-{suffix}", slice.name());
        slice.named(&name).with(patch.clone())
    })
}

fn slices_add_up_and_duplicates_count_once(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(dual_stack("web"), [a.one.endpoint(), b.one.endpoint()]);
    let copies = ["x", "y"].map(|suffix| add_slices(fixture, &web, suffix, &[a.one.endpoint()], json!({})));
    let backends = fixture.flows(&a.client, web.cluster_targets()).backends(200);
    let share = backends.iter().filter(|name| *name == a.one.name()).count();
    // Seven standard deviations either way. Counted three times, it would take about 600.
    assert!((300..=500).contains(&share), "the pod in three slices took {share} of 800 flows");

    fixture.set_endpoints(&web, [b.two.endpoint()]);
    copies[0].iter().for_each(|slice| fixture.delete(slice));
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.one, &b.two]);
    copies[1].iter().for_each(|slice| fixture.delete(slice));
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&b.two]);
}

fn ready_and_terminating_copies_of_one_address(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let (ready, terminating, other) = (a.one.endpoint(), a.one.endpoint().terminating(), b.one.endpoint());
    let mut services = Vec::new();
    for (order, first, second) in [("old", &terminating, &ready), ("new", &ready, &terminating)] {
        services.push(
            fixture.deploy(
                dual_stack(&format!("together-{order}")),
                [first, second, &other].map(Endpoint::clone),
            ),
        );
        let apart = fixture.deploy(dual_stack(&format!("apart-{order}")), [first.clone(), other.clone()]);
        add_slices(fixture, &apart, "more", std::slice::from_ref(second), json!({}));
        services.push(apart);
    }
    let counts_as_ready = |target| {
        [a, b].iter().all(|test_node| {
            fixture.flows(&test_node.client, [target]).backends(40).iter().any(|name| name == a.one.name())
        })
    };
    let always = services.iter().flat_map(Service::cluster_targets).all(counts_as_ready);
    assert_eq!(always, fixture.expected(READY_COPY_ALWAYS_WINS), "whether the ready copy always wins");
}

fn conditions_decide_who_serves(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let unstated = a.one.endpoint().with(json!({"conditions": null, "nodeName": null}));
    let web = fixture
        .deploy(dual_stack("web"), [unstated, a.two.endpoint().unready(), b.one.endpoint().terminating()]);
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.one]);

    // With none ready, those that are serving and terminating take over. An absent `serving` means true.
    let draining = b.two.endpoint().terminating().with(json!({"conditions": {"serving": null}}));
    let (not_terminating, not_serving) =
        (a.one.endpoint().conditions(false, true, false), a.two.endpoint().conditions(false, false, true));
    fixture.set_endpoints(
        &web,
        [not_terminating, not_serving.clone(), b.one.endpoint().terminating(), draining],
    );
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&b.one, &b.two]);

    fixture.set_endpoints(&web, [a.one.endpoint().unready(), not_serving]);
    fixture.flows(&a.client, web.cluster_targets()).are(Refused);

    // For `publishNotReadyAddresses` the slice controller calls every pod ready, whatever its state.
    let published =
        [a.one.endpoint().conditions(true, false, false), a.two.endpoint().conditions(true, false, true)];
    let web = fixture.deploy(web.spec(json!({"publishNotReadyAddresses": true})), published);
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.one, &a.two]);
}

fn only_the_first_address_of_an_endpoint_counts(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.apply(dual_stack("web"));
    for family in Family::BOTH {
        let endpoint = b.one.endpoint().with(json!({"addresses": [b.one.ip(family), a.one.ip(family)]}));
        fixture.apply(EndpointSlice::new(&web, family, TARGET_PORT).endpoints([endpoint]));
    }
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&b.one]);
}

fn ports_match_by_name_and_protocol(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(dual_stack("web"), [a.one.endpoint()]);
    let mismatches = [
        ("name", json!([{"name": "other", "protocol": "TCP", "port": TARGET_PORT}])),
        ("unnamed", json!([{"name": "", "protocol": "TCP", "port": TARGET_PORT}])),
        ("protocol", json!([{"name": "tcp", "protocol": "UDP", "port": TARGET_PORT}])),
        (
            "number",
            json!([{"name": "tcp", "protocol": "TCP"}, {"name": "udp", "protocol": "UDP", "port": 0}]),
        ),
        ("none", json!([])),
    ];
    for (suffix, ports) in mismatches {
        add_slices(fixture, &web, suffix, &[b.one.endpoint()], json!({"ports": ports}));
    }
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.one]);

    let unnamed =
        fixture.deploy(Service::new("unnamed").families(&Family::BOTH).tcp("", 80), [b.two.endpoint()]);
    fixture.flows(&a.client, unnamed.cluster_targets()).reach(&[&b.two]);
}

fn slices_of_other_owners_and_kinds_are_skipped(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(dual_stack("web"), [a.one.endpoint()]);
    let foreign = [
        ("elsewhere", json!({"namespace": "kube-public"})),
        ("orphan", json!({"labels": {"kubernetes.io/service-name": null}})),
        ("headless", json!({"labels": {"service.kubernetes.io/headless": ""}})),
        ("delegated", json!({"labels": {"service.kubernetes.io/service-proxy-name": "other"}})),
    ];
    for (suffix, metadata) in foreign {
        add_slices(fixture, &web, suffix, &[b.one.endpoint()], json!({"metadata": metadata}));
    }
    // The API accepts a dotted quad as a domain name.
    let by_name = json!({"addressType": "FQDN", "endpoints": [{"addresses": ["example.org"]}, {"addresses": [b.two.ip(Family::V4)]}]});
    fixture.apply(EndpointSlice::new(&web, Family::V4, TARGET_PORT).named("web-by-name").with(by_name));
    fixture.flows(&a.client, web.cluster_targets()).reach(&[&a.one]);
}

fn headless_and_external_name_services_are_skipped(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let kinds = [
        Service::new("headless").tcp("tcp", 80).spec(json!({"clusterIP": "None"})),
        Service::new("alias")
            .tcp("tcp", 81)
            .spec(json!({"type": "ExternalName", "externalName": "example.org"})),
    ];
    for service in kinds {
        let service = fixture.deploy(service.external_ips(*EXTERNAL_IP), [b.one.endpoint()]);
        fixture.flows(&a.client, service.targets(*EXTERNAL_IP)).are(Ignored);
    }
}
