//! Clients that repeat an unanswered first packet from the same port. Under kube-proxy they stay where the first one went.

use std::thread;

use serde_json::json;
use testbed::{Family, Host, Pod, Service, Target, eventually};

use crate::harness::{EXTERNAL_IP, Fixture, TARGET_PORT};

scenarios![a_tcp_client_leaves_a_removed_pod, a_tcp_client_that_came_before_its_service_is_served];

pub const NEEDING_SCTP: &[super::Scenario] = &[(
    concat!(module_path!(), "::an_sctp_client_leaves_a_removed_pod"),
    an_sctp_client_leaves_a_removed_pod,
)];

/// No other scenario uses these, since the rules that drop packets to them stay.
const PORT: u16 = 7081;
const NODE_PORT: u16 = 30_081;

/// The ids of the node's unanswered conntrack entries for `target`.
fn unanswered(node: &Host, Target { protocol, address }: Target) -> Vec<String> {
    let (protocol, ip) = (protocol.to_string().to_lowercase(), address.ip().to_string());
    let listing =
        node.exec("conntrack", &["--dump", "--output", "id", "--proto", &protocol, "--orig-dst", &ip]);
    let lines = listing.lines().filter(|line| line.contains("[UNREPLIED]"));
    lines.filter_map(|line| Some(line.rsplit_once("id=")?.1.to_owned())).collect()
}

/// Begins a connection to each target, makes `change` while all are unanswered, and checks that `pod` answers them.
#[track_caller]
fn assert_rescued(Fixture { a, .. }: &Fixture, targets: &[Target], change: impl FnOnce(), pod: &Pod) {
    let (client, node) = (&a.client, &a.node);
    thread::scope(|scope| {
        let attempts = Vec::from_iter(targets.iter().map(|target| scope.spawn(|| client.probe(*target))));
        for target in targets {
            eventually("a connection is waiting", || unanswered(node, *target).pop().ok_or(target));
        }
        change();
        for (attempt, target) in attempts.into_iter().zip(targets) {
            let answer = attempt.join().expect("a probe does not panic");
            assert_eq!(answer.map(|it| it.backend), Ok(pod.name().to_owned()), "{target}");
        }
    });
}

fn a_tcp_client_leaves_a_removed_pod(fixture: &Fixture) {
    leaves_a_removed_pod(fixture, |name| Service::new(name).tcp("tcp", 80), "tcp flags syn");
}

fn an_sctp_client_leaves_a_removed_pod(fixture @ &Fixture { a, .. }: &Fixture) {
    let _server = a.one.serve_at(a.one.ips().into_iter().map(|ip| Target::sctp(ip, TARGET_PORT)));
    leaves_a_removed_pod(fixture, |name| Service::new(name).sctp("sctp", 80), "sctp vtag 0");
}

/// `first_packet` is the nft match for the packet that opens a connection.
fn leaves_a_removed_pod(
    fixture @ &Fixture { a, b, .. }: &Fixture,
    service: fn(&str) -> Service,
    first_packet: &str,
) {
    let old = b.node.add_pod("old");
    let [web, other] = ["web", "other"]
        .map(|name| fixture.deploy(service(name).families(&Family::BOTH).node_port(), [old.endpoint()]));
    let (targets, bystander) =
        ([web.cluster_targets(), a.node_ports(&web)].concat(), other.cluster_targets()[0]);
    let _server = old
        .serve_at(old.ips().into_iter().map(|ip| Target { address: (ip, TARGET_PORT).into(), ..bystander }));
    fixture.wait_for_sync();
    let mut established =
        Vec::from_iter(targets.iter().map(|target| a.client.open(*target).expect("connect")));

    old.filter_input(&format!("{first_packet} drop"));
    assert!(a.client.probe_once(bystander).is_err());
    let waiting = unanswered(&a.node, bystander);
    assert_rescued(fixture, &targets, || fixture.set_endpoints(&web, [a.one.endpoint()]), &a.one);

    for flow in &mut established {
        assert_eq!(flow.ask().expect("an established connection stays").backend, old.name());
    }
    assert!(waiting.len() == 1 && unanswered(&a.node, bystander) == waiting, "that pod is still an endpoint");
}

fn a_tcp_client_that_came_before_its_service_is_served(fixture @ &Fixture { a, .. }: &Fixture) {
    fixture.start();
    fixture.cluster.gateway().filter_input(&format!("tcp dport {PORT} drop"));
    // The SYN must pass the input hook to get an entry, so it is the node's reset that is dropped.
    let chain = format!("type filter hook output priority raw; tcp sport {NODE_PORT} tcp flags rst drop;");
    a.node.exec("nft", &[&format!("table inet test {{ chain output {{ {chain} }}; }}")]);
    let ports = json!({"ports": [{"name": "tcp", "protocol": "TCP", "port": PORT, "nodePort": NODE_PORT}]});
    let web = Service::new("web").families(&Family::BOTH).node_port().spec(ports).external_ips(*EXTERNAL_IP);
    let targets = [web.targets(*EXTERNAL_IP), a.node_ports(&web)].concat();
    // With its slices first, the Service never refuses.
    fixture.set_endpoints(&web, [a.one.endpoint()]);
    fixture.wait_for_sync();
    assert_rescued(fixture, &targets, || drop(fixture.apply(web)), &a.one);
}
