//! ClientIP session affinity.
//!
//! A client is pinned once for each port and family. A Service with many ports thus makes many independent
//! random choices, and the chance that all 24 repeat by accident is below 1 in 10^11.

use std::thread;
use std::time::{Duration, Instant};

use testbed::{Endpoint, Family, Host, Pod, Service, Target, eventually, ranges};

use crate::harness::{BALANCER, EXTERNAL_IP, Fixture, exposed};

scenarios![
    pins_each_client_and_port_across_frontends,
    can_be_turned_off_and_on,
    is_renewed_by_each_new_flow,
    expires_when_idle,
    holds_within_the_local_endpoints,
    releases_an_unready_pod_for_good,
    survives_new_endpoints_and_restarts,
    is_not_limited_by_endpoints_that_get_no_traffic,
];

const LONG: u32 = 10_800;

fn many_ports() -> Service {
    let service = Service::new("web").families(&Family::BOTH);
    (1..=6).fold(service, |service, port| {
        service.tcp(&format!("tcp-{port}"), port).udp(&format!("udp-{port}"), port)
    })
}

fn three_pods(Fixture { a, b, .. }: &Fixture) -> [Endpoint; 3] {
    [a.one.endpoint(), a.two.endpoint(), b.one.endpoint()]
}

/// The backend that `client` is pinned to at each target.
#[track_caller]
fn pins(fixture: &Fixture, client: &Host, targets: &[Target]) -> Vec<String> {
    let first = fixture.flows(client, targets).backends(1);
    for _ in 0..2 {
        assert_eq!(fixture.flows(client, targets).backends(1), first, "{} is not pinned", client.name());
    }
    first
}

fn pins_each_client_and_port_across_frontends(fixture @ &Fixture { a, .. }: &Fixture) {
    let web = fixture.deploy(exposed(many_ports()).affinity(LONG), three_pods(fixture));
    let by_client = a.clients().map(|client| {
        let pinned = pins(fixture, client, &web.cluster_targets());
        for frontend in [a.node_ports(&web), web.targets(*EXTERNAL_IP), web.targets(*BALANCER)] {
            assert_eq!(pins(fixture, client, &frontend), pinned, "{} at {}", client.name(), frontend[0]);
        }
        pinned
    });
    assert_ne!(by_client[0], by_client[2], "each client makes its own choice");
    let ports_agree =
        by_client.iter().flat_map(|pins| pins.chunks(12)).all(|pins| pins.iter().all(|pin| *pin == pins[0]));
    assert!(!ports_agree, "each port makes its own choice");
}

fn can_be_turned_off_and_on(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(many_ports().node_port().affinity(LONG), three_pods(fixture));
    let targets = [web.cluster_targets(), a.node_ports(&web)].concat();
    pins(fixture, &a.client, &targets);

    fixture.apply(many_ports().node_port());
    fixture.flows(&a.client, &targets).reach(&[&a.one, &a.two, &b.one]);

    fixture.apply(many_ports().node_port().affinity(LONG));
    pins(fixture, &a.client, &targets);
}

/// Deploys a Service with a short affinity timeout. Returns its targets and the timeout.
fn with_short_timeout(fixture @ &Fixture { a, .. }: &Fixture) -> (Vec<Target>, Duration) {
    let timeout = testbed::guest::scaled(Duration::from_secs(1));
    let web = fixture.deploy(many_ports().affinity(timeout.as_secs() as u32), three_pods(fixture));
    fixture.flows(&a.client, web.cluster_targets()).backends(1);
    (web.cluster_targets(), timeout)
}

/// The backend that answers one new flow to each target. This skips the comparison with explain, which is slow.
fn probe_each(client: &Host, targets: &[Target]) -> Vec<String> {
    targets.iter().map(|target| client.probe(*target).expect("the Service answers").backend).collect()
}

/// Opens new flows for `duration`, asserts that their backends stay the same, and returns those.
///
/// If a busy machine delays a round until the pins may have expired, the whole period starts again.
#[track_caller]
fn keep_pins_for(duration: Duration, client: &Host, targets: &[Target], timeout: Duration) -> Vec<String> {
    eventually("the client opens flows without a long pause", || {
        let mut previous_round = Instant::now();
        let pinned = probe_each(client, targets);
        let all_pinned = Instant::now();
        loop {
            thread::sleep(timeout / 10);
            let (round, backends) = (Instant::now(), probe_each(client, targets));
            if previous_round.elapsed() > timeout * 3 / 4 {
                return Err(previous_round.elapsed());
            }
            assert_eq!(backends, pinned, "each new flow renews its pin");
            if round - all_pinned > duration {
                return Ok(pinned);
            }
            previous_round = round;
        }
    })
}

