//! `--endpoint-health`. A rule in a pod that drops packets stands in for a dead node, and for a NetworkPolicy.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use testbed::{Echo, Failure, Family, Host, Pod, Proxy, Service, Target, eventually, eventually_eq};

use crate::harness::spread::{backend, each, endpoints, scheduled, tally};
use crate::harness::{Fixture, TARGET_PORT, TestNode, dual_stack};

scenarios![
    an_ejection_ends_by_itself_when_the_proxy_dies,
    report_names_a_silent_endpoint_and_moves_no_traffic,
    refusals_are_counted_exactly_and_eject_nothing,
    off_counts_nothing,
    an_unreachable_endpoint_is_ejected_even_from_a_hash_of_two,
    a_service_that_claims_an_endpoints_address_cannot_get_it_ejected,
    a_silent_endpoint_is_ejected_and_comes_back,
    every_scheduler_goes_on_around_an_ejected_endpoint,
    blocked_clients_eject_nothing_for_others,
    at_most_half_of_the_endpoints_are_ejected,
];

/// Long enough for a client to send its SYN again.
const RETRANSMISSION: Duration = Duration::from_millis(1500);

/// A backend that only one scenario uses, so that it can be broken.
struct Spare {
    pod: Pod,
    _server: Echo,
}

impl Spare {
    fn on(test_node: &TestNode, name: &str) -> Self {
        let pod = test_node.node.add_pod(name);
        Self { _server: pod.serve(TARGET_PORT), pod }
    }

    fn silence(&self) {
        self.filter_input("meta l4proto { tcp, udp } drop");
    }
}

impl Deref for Spare {
    type Target = Pod;

    fn deref(&self) -> &Pod {
        &self.pod
    }
}

fn tcp_service(name: &str) -> Service {
    Service::new(name).tcp("tcp", 80)
}

fn suspects(fixture: &Fixture) -> Vec<Value> {
    let report =
        fixture.proxy(fixture.a).get(Proxy::METRICS_PORT, "/suspects").expect("the proxy answers").json();
    report["suspects"].as_array().expect("a list").clone()
}

/// Waits until each suspect has this fault and ejection, and there are `count` of them.
#[track_caller]
fn await_suspects(fixture: &Fixture, count: usize, fault: &str, ejected_for: &str) {
    eventually_eq("the proxy judges the endpoints", vec![json!([fault, ejected_for]); count], || {
        Vec::from_iter(suspects(fixture).iter().map(|it| json!([it["fault"], it["ejectedFor"]])))
    });
    fixture.wait_for_sync();
}

fn failures(fixture: &Fixture, outcome: &str) -> f64 {
    fixture.proxy(fixture.a).metric(&format!("nodegate_endpoint_failures_total{{outcome=\"{outcome}\"}}"))
}

/// Makes three connections at once from each client to each target, and returns who answered. None may fail.
fn connect_all(clients: &[&Host], targets: &[Target]) -> BTreeSet<String> {
    let pairs =
        clients.iter().flat_map(|client| targets.iter().flat_map(move |target| [(*client, *target); 3]));
    thread::scope(|scope| {
        let attempts =
            Vec::from_iter(pairs.map(|(client, target)| scope.spawn(move || backend(client, target))));
        attempts.into_iter().map(|it| it.join().expect("no connection fails")).collect()
    })
}

/// Who answers the first SYN of each of `count` connections, with "nobody" for a lost one.
fn first_tries(client: &Host, target: Target, count: usize) -> Vec<String> {
    (0..count).map(|_| client.probe_once(target).map_or_else(nobody, |it| it.backend)).collect()
}

fn nobody(failure: Failure) -> String {
    assert_eq!(failure, Failure::Dropped);
    "nobody".to_owned()
}

/// Begins four connections at once, and waits until those without an answer have retransmitted.
fn keep_trying(client: &Host, target: Target) {
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| client.probe_within(target, RETRANSMISSION));
        }
    });
}

