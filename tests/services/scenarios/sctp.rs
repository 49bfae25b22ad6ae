//! Real SCTP associations. They need a kernel with SCTP sockets, such as those of `scripts/test-kernels`.

use testbed::{Echo, Family, Host, Service, Target};

use crate::harness::Verdict::{Dropped, Refused, Served};
use crate::harness::{BALANCER, Scene, TARGET_PORT, exposed};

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

fn a_cluster_ip_spreads_associations_and_masquerades_all_but_pods(scene @ &Scene { a, b, .. }: &Scene) {
    let _servers = serve([&a.one, &b.one]);
    let targets = scene.deploy(signalling(), [a.one.endpoint(), b.one.endpoint()]).cluster_targets();
    scene.flows(&a.client, &targets).reach(&[&a.one, &b.one]).unmasqueraded();
    for client in [&a.node, &a.outsider] {
        scene.flows(client, &targets).reach(&[&a.one, &b.one]).masqueraded_by(a);
    }
}

fn other_frontends_follow_the_external_policy(scene @ &Scene { a, b, .. }: &Scene) {
    let _servers = serve([&a.one, &b.one]);
    let service = scene.deploy(exposed(signalling()), [a.one.endpoint(), b.one.endpoint()]);
    scene.flows(&a.outsider, a.external(&service)).reach(&[&a.one, &b.one]).masqueraded_by(a);
    scene.flows(&a.client, a.node_ports(&service)).reach(&[&a.one, &b.one]).masqueraded_by(a);

    let service = scene.apply(service.external_local());
    scene.flows(&a.outsider, a.external(&service)).reach(&[&a.one]).unmasqueraded();
    scene.set_endpoints(&service, [b.one.endpoint()]);
    scene.flows(&a.outsider, a.node_ports(&service)).are(Dropped);
}

fn a_pod_reaches_itself(scene @ &Scene { a, .. }: &Scene) {
    let _servers = serve([&a.one]);
    let service = scene.deploy(signalling(), [a.one.endpoint()]);
    scene.flows(&a.one, service.cluster_targets()).reach(&[&a.one]).masqueraded_by(a);
}

fn no_endpoint_refuses_new_associations_only(scene @ &Scene { a, b, .. }: &Scene) {
    let _servers = serve([&b.one]);
    let service = scene.deploy(exposed(signalling()), [b.one.endpoint()]);
    scene.settle();
    let open = |target| a.outsider.open(target).expect("the Service has an endpoint");
    let established: Vec<_> = a.frontends(&service).into_iter().map(open).collect();

    scene.set_endpoints(&service, []);
    for client in a.clients() {
        scene.flows(client, a.frontends(&service)).are(Refused);
    }
    for mut association in established {
        // Large enough to need several packets.
        association.ask_large(20_000).expect("an association outlives its endpoint's listing");
    }
}

fn source_ranges_and_affinity_apply(scene @ &Scene { a, b, .. }: &Scene) {
    let _servers = serve([&a.one, &b.one]);
    let service = signalling().load_balancer(*BALANCER).source_ranges(a.node.pod_cidrs()).affinity(10_800);
    let service = scene.deploy(service, [a.one.endpoint(), b.one.endpoint()]);
    scene.flows(&a.outsider, service.targets(*BALANCER)).are(Dropped);
    scene.flows(&a.outsider, a.node_ports(&service)).are(Served);
    for target in service.targets(*BALANCER) {
        let answerers = scene.flows(&a.client, [target]).answerers(24);
        assert!(answerers.iter().all(|name| *name == answerers[0]), "{target} is split: {answerers:?}");
    }
}
