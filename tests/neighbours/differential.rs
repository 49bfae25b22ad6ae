//! Applies random iptables rules to two nodes, one with kube-proxy and one with nodegate, and compares what happens
//! to the same connections.
//!
//! `NODEGATE_SEED` and `NODEGATE_ROUNDS` choose other rules, and more of them.

use std::collections::BTreeSet;

use testbed::{Failure, Host, Program, Protocol, Proxy, Service, Target, eventually};

use crate::fixture::{Fixture, Mode, TARGET_PORT};
use crate::scenarios;

scenarios! {
    under_generated_rules_every_flow_has_the_same_outcome_as_with_kube_proxy: Nodegate in ALL,
}

const ROUNDS: u64 = 16;

/// The host that answered and the source that it saw, named in the same way on both nodes.
type Outcome = Result<(String, &'static str), Failure>;

struct Side<'a, 'c> {
    fixture: &'a Fixture<'c>,
    /// With the policy Cluster, with the policy Local, and with no endpoint.
    services: [Service; 3],
    _parts: (Proxy, testbed::Echo),
}

impl<'a, 'c> Side<'a, 'c> {
    fn new(fixture: &'a Fixture<'c>) -> Self {
        fixture.drop_input_by_default();
        // Create iptables' chains before the proxy starts. In nftables mode kube-proxy uses the same priorities as
        // iptables, and of two such chains the newer runs first.
        for chain in [
            "nat -A PREROUTING",
            "nat -A OUTPUT",
            "nat -A POSTROUTING",
            "filter -A FORWARD",
            "filter -A OUTPUT",
        ] {
            fixture.iptables(&format!("-t {chain} -p tcp --dport 1"));
        }
        for (chain, action) in [("EXEMPT", "ACCEPT"), ("PASS", "RETURN")] {
            fixture.iptables(&format!("-t nat -N {chain}"));
            fixture.iptables(&format!("-t nat -A {chain} -j {action}"));
        }
        let services = [
            fixture.deploy(fixture.service("cluster")),
            fixture.deploy(fixture.service("local").load_balancer(fixture.node.ips()).external_local()),
            fixture.store(fixture.service("idle")),
        ];
        // A connection that no rule translates reaches the node itself.
        let ports = services
            .iter()
            .flat_map(|it| fixture.node_ports(it))
            .chain(services[1].targets(fixture.node.ips()));
        let listener = fixture.node.serve_at(ports);
        Self { fixture, services, _parts: (fixture.start(), listener) }
    }

    fn tcp(targets: Vec<Target>) -> impl Iterator<Item = Target> {
        targets.into_iter().filter(|target| target.protocol == Protocol::Tcp)
    }

    fn iptables(&self, rule: &str) {
        let port =
            |index: usize| self.fixture.node_ports(&self.services[index])[0].address.port().to_string();
        let rule = (0..3)
            .fold(rule.to_owned(), |rule, index| rule.replace(&format!("{{port{index}}}"), &port(index)));
        self.fixture.iptables(&rule);
    }

    fn flows(&self) -> Vec<(&'a Host, Target)> {
        let fixture = self.fixture;
        let frontends = self.services.iter().flat_map(|it| [it.cluster_targets(), fixture.node_ports(it)]);
        let others = [
            self.services[1].targets(fixture.node.ips()),
            crate::fixture::tcp_and_udp(fixture.server.ips(), TARGET_PORT),
        ];
        let targets: Vec<_> = frontends.chain(others).flat_map(Self::tcp).collect();
        let clients = [&fixture.external_client, &fixture.client, &fixture.server, &fixture.node];
        clients.into_iter().flat_map(|client| targets.iter().map(move |target| (client, *target))).collect()
    }
}

fn outcome(client: &Host, node: &testbed::Node, target: Target) -> Outcome {
    let answer = client.probe_once(target)?;
    let family = target.family();
    let sources = [
        (client.ip(family), "itself"),
        (node.router_ips()[family], "masqueraded"),
        (node.ip(family), "SNAT"),
    ];
    let source = sources.into_iter().find(|(ip, _)| *ip == answer.source).map_or("another", |it| it.1);
    Ok((answer.backend.replace(node.name(), "node"), source))
}

/// The table, chain and text of a rule, as a CNI or a firewall might write it.
fn generate(random: &mut fastrand::Rng) -> (&'static str, &'static str, String) {
    let frontend = ["--dport 80", "--dport {port0}", "--dport {port1}", "--dport {port2}"];
    let destination_nat = [
        "DNAT --to-destination {other}",
        "DNAT --to-destination {other}",
        "ACCEPT",
        "RETURN",
        "EXEMPT",
        "PASS",
        "CONNMARK --set-mark 0x80/0x80",
    ];
    let verdicts = ["ACCEPT", "ACCEPT", "DROP", "REJECT"];
    let forwarded =
        ["--dport 8080", "--dport 80", "--syn -i pod+", "--syn -o pod+", "-m conntrack --ctstate DNAT"];
    let (table, chain, conditions, actions): (_, _, &[_], &[_]) = match random.u8(..8) {
        0 | 1 => ("nat", "PREROUTING", &frontend, &destination_nat),
        2 => ("nat", "OUTPUT", &frontend, &destination_nat),
        3 => ("nat", "POSTROUTING", &["--dport 8080"], &["SNAT --to-source {node}", "MASQUERADE"]),
        4 | 5 => ("filter", "FORWARD", &forwarded, &verdicts),
        6 => ("filter", "INPUT", &frontend, &verdicts),
        _ => ("filter", "OUTPUT", &["--dport 80", "--dport 8080"], &verdicts),
    };
    (
        table,
        chain,
        format!("-p tcp {} -j {}", random.choice(conditions).unwrap(), random.choice(actions).unwrap()),
    )
}

fn under_generated_rules_every_flow_has_the_same_outcome_as_with_kube_proxy(fixture: &Fixture) {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let seed = setting("NODEGATE_SEED", 1);
    let peer = Fixture::new(fixture.cluster, Program::KubeProxy, fixture.mode);
    let sides = [Side::new(&peer), Side::new(fixture)];
    let (mut random, mut seen) = (fastrand::Rng::with_seed(seed), BTreeSet::new());
    for round in 0..setting("NODEGATE_ROUNDS", ROUNDS) {
        let rules: Vec<_> = (0..random.usize(1..=6)).map(|_| generate(&mut random)).collect();
        let mut commands: Vec<_> = ["FORWARD", "INPUT"]
            .map(|chain| format!("-P {chain} {}", if random.u8(..3) == 0 { "DROP" } else { "ACCEPT" }))
            .into();
        let place = |(table, chain, rule): &(_, _, _)| {
            format!("-t {table} {} {chain} {rule}", if random.bool() { "-I" } else { "-A" })
        };
        commands.extend(rules.iter().map(place));
        sides.iter().for_each(|side| commands.iter().for_each(|command| side.iptables(command)));

        let expectation = format!("both agree in round {round} of seed {seed}, under {commands:#?}");
        let pairs: Vec<_> = sides[0].flows().into_iter().zip(sides[1].flows()).collect();
        let nodes = [&peer.node, &fixture.node];
        // Retry, since nodegate may first have to move one of its jumps.
        let agree = |(theirs, ours): &((&Host, Target), (&Host, Target))| {
            eventually(&expectation, || {
                match [outcome(theirs.0, nodes[0], theirs.1), outcome(ours.0, nodes[1], ours.1)] {
                    [expected, found] if expected == found => Ok(format!("{found:?}")),
                    both => Err(format!(
                        "from {} to {}, kube-proxy and nodegate: {both:?}",
                        ours.0.name(),
                        ours.1
                    )),
                }
            })
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = pairs
                .chunks(4)
                .map(|pairs| scope.spawn(move || Vec::from_iter(pairs.iter().map(agree))))
                .collect();
            seen.extend(threads.into_iter().flat_map(|thread| thread.join().unwrap()));
        });
        for (side, (table, chain, rule)) in
            sides.iter().flat_map(|side| rules.iter().map(move |rule| (side, rule)))
        {
            side.iptables(&format!("-t {table} -D {chain} {rule}"));
        }
    }
    let mut kinds =
        vec!["Refused", "Dropped", "\"server\", \"itself\"", "\"server\", \"masqueraded\"", "\"other\""];
    kinds.extend((fixture.mode != Mode::Nftables).then_some("\"node\""));
    for kind in kinds {
        assert!(seen.iter().any(|it| it.contains(kind)), "no flow was {kind}: {seen:?}");
    }
}