fn report_names_a_silent_endpoint_and_moves_no_traffic(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let dead = Spare::on(b, "dead");
    let web =
        fixture.deploy(scheduled(dual_stack("web"), "round-robin"), endpoints(&[&a.one, &b.one, &dead]));
    let (tcp, udp) =
        (Target::tcp(web.cluster_ip(Family::V6), 80), Target::udp(web.cluster_ip(Family::V4), 80));
    fixture.wait_for_sync();
    dead.silence();
    assert_eq!(tally(first_tries(&a.client, udp, 6))["nobody"], 2, "these must not count");
    assert_eq!(tally(first_tries(&a.client, tcp, 2 * 3))["nobody"], 2);
    thread::scope(|scope| {
        (0..3).for_each(|_| _ = scope.spawn(|| a.client.probe_within(tcp, RETRANSMISSION)));
    });
    await_suspects(fixture, 1, "silent", "nobody");
    let address = format!("[{}]:{TARGET_PORT}", dead.ip(Family::V6));
    let [suspect] = &suspects(fixture)[..] else { panic!("one suspect") };
    assert_eq!([&suspect["service"], &suspect["endpoint"]], ["default/web", &address]);
    eventually_eq("each is counted once", [3.0, 0.0], || {
        ["unanswered", "refused"].map(|it| failures(fixture, it))
    });
    assert_eq!(
        fixture.proxy(a).get(Proxy::HEALTH_PORT, "/state").expect("an answer").json()["suspectEndpoints"],
        1
    );
    let note = format!("endpoint {address} does not answer, though others do");
    fixture.proxy(a).daemon().wait_for_log(&note);
    eventually("an Event names the endpoint", || {
        let events =
            fixture.api().get("/apis/events.k8s.io/v1/events?fieldSelector=reason%3DEndpointSuspect");
        events.to_string().contains(&note).then_some(()).ok_or(events)
    });
    assert_eq!(tally(first_tries(&a.client, tcp, 6))["nobody"], 2);

    fixture.set_endpoints(&web, endpoints(&[&a.one, &b.one]));
    await_suspects(fixture, 0, "", "");
}

/// Deploys a Service whose second endpoint does not listen. Returns its targets, and how many connections were refused.
fn refuse_some(fixture @ &Fixture { a, b, .. }: &Fixture) -> (Vec<Target>, usize) {
    let service = scheduled(tcp_service("web").families(&Family::BOTH).node_port(), "round-robin");
    let web = fixture.deploy(service, [a.one.endpoint(), b.client.endpoint()]);
    fixture.wait_for_sync();
    let targets = [web.cluster_targets(), a.node_ports(&web)].concat();
    let tries = targets
        .iter()
        .flat_map(|target| a.clients().map(|client| [client.probe(*target), client.probe(*target)]));
    let refused = tries.flatten().filter(|it| *it == Err(Failure::Refused)).count();
    (targets, refused)
}

fn refusals_are_counted_exactly_and_eject_nothing(fixture @ &Fixture { a, .. }: &Fixture) {
    fixture.proxy(a).flag("--endpoint-health=eject");
    // A Service without endpoints is refused too, but by no endpoint.
    let empty = fixture.deploy(tcp_service("empty"), []);
    let (targets, refused) = refuse_some(fixture);
    assert_eq!((refused, a.client.probe(empty.cluster_targets()[0])), (12, Err(Failure::Refused)));
    await_suspects(fixture, 2, "refuses", "nobody");
    eventually_eq("every refusal is counted", 12.0, || failures(fixture, "refused"));

    // A saved ruleset with counts in it must load again.
    let saved = testbed::scratch_file(&a.node.exec("nft", &["list ruleset"]));
    a.bridged.exec("nft", &["--check", "--file", saved.to_str().expect("a plain path")]);
    assert_eq!((0..2).filter(|_| a.client.probe(targets[0]).is_err()).count(), 1);
    eventually_eq("the count goes on", 13.0, || failures(fixture, "refused"));
    assert_eq!(failures(fixture, "unanswered"), 0.0);
}

fn off_counts_nothing(fixture @ &Fixture { a, .. }: &Fixture) {
    fixture.proxy(a).flag("--endpoint-health=off");
    assert_eq!(refuse_some(fixture).1, 12);
    let counts = a.node.exec("nft", &["list set ip nodegate refusals"]);
    assert!(!counts.contains("elements"), "{counts}");

    // The sweeper finds these connections waiting, and deletes their entries in a later round.
    let dead = Spare::on(a, "dead");
    dead.silence();
    let silent = fixture.deploy(tcp_service("silent"), [dead.endpoint()]);
    fixture.wait_for_sync();
    (0..2).for_each(|_| keep_trying(&a.client, silent.cluster_targets()[0]));
    fixture.set_endpoints(&silent, [a.one.endpoint()]);
    eventually_eq("the entries are deleted", 8.0, || {
        fixture.proxy(a).metric("nodegate_unanswered_connections_deleted_total")
    });
    assert_eq!((failures(fixture, "unanswered"), suspects(fixture)), (0.0, Vec::new()));
}

