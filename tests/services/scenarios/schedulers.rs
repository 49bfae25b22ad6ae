//! The schedulers, which only nodegate has.

use std::thread;

use testbed::{Flow, Host, Pod, Service, Target, eventually};

use crate::harness::spread::{backend, each, endpoints, scheduled, tally};
use crate::harness::{Fixture, TestNode, dual_stack, exposed};

scenarios![
    least_connections_avoids_a_loaded_endpoint_until_its_connections_close,
    least_connections_weighs_the_local_endpoints_and_new_clients_with_affinity,
    round_robin_is_exact_at_each_frontend_whatever_others_do,
    round_robin_follows_policies_and_hints,
    round_robin_gives_new_clients_with_affinity_a_turn_each,
    source_hash_agrees_between_nodes_histories_and_restarts,
    source_hash_follows_policies_and_hints,
    source_hash_chooses_for_new_clients_with_affinity,
    a_wrong_scheduler_gets_an_event_and_the_nodes_default,
];

#[track_caller]
fn assert_in_turn(fixture: &Fixture, client: &Host, targets: Vec<Target>, pods: &[&Pod]) {
    for target in targets {
        let seen = tally(fixture.flows(client, [target]).backends(6 * pods.len()));
        assert_eq!(seen, each(pods, 6), "{} to {target}", client.name());
    }
}

fn round_robin_is_exact_at_each_frontend_whatever_others_do(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let pods = [&a.one, &a.two, &b.one];
    let web = fixture.deploy(scheduled(exposed(dual_stack("web")), "round-robin"), endpoints(&pods));
    let other = fixture.deploy(scheduled(dual_stack("other"), "round-robin"), endpoints(&pods));
    fixture.wait_for_sync();
    for target in a.frontends(&web) {
        let elsewhere = other.cluster_targets();
        let connect = |client| {
            Vec::from_iter(
                (0..30).map(|nth| (backend(client, elsewhere[nth % 4]), backend(client, target)).1),
            )
        };
        let clients: [&Host; 3] = [&a.client, &a.bridged, &a.node];
        let seen = thread::scope(|scope| {
            clients.map(|it| scope.spawn(move || connect(it))).map(|it| it.join().expect("a client"))
        });
        assert_eq!(tally(seen.concat()), each(&pods, 30), "{target}");
    }
    for pods in
        [&[&a.one, &a.two, &b.two][..], &[&a.one, &a.two, &b.one, &b.two], &[&a.two], &[&b.one, &a.two]]
    {
        fixture.set_endpoints(&web, endpoints(pods));
        assert_in_turn(fixture, &a.client, web.cluster_targets(), pods);
    }
}

