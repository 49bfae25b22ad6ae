//! Real SCTP associations. They need a kernel with SCTP sockets, such as those of `scripts/test-kernels`.

use testbed::{Echo, Family, Host, Service, Target};

use crate::harness::Outcome::{Dropped, Refused, Served};
use crate::harness::{BALANCER, Fixture, TARGET_PORT, exposed};

scenarios![
    a_cluster_ip_spreads_associations_and_masquerades_all_but_pods,
    other_frontends_follow_the_external_policy,
    a_pod_reaches_itself,
    no_endpoint_refuses_new_associations_only,
    source_ranges_and_affinity_apply,
];

fn signalling() -> Service {
    Service::new("signalling").families(&Family::BOTH).sctp("sctp", 80)
}

fn serve<const N: usize>(backends: [&Host; N]) -> [Echo; N] {
    backends.map(|host| host.serve_at(host.ips().into_iter().map(|ip| Target::sctp(ip, TARGET_PORT))))
}

fn a_cluster_ip_spreads_associations_and_masquerades_all_but_pods(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let _servers = serve([&a.one, &b.one]);
    let targets = fixture.deploy(signalling(), [a.one.endpoint(), b.one.endpoint()]).cluster_targets();
    fixture.flows(&a.client, &targets).reach(&[&a.one, &b.one]).unmasqueraded();
    for client in [&a.node, &a.external_client] {
        fixture.flows(client, &targets).reach(&[&a.one, &b.one]).masqueraded_by(a);
    }
}

fn other_frontends_follow_the_external_policy(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let _servers = serve([&a.one, &b.one]);
    let service = fixture.deploy(exposed(signalling()), [a.one.endpoint(), b.one.endpoint()]);
    fixture
        .flows(&a.external_client, a.external_frontends(&service))
        .reach(&[&a.one, &b.one])
        .masqueraded_by(a);
    fixture.flows(&a.client, a.node_ports(&service)).reach(&[&a.one, &b.one]).masqueraded_by(a);

    let service = fixture.apply(service.external_local());
    fixture.flows(&a.external_client, a.external_frontends(&service)).reach(&[&a.one]).unmasqueraded();
    fixture.set_endpoints(&service, [b.one.endpoint()]);
    fixture.flows(&a.external_client, a.node_ports(&service)).are(Dropped);
}

fn a_pod_reaches_itself(fixture @ &Fixture { a, .. }: &Fixture) {
    let _servers = serve([&a.one]);
    let service = fixture.deploy(signalling(), [a.one.endpoint()]);
    fixture.flows(&a.one, service.cluster_targets()).reach(&[&a.one]).masqueraded_by(a);
}

fn no_endpoint_refuses_new_associations_only(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let _servers = serve([&b.one]);
    let service = fixture.deploy(exposed(signalling()), [b.one.endpoint()]);
    fixture.wait_for_sync();
    let open = |target| a.external_client.open(target).expect("the Service has an endpoint");
    let established: Vec<_> = a.frontends(&service).into_iter().map(open).collect();

    fixture.set_endpoints(&service, []);
    for client in a.clients() {
        fixture.flows(client, a.frontends(&service)).are(Refused);
    }
    for mut association in established {
        // Large enough to need several packets.
        association.ask_large(20_000).expect("an association outlives its endpoint's listing");
    }
}

fn source_ranges_and_affinity_apply(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let _servers = serve([&a.one, &b.one]);
    let service = signalling().load_balancer(*BALANCER).source_ranges(a.node.pod_cidrs()).affinity(10_800);
    let service = fixture.deploy(service, [a.one.endpoint(), b.one.endpoint()]);
    fixture.flows(&a.external_client, service.targets(*BALANCER)).are(Dropped);
    fixture.flows(&a.external_client, a.node_ports(&service)).are(Served);
    for target in service.targets(*BALANCER) {
        let backends = fixture.flows(&a.client, [target]).backends(24);
        assert!(backends.iter().all(|name| *name == backends[0]), "{target} is split: {backends:?}");
    }
}