fn an_unreachable_endpoint_is_ejected_even_from_a_hash_of_two(fixture @ &Fixture { a, b, .. }: &Fixture) {
    fixture.proxy(a).flag("--endpoint-health=eject");
    let gone = Spare::on(b, "gone");
    let web = fixture.deploy(scheduled(tcp_service("web"), "source-hash"), endpoints(&[&b.one, &gone]));
    let target = web.cluster_targets()[0];
    fixture.wait_for_sync();
    gone.filter_input("meta l4proto tcp reject with icmp host-unreachable");
    eventually("an ICMP error is noted", || {
        let failed = a.crowd().iter().filter(|client| client.probe_once(target).is_err()).count();
        let notes = a.node.exec("nft", &["list set ip nodegate retransmissions"]);
        (failed > 1 && notes.contains("icmp . icmp")).then_some(()).ok_or(notes)
    });
    await_suspects(fixture, 1, "silent", "all-clients");
    assert_eq!(
        tally(a.crowd().iter().flat_map(|client| first_tries(client, target, 1))),
        each(&[&b.one], a.crowd().len())
    );
}

fn a_service_that_claims_an_endpoints_address_cannot_get_it_ejected(
    fixture @ &Fixture { a, b, .. }: &Fixture,
) {
    fixture.proxy(a).flag("--endpoint-health=eject");
    let (victim, hole) = (Spare::on(a, "victim"), Spare::on(a, "hole"));
    hole.silence();
    let attackers = [&a.client, &a.bridged];
    attackers.iter().for_each(|it| victim.filter_input(&format!("ip saddr {} drop", it.ip(Family::V4))));
    let web = fixture.deploy(scheduled(tcp_service("web"), "round-robin"), endpoints(&[&b.one, &victim]));
    let claim = Service::new("claim").tcp("tcp", TARGET_PORT).external_ips([victim.ip(Family::V4)]);
    let claim = fixture.deploy(claim, [hole.endpoint()]);
    let target = web.cluster_targets()[0];
    fixture.wait_for_sync();
    attackers.iter().for_each(|client| keep_trying(client, target));
    eventually_eq("their failures are seen", 4.0, || failures(fixture, "unanswered"));
    // Once a later failure has been judged, so have those.
    keep_trying(&a.client, claim.cluster_targets()[0]);
    await_suspects(fixture, 1, "silent-or-blocked", "nobody");
    assert_eq!(tally(first_tries(&a.two, target, 4)), each(&[&b.one, &victim], 2));
}