fn is_renewed_by_each_new_flow(fixture @ &Fixture { a, .. }: &Fixture) {
    let (targets, timeout) = with_short_timeout(fixture);
    keep_pins_for(timeout * 3 / 2, &a.client, &targets, timeout);
}

fn expires_when_idle(fixture @ &Fixture { a, .. }: &Fixture) {
    let (targets, timeout) = with_short_timeout(fixture);
    let pinned = keep_pins_for(Duration::ZERO, &a.client, &targets, timeout);
    // This cannot poll, because each probe would renew the pins. Sleeping longer does no harm.
    thread::sleep(timeout * 5 / 4);
    assert_ne!(probe_each(&a.client, &targets), pinned, "idle pins expire");
}

fn holds_within_the_local_endpoints(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let is_local = |pins: Vec<String>| pins.iter().all(|pin| pin != b.one.name());
    let web = fixture.deploy(exposed(many_ports()).external_local().affinity(LONG), [b.one.endpoint()]);
    // Both clients begin pinned to the other node, and those pins must not apply under a Local policy.
    for client in [&a.external_client, &a.client] {
        fixture.flows(client, web.cluster_targets()).reach(&[&b.one]);
    }
    fixture.set_endpoints(&web, three_pods(fixture));
    assert!(
        !is_local(pins(fixture, &a.external_client, &web.cluster_targets())),
        "the pins to the other node are gone"
    );
    let pinned = pins(fixture, &a.external_client, &a.node_ports(&web));
    assert_eq!(pins(fixture, &a.external_client, &web.targets(*BALANCER)), pinned);
    assert!(is_local(pinned), "a pin sent an external client off the node");

    assert!(
        !is_local(pins(fixture, &a.client, &web.cluster_targets())),
        "the pins to the other node are gone"
    );
    let web = fixture.apply(web.internal_local());
    assert!(is_local(pins(fixture, &a.client, &web.cluster_targets())), "a pin sent a pod off the node");
}

fn releases_an_unready_pod_for_good(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(many_ports().affinity(LONG), three_pods(fixture));
    let before = pins(fixture, &a.client, &web.cluster_targets());

    // The pod that turns unready is one that the client is pinned to.
    let unready = &before[0];
    let endpoint = |pod: &Pod| if pod.name() == unready { pod.endpoint().unready() } else { pod.endpoint() };
    fixture.set_endpoints(&web, [&a.one, &a.two, &b.one].map(endpoint));
    let after = pins(fixture, &a.client, &web.cluster_targets());
    for (old, new) in before.iter().zip(&after) {
        assert_eq!(old != new, old == unready, "only the unready pod's clients move: {old} to {new}");
    }

    fixture.set_endpoints(&web, three_pods(fixture));
    assert_eq!(pins(fixture, &a.client, &web.cluster_targets()), after, "clients stay where they moved to");
}

fn survives_new_endpoints_and_restarts(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(many_ports().affinity(LONG), [a.two.endpoint(), b.one.endpoint()]);
    let pinned = pins(fixture, &a.client, &web.cluster_targets());

    fixture.set_endpoints(&web, three_pods(fixture));
    assert_eq!(pins(fixture, &a.client, &web.cluster_targets()), pinned, "after a new endpoint");

    fixture.restart(a);
    assert_eq!(pins(fixture, &a.client, &web.cluster_targets()), pinned, "after a restart");

    fixture.proxy(a).kill();
    fixture.set_endpoints(&web, [&three_pods(fixture)[..], &[b.two.endpoint()]].concat());
    fixture.proxy(a).start().wait_until_synced();
    assert_eq!(pins(fixture, &a.client, &web.cluster_targets()), pinned, "after a crash and a change");
}

/// Counting all 1,000 endpoints on each of 11 ports would exceed nodegate's limit for affinity.
fn is_not_limited_by_endpoints_that_get_no_traffic(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let service =
        (1..=11).fold(Service::new("web"), |service, port| service.tcp(&format!("tcp-{port}"), port));
    let idle = (0..997).map(|number| {
        Endpoint::new(
            &format!("idle-{number}"),
            ranges::PODS.nth(50_000 + number),
            b.node.name(),
            b.node.zone(),
        )
        .unready()
    });
    let web =
        fixture.deploy(service.affinity(LONG), Vec::from_iter(three_pods(fixture).into_iter().chain(idle)));
    let backends = fixture.flows(&a.client, web.cluster_targets()).backends(16);
    for (port, backends) in (1..).zip(backends.chunks(16)) {
        assert!(backends.iter().all(|name| *name == backends[0]), "port {port} is not pinned: {backends:?}");
    }
}
