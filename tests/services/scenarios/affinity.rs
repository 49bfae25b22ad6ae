//! ClientIP session affinity.
//!
//! A client is pinned once for each port and family. A Service with many ports thus makes many independent
//! random choices, and that all 24 agree with something by chance is less likely than 1 in 10^11.

use std::thread;
use std::time::{Duration, Instant};

use testbed::{Endpoint, Family, Host, Service, Target, ranges};

use crate::harness::{BALANCER, EXTERNAL_IP, Scene, exposed};

scenarios![
    pins_each_client_and_port_across_frontends,
    can_be_turned_off_and_on,
    lasts_while_used_and_then_expires,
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

fn three_pods(Scene { a, b, .. }: &Scene) -> [Endpoint; 3] {
    [a.one.endpoint(), a.two.endpoint(), b.one.endpoint()]
}

/// The backend that `client` is pinned to at each target.
#[track_caller]
fn pins(scene: &Scene, client: &Host, targets: &[Target]) -> Vec<String> {
    let first = scene.flows(client, targets).answerers(1);
    for _ in 0..2 {
        assert_eq!(scene.flows(client, targets).answerers(1), first, "{} is not pinned", client.name());
    }
    first
}

fn pins_each_client_and_port_across_frontends(scene @ &Scene { a, .. }: &Scene) {
    let web = scene.deploy(exposed(many_ports()).affinity(LONG), three_pods(scene));
    let by_client = a.clients().map(|client| {
        let pinned = pins(scene, client, &web.cluster_targets());
        for frontend in [a.node_ports(&web), web.targets(*EXTERNAL_IP), web.targets(*BALANCER)] {
            assert_eq!(pins(scene, client, &frontend), pinned, "{} at {}", client.name(), frontend[0]);
        }
        pinned
    });
    assert_ne!(by_client[0], by_client[2], "each client makes its own choice");
    let ports_agree =
        by_client.iter().flat_map(|pins| pins.chunks(12)).all(|pins| pins.iter().all(|pin| *pin == pins[0]));
    assert!(!ports_agree, "each port makes its own choice");
}

fn can_be_turned_off_and_on(scene @ &Scene { a, b, .. }: &Scene) {
    let web = scene.deploy(many_ports().node_port().affinity(LONG), three_pods(scene));
    let targets = [web.cluster_targets(), a.node_ports(&web)].concat();
    pins(scene, &a.client, &targets);

    scene.apply(many_ports().node_port());
    scene.flows(&a.client, &targets).reach(&[&a.one, &a.two, &b.one]);

    scene.apply(many_ports().node_port().affinity(LONG));
    pins(scene, &a.client, &targets);
}

fn lasts_while_used_and_then_expires(scene @ &Scene { a, .. }: &Scene) {
    let timeout = testbed::guest::scaled(Duration::from_secs(1));
    let web = scene.deploy(many_ports().affinity(timeout.as_secs() as u32), three_pods(scene));
    let ask = || scene.flows(&a.client, web.cluster_targets()).answerers(1);
    scene.settle();

    let start = Instant::now();
    let (mut asked, mut pinned) = (start, ask());
    while start.elapsed() < timeout * 3 / 2 {
        thread::sleep(timeout / 10);
        let (asking, answerers) = (Instant::now(), ask());
        // If a busy machine held this thread up, the pins had every right to lapse.
        if asked.elapsed() < timeout * 3 / 4 {
            assert_eq!(answerers, pinned, "each new flow renews its pin");
        }
        (asked, pinned) = (asking, answerers);
    }

    thread::sleep(timeout * 5 / 4);
    assert_ne!(ask(), pinned, "idle pins expire");
}

fn holds_within_the_local_endpoints(scene @ &Scene { a, b, .. }: &Scene) {
    let is_local = |pins: Vec<String>| pins.iter().all(|pin| pin != b.one.name());
    let web = scene.deploy(exposed(many_ports()).external_local().affinity(LONG), three_pods(scene));
    // About a third of these are to the other node, and must not carry over.
    pins(scene, &a.outsider, &web.cluster_targets());
    let pinned = pins(scene, &a.outsider, &a.node_ports(&web));
    assert_eq!(pins(scene, &a.outsider, &web.targets(*BALANCER)), pinned);
    assert!(is_local(pinned), "a pin led an outsider off the node");

    pins(scene, &a.client, &web.cluster_targets());
    let web = scene.apply(web.internal_local());
    assert!(is_local(pins(scene, &a.client, &web.cluster_targets())), "a pin led a pod off the node");
}

fn releases_an_unready_pod_for_good(scene @ &Scene { a, b, .. }: &Scene) {
    let web = scene.deploy(many_ports().affinity(LONG), three_pods(scene));
    let before = pins(scene, &a.client, &web.cluster_targets());

    scene.set_endpoints(&web, [a.one.endpoint().unready(), a.two.endpoint(), b.one.endpoint()]);
    let after = pins(scene, &a.client, &web.cluster_targets());
    for (old, new) in before.iter().zip(&after) {
        assert_eq!(old != new, old == a.one.name(), "only the unready pod's clients move: {old} to {new}");
    }

    scene.set_endpoints(&web, three_pods(scene));
    assert_eq!(pins(scene, &a.client, &web.cluster_targets()), after, "clients stay where they moved to");
}

fn survives_new_endpoints_and_restarts(scene @ &Scene { a, b, .. }: &Scene) {
    let web = scene.deploy(many_ports().affinity(LONG), [a.two.endpoint(), b.one.endpoint()]);
    let pinned = pins(scene, &a.client, &web.cluster_targets());

    scene.set_endpoints(&web, three_pods(scene));
    assert_eq!(pins(scene, &a.client, &web.cluster_targets()), pinned, "after a new endpoint");

    scene.restart(a);
    assert_eq!(pins(scene, &a.client, &web.cluster_targets()), pinned, "after a restart");

    scene.proxy(a).kill();
    scene.set_endpoints(&web, [&three_pods(scene)[..], &[b.two.endpoint()]].concat());
    scene.proxy(a).start().wait_until_synced();
    assert_eq!(pins(scene, &a.client, &web.cluster_targets()), pinned, "after a crash and a change");
}

/// Counting all 1,000 endpoints on each of 11 ports would pass nodegate's limit for affinity.
fn is_not_limited_by_endpoints_that_get_no_traffic(scene @ &Scene { a, b, .. }: &Scene) {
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
    let web = scene.deploy(service.affinity(LONG), Vec::from_iter(three_pods(scene).into_iter().chain(idle)));
    let answerers = scene.flows(&a.client, web.cluster_targets()).answerers(16);
    for (port, answerers) in (1..).zip(answerers.chunks(16)) {
        assert!(
            answerers.iter().all(|name| *name == answerers[0]),
            "port {port} is not pinned: {answerers:?}"
        );
    }
}