fn a_silent_endpoint_is_ejected_and_comes_back(fixture @ &Fixture { a, b, .. }: &Fixture) {
    fixture.proxy(a).flag("--endpoint-health=eject");
    let dead = Spare::on(b, "dead");
    let pods = [&a.one, &b.one, &dead];
    let web = fixture.deploy(
        scheduled(tcp_service("web").families(&Family::BOTH).node_port(), "round-robin"),
        endpoints(&pods),
    );
    let other = fixture.deploy(scheduled(tcp_service("other"), "round-robin"), endpoints(&pods));
    let targets = [web.cluster_targets(), a.node_ports(&web)].concat();
    fixture.wait_for_sync();
    let mut established = Vec::from_iter((0..3).map(|_| a.client.open(targets[0]).expect("connect")));
    // The application sees no probe, since it would accept that as a connection.
    let accepted =
        |pod: &Pod| pod.exec("nstat", &["--ignore", "--noupdate", "--zeros", "--json", "TcpPassiveOpens"]);
    let witness = Spare::on(b, "witness");
    let before = accepted(&witness);

    dead.filter_input("tcp flags syn drop");
    let answered = connect_all(&a.clients(), &targets);
    assert_eq!(answered, [a.one.name(), b.one.name()].map(str::to_owned).into());
    await_suspects(fixture, 2, "silent", "all-clients");
    for target in &targets {
        assert_eq!(tally(first_tries(&a.bridged, *target, 8)), each(&pods[..2], 4), "{target}");
    }
    assert_eq!(fixture.proxy(a).metric("nodegate_ejected_endpoints"), 2.0);
    let still_open =
        established.iter_mut().map(|flow| flow.ask().expect("an established connection stays").backend);
    assert_eq!(tally(still_open), each(&pods, 1));
    assert!(
        first_tries(&a.client, other.cluster_targets()[0], 3).contains(&"nobody".to_owned()),
        "it is another Service"
    );
    fixture.delete(&other);

    // The ejection follows changes, and outlasts a flush.
    fixture.set_endpoints(&web, endpoints(&[&a.one, &witness, &dead]));
    a.node.exec("nft", &["flush ruleset"]);
    fixture.wait_for_sync();
    eventually("the witness is probed", || {
        let resets = witness.exec("nstat", &["--ignore", "--noupdate", "--json", "TcpExtEmbryonicRsts"]);
        resets.contains("EmbryonicRsts").then_some(()).ok_or(resets)
    });
    assert_eq!(accepted(&witness), before);
    assert_eq!(tally(first_tries(&a.bridged, targets[0], 8)), each(&[&a.one, &witness], 4));

    dead.exec("nft", &["flush ruleset"]);
    await_suspects(fixture, 0, "", "");
    assert_eq!(tally(first_tries(&a.bridged, targets[0], 6)), each(&[&a.one, &witness, &dead], 2));
    assert!(!a.node.exec("nft", &["list ruleset"]).contains("ejection"));
}

fn every_scheduler_goes_on_around_an_ejected_endpoint(fixture @ &Fixture { a, .. }: &Fixture) {
    fixture.proxy(a).flag("--endpoint-health=eject");
    let dead = Spare::on(a, "dead");
    let services = [
        tcp_service("random"),
        scheduled(tcp_service("least"), "least-connections"),
        scheduled(tcp_service("hash"), "source-hash"),
        tcp_service("sticky").affinity(600),
        tcp_service("local").node_port().external_local(),
    ];
    let services = services.map(|it| fixture.deploy(it, endpoints(&[&a.one, &a.two, &dead])));
    let targets = services.each_ref().map(|it| it.cluster_targets()[0]);
    fixture.wait_for_sync();
    let crowd = Vec::from_iter(a.crowd().iter().map(|it| &**it));
    let choices =
        |target| Vec::from_iter(crowd.iter().map(|client| first_tries(client, target, 1).remove(0)));
    let before = [targets[2], targets[3]].map(choices);

    dead.silence();
    assert_eq!(connect_all(&crowd, &targets).len(), 2);
    await_suspects(fixture, services.len(), "silent", "all-clients");
    let living = BTreeSet::from([a.one.name(), a.two.name()].map(str::to_owned));
    for (client, target) in [
        (&*a.client, targets[0]),
        (&a.client, targets[1]),
        (&a.external_client, a.node_ports(&services[4])[0]),
    ] {
        assert_eq!(BTreeSet::from_iter(first_tries(client, target, 200)), living, "{target}");
    }
    // A hash may move a few other clients too.
    for ((target, before), most_moved) in
        [targets[2], targets[3]].into_iter().zip(before).zip([crowd.len() / 4, 0])
    {
        let after = choices(target);
        assert!(after.iter().all(|it| living.contains(it)) && choices(target) == after, "{after:?}");
        let moved = before.iter().zip(&after).filter(|(old, new)| *old != dead.name() && old != new).count();
        assert!(moved <= most_moved, "{before:?} became {after:?}");
    }
}

