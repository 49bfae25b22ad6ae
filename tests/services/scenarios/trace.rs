//! `on-node trace`, the half of `nodegate trace` that runs on the node. tests/real_nodes has the other.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};

use serde_json::{Value, json};
use testbed::{Endpoint, Failure, Family, Object, Service, Target, WAIT_TIMEOUT, eventually, eventually_eq};

use crate::harness::{BALANCER, Fixture, TARGET_PORT, TestNode, dual_stack};

scenarios![
    a_killed_trace_leaves_nothing_and_each_failure_has_its_reason,
    each_forwarded_connection_is_shown_with_its_answer,
    what_exceeds_the_rate_is_counted_and_hides_no_failure,
];

struct Tracer {
    child: Child,
    lines: Receiver<Value>,
}

impl Tracer {
    /// Returns once it traces the ClusterIPs, the load balancer and the NodePorts of `service`.
    fn start(test_node: &TestNode, service: &Service, rate: u16) -> Self {
        let mut targets = [service.cluster_targets(), service.targets(*BALANCER)].concat();
        targets
            .extend(service.node_port_targets(["0.0.0.0", "::"].map(|it| it.parse().expect("an address"))));
        let mut command = Command::new(env!("CARGO_BIN_EXE_nodegate"));
        command.args(["on-node", "trace", &format!("--rate={rate}"), &format!("default/{}", service.name())]);
        command.args(
            targets.iter().map(|it| format!("{}/{}", it.address, it.protocol.to_string().to_uppercase())),
        );
        let mut child = test_node
            .node
            .namespace()
            .spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()))
            .expect("it starts");
        let (output, (sender, lines)) =
            (BufReader::new(child.stdout.take().expect("a pipe")), mpsc::channel());
        std::thread::spawn(move || {
            output
                .lines()
                .map_while(Result::ok)
                .try_for_each(|it| sender.send(serde_json::from_str(&it).expect("JSON")))
        });
        let mut tracer = Self { child, lines };
        assert_eq!(tracer.next_line(), json!({"version": 1}));
        tracer
    }

    fn next_line(&mut self) -> Value {
        writeln!(self.child.stdin.as_ref().expect("a pipe")).expect("it reads its heartbeats");
        self.lines.recv_timeout(WAIT_TIMEOUT).expect("it prints a line")
    }

    /// The frontend, protocol, endpoint, outcome and answer of the next connection, and its client's address.
    fn next_connection(&mut self) -> (Value, String) {
        let it = eventually("a connection is shown", || {
            Some(self.next_line()["connection"].take()).filter(Value::is_object).ok_or("none")
        });
        let client =
            it["client"].as_str().and_then(|it| it.parse::<std::net::SocketAddr>().ok()).expect("an address");
        (
            json!([it["frontend"], it["protocol"], it["endpoint"], it["outcome"], it["answered"]]),
            client.ip().to_string(),
        )
    }

    /// It must end when its client has gone.
    fn hang_up(mut self) {
        drop(self.child.stdin.take());
        assert!(self.child.wait().expect("it ends").success());
    }
}

fn shown(target: Target, endpoint: Option<&testbed::Pod>, outcome: &str, answered: bool) -> Value {
    let endpoint =
        endpoint.map(|pod| Target::tcp(pod.ip(Family::of(target.address.ip())), TARGET_PORT).address);
    json!([target.address, target.protocol.to_string().to_uppercase(), endpoint, outcome, answered])
}