/// Deploys Services whose policies or hints leave only the two pods of `a`. Returns each client with such targets.
fn narrowed<'a>(
    fixture @ &Fixture { a, b, .. }: &Fixture<'a>,
    scheduler: &str,
) -> [(&'a Host, Vec<Target>); 3] {
    let local = scheduled(exposed(dual_stack("local")).internal_local().external_local(), scheduler);
    let local = fixture.deploy(local, endpoints(&[&a.one, &a.two, &b.one]));
    let hinted = [a, b].map(|it| [&it.one, &it.two].map(|pod| pod.endpoint().for_zone(it.node.zone())));
    let hinted = fixture.deploy(scheduled(dual_stack("hinted"), scheduler), hinted.concat());
    [
        (&a.client, local.cluster_targets()),
        (&a.external_client, a.external_frontends(&local)),
        (&a.client, hinted.cluster_targets()),
    ]
}

fn round_robin_follows_policies_and_hints(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let cases = narrowed(fixture, "round-robin");
    // The policy for external clients does not bind a pod, which has turns of its own.
    assert_in_turn(fixture, &a.client, cases[1].1.clone(), &[&a.one, &a.two, &b.one]);
    for (client, targets) in cases {
        assert_in_turn(fixture, client, targets, &[&a.one, &a.two]);
    }
}

/// The backend of each of a node's many clients at `target`.
fn choices(test_node: &TestNode, target: Target) -> Vec<String> {
    test_node.crowd().iter().map(|client| backend(client, target)).collect()
}

fn round_robin_gives_new_clients_with_affinity_a_turn_each(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let pods = [&a.one, &a.two, &b.one];
    let web = fixture.deploy(scheduled(dual_stack("web").affinity(600), "round-robin"), endpoints(&pods));
    fixture.wait_for_sync();
    for target in web.cluster_targets() {
        let twice = |client: &Pod| [backend(client, target), backend(client, target)];
        let pairs = Vec::from_iter(a.crowd().iter().map(twice));
        assert!(pairs.iter().all(|[first, second]| first == second), "{pairs:?}");
        assert_eq!(
            tally(pairs.into_iter().map(|[first, _]| first)),
            each(&pods, a.crowd().len() / 3),
            "{target}"
        );
    }
}

/// Checks that clients get the same backends at the NodePorts of both nodes, and returns those for each family.
#[track_caller]
fn agreed_choices(fixture @ &Fixture { a, b, .. }: &Fixture, service: &Service) -> Vec<Vec<String>> {
    fixture.wait_for_sync();
    let compare = |(here, there)| {
        let chosen = choices(a, here);
        assert_eq!(choices(a, there), chosen, "{here} and {there}");
        chosen
    };
    a.node_ports(service).into_iter().zip(b.node_ports(service)).map(compare).collect()
}

fn source_hash_agrees_between_nodes_histories_and_restarts(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let pods = [&a.one, &a.two, &b.one, &b.two];
    let web = fixture.deploy(scheduled(dual_stack("web").node_port(), "source-hash"), []);
    // One node sees the endpoints come one by one and backwards, and the other all at once.
    fixture.proxy(b).stop();
    for first in (0..pods.len()).rev() {
        fixture.set_endpoints(&web, endpoints(&pods[first..]));
        fixture.wait_for_sync();
    }
    fixture.proxy(b).start().wait_until_synced();
    let before = agreed_choices(fixture, &web);
    assert_eq!(tally(before.concat()).len(), pods.len(), "{before:?}");
    assert_eq!(Vec::from_iter(web.cluster_targets().into_iter().map(|it| choices(a, it))), before);

    fixture.proxy(a).stop();
    a.node.exec("nft", &["flush ruleset"]);
    fixture.proxy(a).start().wait_until_synced();
    assert_eq!(agreed_choices(fixture, &web), before);

    fixture.set_endpoints(&web, endpoints(&pods[1..]));
    let pairs = before.concat().into_iter().zip(agreed_choices(fixture, &web).concat());
    let others = Vec::from_iter(pairs.filter(|(old, _)| old != a.one.name()));
    let moved = others.iter().filter(|(old, new)| old != new).count();
    assert!(moved * 4 <= others.len(), "{moved} of {} moved", others.len());
}

fn source_hash_follows_policies_and_hints(fixture @ &Fixture { a, .. }: &Fixture) {
    for (client, targets) in narrowed(fixture, "source-hash") {
        for target in targets {
            let seen = tally(fixture.flows(client, [target]).backends(16));
            assert!([&a.one, &a.two].iter().any(|pod| seen == each(&[pod], 16)), "{target}: {seen:?}");
        }
    }
}

fn source_hash_chooses_for_new_clients_with_affinity(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let service = scheduled(dual_stack("web").node_port().affinity(600), "source-hash");
    let web = fixture.deploy(service, endpoints(&[&a.one, &a.two, &b.one]));
    let before = agreed_choices(fixture, &web);
    assert_eq!(tally(before.concat()).len(), 3, "{before:?}");
    fixture.set_endpoints(&web, endpoints(&[&a.one, &a.two, &b.one, &b.two]));
    assert_eq!(agreed_choices(fixture, &web), before, "a new endpoint takes no known client");
}

/// Opens flows that stay open, and that the Service's only endpoint has answered.
fn hold(fixture: &Fixture, client: &Host, targets: &[Target]) -> Vec<Flow> {
    fixture.wait_for_sync();
    let open = |target: &Target| {
        let mut flow = client.open(*target).expect("the Service answers");
        flow.ask().expect("the Service answers");
        flow
    };
    targets.iter().flat_map(|target| [target; 200]).map(open).collect()
}

/// How many of 150 connections `pod` answers.
fn share(client: &Host, target: Target, pod: &Pod) -> usize {
    (0..150).filter(|_| backend(client, target) == pod.name()).count()
}

fn least_connections_avoids_a_loaded_endpoint_until_its_connections_close(
    fixture @ &Fixture { a, b, .. }: &Fixture,
) {
    let web = fixture.deploy(scheduled(dual_stack("web"), "least-connections"), [a.one.endpoint()]);
    let targets = web.cluster_targets();
    let held = hold(fixture, &a.client, &targets);
    fixture.set_endpoints(&web, endpoints(&[&a.one, &a.two, &b.one]));
    fixture.wait_for_sync();
    // An even share is 50. The probes of UDP count as open too, so those targets get few.
    for target in &targets {
        let slots = || a.node.exec("nft", &["list ruleset"]).matches(&slot_prefix(*target)).count();
        eventually("the endpoints are weighed", || (slots() == 33).then_some(()).ok_or_else(slots));
        let count = share(&a.bridged, *target, &a.one);
        assert!(count < 30, "{target}: {count}");
    }
    let elsewhere = share(&b.client, targets[0], &a.one);
    assert!(elsewhere > 20, "another node counts only its own connections: {elsewhere}");

    drop(held);
    eventually("the endpoint is used again", || {
        Some(share(&a.bridged, targets[0], &a.one)).filter(|it| *it > 45).ok_or("no")
    });
}

/// What each of a frontend's slots starts with in a listing.
fn slot_prefix(Target { protocol, address }: Target) -> String {
    format!("{} . {} . {} . ", address.ip(), protocol.to_string().to_lowercase(), address.port())
}

fn least_connections_weighs_the_local_endpoints_and_new_clients_with_affinity(
    fixture @ &Fixture { a, b, .. }: &Fixture,
) {
    let service = |name| scheduled(Service::new(name).tcp("tcp", 80), "least-connections");
    let local = fixture.deploy(service("local").node_port().external_local(), [a.one.endpoint()]);
    let sticky = fixture.deploy(service("sticky").affinity(600), [a.one.endpoint()]);
    let (node_port, cluster_ip) = (a.node_ports(&local)[0], sticky.cluster_targets()[0]);
    let _held = [hold(fixture, &a.external_client, &[node_port]), hold(fixture, &a.client, &[cluster_ip])];
    for service in [&local, &sticky] {
        fixture.set_endpoints(service, endpoints(&[&a.one, &a.two, &b.one]));
    }
    fixture.wait_for_sync();
    eventually("the local endpoints are weighed", || {
        Some(share(&a.external_client, node_port, &a.one)).filter(|it| *it < 30).ok_or("no")
    });
    assert_eq!(share(&a.external_client, node_port, &b.one), 0);

    // Each new client is one draw, and there are too few of them to tell 1 in 33 from 1 in 3 without fail.
    let weights = ["mod 33 0 ", "mod 32 < 16 "].map(|draw| format!("numgen random {draw}"));
    eventually("the affinity chain is weighed", || {
        let chain = a
            .node
            .exec("nft", &[&format!("list chain ip nodegate affinity/{}/tcp/80", cluster_ip.address.ip())]);
        weights.iter().all(|draw| chain.contains(draw)).then_some(()).ok_or(chain)
    });
    let chosen = choices(a, cluster_ip);
    assert!(chosen.iter().filter(|it| *it == a.one.name()).count() <= a.crowd().len() / 3, "{chosen:?}");
    assert_eq!((choices(a, cluster_ip), share(&a.client, cluster_ip, &a.one)), (chosen, 150));
}

fn a_wrong_scheduler_gets_an_event_and_the_nodes_default(fixture @ &Fixture { a, b, .. }: &Fixture) {
    fixture.proxy(a).flag("--scheduler=round-robin");
    fixture.proxy(b).set("mode", "ipvs").set("ipvs.scheduler", "sh");
    let pods = [&a.one, &a.two, &b.one];
    let web = fixture.deploy(scheduled(dual_stack("web"), "fastest"), endpoints(&pods));
    fixture.wait_for_sync();
    for target in web.cluster_targets() {
        assert_eq!(tally((0..30).map(|_| backend(&a.client, target))), each(&pods, 10), "{target}");
        assert_eq!(tally((0..30).map(|_| backend(&b.client, target))).len(), 1, "{target}");
    }
    eventually("an Event names the value", || {
        let events =
            fixture.api().get("/apis/events.k8s.io/v1/events?fieldSelector=reason%3DInvalidScheduler");
        events.to_string().contains("is 'fastest'").then_some(()).ok_or(events)
    });
}