fn blocked_clients_eject_nothing_for_others(fixture @ &Fixture { a, b, .. }: &Fixture) {
    fixture.proxy(a).flag("--endpoint-health=eject");
    let [open, guarded] = ["open", "guarded"].map(|name| Spare::on(b, name));
    let (blocked, allowed) = ([&*a.client, &a.crowd()[0]], &a.bridged);
    let addresses = blocked.map(|it| it.ip(Family::V4).to_string()).join(", ");
    open.filter_input(&format!("ip saddr {{ {addresses} }} drop"));
    guarded.filter_input(&format!("ip saddr != {} drop", allowed.ip(Family::V4)));
    let deploy = |name, pods: &[&Pod]| {
        fixture.deploy(scheduled(tcp_service(name), "round-robin"), endpoints(pods)).cluster_targets()[0]
    };
    let [admits_node, blocks_node, one_client] = [
        deploy("open", &[&b.one, &open]),
        deploy("guarded", &[&a.one, &guarded]),
        deploy("mixed", &[&b.one, &guarded]),
    ];
    fixture.wait_for_sync();

    blocked.iter().for_each(|client| keep_trying(client, admits_node));
    eventually_eq("the clients' failures are seen", 4.0, || failures(fixture, "unanswered"));
    // That the node's own pod answers it proves nothing of a remote one.
    connect_all(&blocked, &[blocks_node]);
    await_suspects(fixture, 1, "silent-or-blocked", "some-clients");
    connect_all(&blocked[..1], &[one_client]);
    eventually("the second is judged", || {
        let all = suspects(fixture);
        (all.len() == 2 && all.iter().all(|it| it["ejectedFor"] == "some-clients")).then_some(()).ok_or(all)
    });
    fixture.wait_for_sync();
    for (target, pods) in
        [(admits_node, [&b.one, &open]), (blocks_node, [&a.one, &guarded]), (one_client, [&b.one, &guarded])]
    {
        assert_eq!(tally(first_tries(allowed, target, 4)), each(&pods, 2), "{target}");
    }
    assert_eq!(tally(first_tries(blocked[0], one_client, 4)), each(&[&b.one], 4));
}

fn at_most_half_of_the_endpoints_are_ejected(fixture @ &Fixture { a, b, .. }: &Fixture) {
    fixture.proxy(a).flag("--endpoint-health=eject");
    let dead = ["first", "second"].map(|name| Spare::on(b, name));
    let web = fixture
        .deploy(scheduled(tcp_service("web"), "round-robin"), endpoints(&[&b.one, &dead[0], &dead[1]]));
    let lone = fixture.deploy(tcp_service("lone"), [dead[0].endpoint()]);
    let targets = [&web, &lone].map(|it| it.cluster_targets()[0]);
    fixture.wait_for_sync();
    dead.iter().for_each(Spare::silence);
    [&a.client, &a.bridged]
        .iter()
        .for_each(|client| targets.iter().for_each(|target| keep_trying(client, *target)));
    let expected = [["default/lone", "nobody"], ["default/web", "all-clients"], ["default/web", "nobody"]];
    eventually_eq("one endpoint is ejected", expected.map(|it| json!(it).to_string()), || {
        let mut all = Vec::from_iter(
            suspects(fixture).iter().map(|it| json!([it["service"], it["ejectedFor"]]).to_string()),
        );
        all.sort();
        all
    });
    fixture.wait_for_sync();
    let seen = tally(first_tries(&a.node, targets[0], 4));
    assert_eq!([seen["nobody"], seen[b.one.name()]], [2, 2]);
}

fn an_ejection_ends_by_itself_when_the_proxy_dies(fixture @ &Fixture { a, b, .. }: &Fixture) {
    fixture.proxy(a).flag("--endpoint-health=eject");
    let dead = Spare::on(b, "dead");
    let web = fixture.deploy(scheduled(tcp_service("web"), "round-robin"), endpoints(&[&a.one, &dead]));
    let target = web.cluster_targets()[0];
    fixture.wait_for_sync();
    dead.silence();
    connect_all(&[&a.client], &[target]);
    await_suspects(fixture, 1, "silent-or-blocked", "some-clients");
    let seconds_left = || {
        let lease: Value =
            serde_json::from_str(&a.node.exec("nft", &["--json", "list set ip nodegate ejection-lease"]))
                .expect("JSON");
        lease["nftables"][1]["set"]["elem"][0]["elem"]["expires"].as_u64().expect("the lease lasts")
    };
    let mut last = seconds_left();
    eventually("the lease is renewed", || {
        (std::mem::replace(&mut last, seconds_left()) < last).then_some(()).ok_or(last)
    });

    fixture.proxy(a).kill();
    dead.exec("nft", &["flush ruleset"]);
    assert_eq!(tally(first_tries(&a.client, target, 4)), each(&[&a.one], 4));
    eventually_eq("the endpoint is used again", dead.name().to_owned(), || backend(&a.client, target));
    fixture.proxy(a).start().wait_until_synced();
    assert!(!a.node.exec("nft", &["list ruleset"]).contains("ejection"));
}