fn each_forwarded_connection_is_shown_with_its_answer(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(dual_stack("web").node_port(), [b.one.endpoint()]);
    // It has the same ports, and one with the number of a NodePort.
    let node_port = a.node_ports(&web)[0].address.port();
    let other = fixture.deploy(dual_stack("other").tcp("high", node_port), [a.one.endpoint()]);
    fixture.wait_for_sync();
    let mut tracer = Tracer::start(a, &web, 100);
    // In nftables mode, NodePorts do not answer on loopback.
    assert_eq!(a.node.probe(Target::tcp([127, 0, 0, 1].into(), node_port)), Err(Failure::Refused));
    for target in [web.cluster_targets(), a.node_ports(&web)].concat() {
        other.cluster_targets().iter().for_each(|it| drop(a.client.probe(*it).expect("it is answered")));
        a.client.probe(target).expect("it is answered");
        let client = a.client.ip(Family::of(target.address.ip())).to_string();
        assert_eq!(tracer.next_connection(), (shown(target, Some(&b.one), "forwarded", true), client));
    }

    let (broken, target) = (b.node.add_pod("broken"), Target::tcp(web.cluster_ip(Family::V6), 80));
    fixture.set_endpoints(&web, [broken.endpoint()]);
    fixture.wait_for_sync();
    assert_eq!(a.client.probe(target), Err(Failure::Refused));
    assert_eq!(tracer.next_connection().0, shown(target, Some(&broken), "endpoint_refused", false));
    broken.filter_input("meta l4proto tcp drop");
    assert_eq!(a.client.probe_once(target), Err(Failure::Dropped));
    assert_eq!(tracer.next_connection().0, shown(target, Some(&broken), "endpoint_unanswered", false));
    tracer.hang_up();
}

fn a_killed_trace_leaves_nothing_and_each_failure_has_its_reason(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = dual_stack("web").load_balancer(*BALANCER).source_ranges(b.node.pod_cidrs()).external_local();
    let web = fixture.deploy(web, [b.one.endpoint()]);
    fixture.wait_for_sync();
    let noted = || {
        let sets = a.node.exec("nft", &["list sets"]);
        sets.split("set ")
            .filter(|set| {
                set.lines().next().is_some_and(|it| it.contains("traced")) && set.contains("elements")
            })
            .count()
    };
    assert!(a.external_client.probe_once(a.node_ports(&web)[0]).is_err());
    assert_eq!(noted(), 0);

    let mut tracer = Tracer::start(a, &web, 100);
    let mut expect = |targets: Vec<Target>, outcome| {
        for target in targets {
            assert!(a.external_client.probe_once(target).is_err());
            let client = a.external_client.ip(Family::of(target.address.ip())).to_string();
            assert_eq!(tracer.next_connection(), (shown(target, None, outcome, false), client));
        }
    };
    expect(web.targets(*BALANCER), "source_not_allowed");
    expect(a.node_ports(&web), "no_local_endpoints");
    fixture.set_endpoints(&web, [] as [Endpoint; 0]);
    fixture.wait_for_sync();
    expect([web.cluster_targets(), a.node_ports(&web)].concat(), "no_endpoints");

    assert!(noted() > 0);
    tracer.child.kill().and_then(|()| tracer.child.wait()).expect("it ends");
    eventually_eq("the trace's elements expire", 0, noted);
    assert_eq!(fixture.proxy(a).metric("nodegate_repairs_total"), 0.0);
}

fn what_exceeds_the_rate_is_counted_and_hides_no_failure(fixture @ &Fixture { a, .. }: &Fixture) {
    let web = dual_stack("web").load_balancer(*BALANCER).source_ranges(a.node.pod_cidrs());
    let web = fixture.deploy(web, [a.one.endpoint()]);
    fixture.wait_for_sync();
    let (mut tracer, sent) = (Tracer::start(a, &web, 1), 100);
    (0..sent).for_each(|_| drop(a.client.probe(web.cluster_targets()[0]).expect("it is answered")));
    assert!(a.external_client.probe_once(web.targets(*BALANCER)[0]).is_err());
    let (mut good, mut skipped, mut failed) = (0, 0, 0);
    eventually_eq("each is shown or counted", (sent, 1), || {
        let line = tracer.next_line();
        good += u64::from(line["connection"]["outcome"] == "forwarded");
        failed += u64::from(line["connection"]["outcome"] == "source_not_allowed");
        skipped += line["skipped"]["good"].as_u64().unwrap_or(0);
        (good + skipped, failed)
    });
    assert!(skipped > 0, "{good} were shown");
    tracer.hang_up();
}
