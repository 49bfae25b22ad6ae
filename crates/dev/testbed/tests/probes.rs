//! Probes tell an answer, a refusal and a drop apart, however slow the server is.

use std::net::TcpListener;
use std::time::Duration;

use testbed::{Failure, Family, Lan, Node, Pod, Target, eventually, sealed};

const PORT: u16 = 8080;
/// Several times as long as a probe waits before it checks for a drop.
const DELAY: Duration = Duration::from_millis(600);

/// A client pod and a server pod on different nodes.
struct Network {
    client: Pod,
    server: Pod,
    server_node: Node,
    _lan: (Lan, Node),
}

impl Network {
    fn new() -> Self {
        let lan = Lan::new();
        let [near, far] = ["near", "far"].map(|name| lan.make_node(&lan.add_host(name)));
        let (client, server) = (near.add_bridged_pod("client"), far.add_pod("server"));
        let network = Self { client, server, server_node: far, _lan: (lan, near) };
        let _echo = network.server.serve(PORT);
        for target in network.targets() {
            eventually("the links are up", || network.client.probe_once(target));
        }
        network
    }

    /// TCP and UDP, in both families.
    fn targets(&self) -> Vec<Target> {
        self.server.ips().into_iter().flat_map(|ip| [Target::tcp(ip, PORT), Target::udp(ip, PORT)]).collect()
    }

    fn filter_forward(&self, rule: &str) {
        let chain = format!("chain forward {{ type filter hook forward priority 0; {rule}; }}");
        self.server_node.exec("nft", &[&format!("table inet test {{ {chain}; }}")]);
    }

    #[track_caller]
    fn assert_outcomes(&self, expected: Result<&str, Failure>) {
        for target in self.targets() {
            let outcome = self.client.probe_once(target).map(|answer| answer.backend);
            assert_eq!(outcome, expected.map(str::to_owned), "{target}");
        }
    }
}

#[test]
fn an_answer_names_the_server_and_the_source_address() {
    sealed(|| {
        let network = Network::new();
        let _echo = network.server.serve(PORT);
        for target in network.targets() {
            let answer = network.client.probe(target).unwrap();
            assert_eq!(
                (answer.backend.as_str(), answer.source),
                ("server", network.client.ip(target.family()))
            );
        }
    });
}

#[test]
fn every_rejected_packet_is_reported_as_refused() {
    sealed(|| {
        let network = Network::new();
        let _echo = network.server.serve(PORT);
        network.filter_forward(&format!("th dport {PORT} reject with icmpx port-unreachable"));
        // Far more than an ICMP rate limit would let through.
        for _ in 0..100 {
            network.assert_outcomes(Err(Failure::Refused));
        }
    });
}

#[test]
fn a_dropped_request_is_reported_as_a_drop() {
    sealed(|| {
        let network = Network::new();
        let _echo = network.server.serve(PORT);
        network.filter_forward(&format!("th dport {PORT} drop"));
        network.assert_outcomes(Err(Failure::Dropped));
    });
}

#[test]
fn a_dropped_reply_is_reported_as_a_drop() {
    sealed(|| {
        let network = Network::new();
        let _echo = network.server.serve(PORT);
        network.filter_forward(&format!("th sport {PORT} drop"));
        network.assert_outcomes(Err(Failure::Dropped));
    });
}

#[test]
fn a_slow_server_is_not_reported_as_a_drop() {
    sealed(|| {
        let network = Network::new();
        let _echo = network.server.serve_slowly_at(network.targets(), DELAY);
        network.assert_outcomes(Ok("server"));
    });
}

#[test]
fn a_timeout_is_not_reported_as_a_drop() {
    sealed(|| {
        let network = Network::new();
        let target = Target::tcp(network.server.ip(Family::V4), PORT + 1);
        let _silent = network.server.run(|| TcpListener::bind(target.address)).unwrap();
        assert_eq!(network.client.probe_within(target, DELAY), Err(Failure::TimedOut));
    });
}
