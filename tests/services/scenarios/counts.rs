//! `nodegate_service_connections_total`: known numbers of connections give exactly those counts.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use serde_json::{Value, json};
use testbed::{Endpoint, Failure, Family, Host, Object, Proxy, Service, Target, eventually_eq};

use crate::harness::spread::scheduled;
use crate::harness::{BALANCER, EXTERNAL_IP, Fixture, TARGET_PORT, dual_stack, exposed};

scenarios![
    a_total_outlasts_changes_repairs_and_restarts,
    a_reused_address_starts_afresh,
    each_outcome_is_counted_once_in_nftables_mode,
    each_outcome_is_counted_once_in_iptables_mode,
    series_past_the_limit_are_summed_and_the_switch_removes_all,
    a_full_set_changes_no_verdict,
];
pub const NEEDING_SCTP: &[super::Scenario] =
    &[(concat!(module_path!(), "::sctp_is_counted"), sctp_is_counted)];

/// The series of node `a`, by `SERVICE OUTCOME`, apart from those of the fixture's marker.
fn counts(fixture: &Fixture) -> BTreeMap<String, usize> {
    let series = fixture.proxy(fixture.a).metrics().series("nodegate_service_connections_total");
    let entry = |(labels, value): (String, f64)| {
        let values = Vec::from_iter(labels.split('"'));
        (values[3] != "marker").then(|| (format!("{} {}", values[3], values[1]), value as usize))
    };
    series.into_iter().filter_map(entry).collect()
}

#[track_caller]
fn await_counts(fixture: &Fixture, expected: &[(&str, usize)]) {
    let expected = BTreeMap::from_iter(expected.iter().map(|(series, count)| (series.to_string(), *count)));
    eventually_eq("the proxy has counted them", expected, || counts(fixture));
}

/// Sends one first packet from each client to each target, and returns how many that were.
#[track_caller]
fn send(clients: &[&Host], targets: &[Target], expected: Result<(), Failure>) -> usize {
    for (client, target) in
        clients.iter().flat_map(|client| targets.iter().map(move |target| (client, target)))
    {
        assert_eq!(client.probe_once(*target).map(drop), expected, "{} to {target}", client.name());
    }
    clients.len() * targets.len()
}

fn each_outcome_is_counted_once_in_nftables_mode(fixture: &Fixture) {
    count_each_outcome(fixture);
}

fn each_outcome_is_counted_once_in_iptables_mode(fixture: &Fixture) {
    fixture.configure("mode", "iptables");
    count_each_outcome(fixture);
}

/// Every Service has both families, TCP and UDP.
fn count_each_outcome(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let (both, remote) = ([a.one.endpoint(), b.one.endpoint(), a.node.endpoint()], [b.one.endpoint()]);
    let web = fixture.deploy(dual_stack("web").external_ips(*EXTERNAL_IP).node_port(), &both);
    let sticky = fixture.deploy(dual_stack("sticky").affinity(60), &both);
    let hashed = fixture.deploy(scheduled(dual_stack("hashed"), "source-hash"), &both);
    let empty = fixture.deploy(dual_stack("empty").node_port(), [] as [Endpoint; 0]);
    let inside = fixture.deploy(dual_stack("inside").internal_local(), &remote);
    let outside = fixture.deploy(dual_stack("outside").node_port().external_local(), &remote);
    let guarded = dual_stack("guarded").load_balancer(*BALANCER).source_ranges(a.node.pod_cidrs());
    let guarded = fixture.deploy(guarded, &both);
    fixture.deploy(dual_stack("idle"), &both);
    fixture.wait_for_sync();
    assert_eq!(counts(fixture), BTreeMap::new());

    let (all, pod, external): (_, &[&Host], _) = (&a.clients(), &[&a.client], &[&a.external_client]);
    let (refused, dropped) = (Err(Failure::Refused), Err(Failure::Dropped));
    let of_web = [web.cluster_targets(), a.node_ports(&web), web.targets(*EXTERNAL_IP)].concat();
    // The kernel limits the ICMP errors for one client, so each gets few UDP datagrams refused.
    let of_empty = send(pod, &empty.cluster_targets(), refused)
        + send(&[&a.node], &[empty.cluster_targets(), a.node_ports(&empty)].concat(), refused)
        + send(external, &a.node_ports(&empty), refused);
    let mut flow = a.client.open(Target::udp(sticky.cluster_ip(Family::V4), 80)).expect("open a flow");
    (0..5).for_each(|_| drop(flow.ask().expect("it is answered")));
    let expected = [
        ("web forwarded", send(all, &of_web, Ok(())) + send(&[&a.bridged], &of_web, Ok(()))),
        ("sticky forwarded", send(all, &sticky.cluster_targets(), Ok(())) + 1),
        ("hashed forwarded", send(all, &hashed.cluster_targets(), Ok(()))),
        ("empty no_endpoints", of_empty),
        ("inside no_local_endpoints", send(all, &inside.cluster_targets(), dropped)),
        ("outside no_local_endpoints", send(external, &a.node_ports(&outside), dropped)),
        ("outside forwarded", send(pod, &a.node_ports(&outside), Ok(()))),
        ("guarded source_not_allowed", send(external, &guarded.targets(*BALANCER), dropped)),
        ("guarded forwarded", send(pod, &guarded.targets(*BALANCER), Ok(()))),
    ];
    await_counts(fixture, &expected);
}

fn sctp_is_counted(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let service = |name| Service::new(name).families(&Family::BOTH).sctp("sctp", 80);
    let _server = b.one.serve_at(b.one.ips().into_iter().map(|ip| Target::sctp(ip, TARGET_PORT)));
    let web = fixture.deploy(service("web"), [b.one.endpoint()]);
    let empty = fixture.deploy(service("empty"), [] as [Endpoint; 0]);
    fixture.wait_for_sync();
    web.cluster_targets().iter().for_each(|it| drop(a.client.probe(*it).expect("it is answered")));
    empty.cluster_targets().iter().for_each(|it| assert!(a.client.probe_once(*it).is_err()));
    await_counts(fixture, &[("web forwarded", 2), ("empty no_endpoints", 2)]);
}

fn a_total_outlasts_changes_repairs_and_restarts(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(exposed(dual_stack("web")), [a.one.endpoint()]);
    let sent = std::cell::Cell::new(0);
    let connect = |targets: &[Target]| sent.set(sent.get() + send(&[&a.client], targets, Ok(())));
    let connect_after_sync = |targets: &[Target]| {
        fixture.wait_for_sync();
        connect(targets);
    };
    let await_total = || await_counts(fixture, &[("web forwarded", sent.get())]);
    connect_after_sync(&a.frontends(&web));

    // The external addresses go before their counts have been read.
    fixture.set_endpoints(&web, [a.two.endpoint(), b.one.endpoint()]);
    fixture.apply(dual_stack("web").node_port());
    connect_after_sync(&web.cluster_targets());
    await_total();
    let saved = a.node.exec("nft", &["list ruleset"]);

    let repair = |command: &str| {
        let before = fixture.proxy(a).metric("nodegate_repairs_total");
        a.node.exec("nft", &[command]);
        eventually_eq("the proxy repairs it", true, || {
            fixture.proxy(a).metric("nodegate_repairs_total") > before
        });
    };
    repair(&format!(
        "delete element ip nodegate address-served {{ {} . tcp . 80 }}",
        web.cluster_ip(Family::V4)
    ));
    connect_after_sync(&web.cluster_targets());
    await_total();
    // The new counters pass the old ones before they are read.
    repair("flush ruleset");
    (0..4).for_each(|_| connect_after_sync(&web.cluster_targets()));
    await_total();

    fixture.proxy(a).kill();
    connect(&web.cluster_targets());
    fixture.proxy(a).start().wait_until_synced();
    await_total();

    // A firewall's reload brings back old counters.
    let file = tempfile::NamedTempFile::new().expect("make a file");
    std::fs::write(&file, format!("flush ruleset\n{saved}")).expect("write a file");
    repair(&format!("include {:?}", file.path()));
    fixture.wait_for_sync();
    let witness = fixture.deploy(dual_stack("witness"), [a.one.endpoint()]);
    fixture.wait_for_sync();
    let witnessed = send(&[&a.client], &witness.cluster_targets(), Ok(()));
    await_counts(fixture, &[("web forwarded", sent.get()), ("witness forwarded", witnessed)]);
}

fn a_reused_address_starts_afresh(fixture @ &Fixture { a, .. }: &Fixture) {
    let deploy = |name| fixture.deploy(dual_stack(name).external_ips(*EXTERNAL_IP), [a.one.endpoint()]);
    let first = deploy("first");
    let connect = |times: usize| {
        fixture.wait_for_sync();
        (0..times).map(|_| send(&[&a.client], &first.targets(*EXTERNAL_IP), Ok(()))).sum()
    };
    await_counts(fixture, &[("first forwarded", connect(3))]);
    // The second waits for the address, and so gets it in the transaction that removes the first.
    let second = deploy("second");
    connect(1);
    fixture.delete(&first);
    let of_second = connect(2);
    await_counts(fixture, &[("second forwarded", of_second)]);

    fixture.proxy(a).kill();
    fixture.apply(dual_stack("second").spec(json!({"clusterIPs": second.json()["spec"]["clusterIPs"]})));
    deploy("third");
    fixture.proxy(a).start().wait_until_synced();
    await_counts(fixture, &[("second forwarded", of_second), ("third forwarded", connect(1))]);
}

fn series_past_the_limit_are_summed_and_the_switch_removes_all(fixture @ &Fixture { a, .. }: &Fixture) {
    let [first, second] =
        ["first", "second"].map(|name| fixture.deploy(dual_stack(name), [a.one.endpoint()]));
    fixture.wait_for_sync();
    let connect = |service: &Service| send(&[&a.client], &service.cluster_targets(), Ok(()));
    // The busiest gets the one series, unless the marker has had a failure.
    fixture.delete(&Service::new("marker"));
    let of_first = (0..10).map(|_| connect(&first)).sum();
    fixture.proxy(a).flag("--max-connection-series=1").restart();
    await_counts(fixture, &[("first forwarded", of_first)]);
    await_counts(
        fixture,
        &[("first forwarded", of_first + connect(&first)), ("_other forwarded", connect(&second))],
    );

    fixture.proxy(a).flag("--no-connection-counts").restart();
    connect(&first);
    eventually_eq("no counter is left", false, || {
        let rules = a.node.exec("nft", &["list ruleset"]);
        rules.contains("add @address-count") || rules.contains(". 80 counter packets")
    });
    assert_eq!(counts(fixture), BTreeMap::new());
    let page = fixture.proxy(a).get(Proxy::METRICS_PORT, "/traffic").expect("the proxy answers");
    assert_eq!((page.status, page.body.trim()), (503, "the proxy runs with --no-connection-counts"));
    assert_eq!(fixture.proxy(a).get(Proxy::HEALTH_PORT, "/traffic").expect("the proxy answers").status, 404);
}

fn a_full_set_changes_no_verdict(fixture @ &Fixture { a, b, .. }: &Fixture) {
    let web = fixture.deploy(dual_stack("web"), [a.one.endpoint()]);
    let empty = fixture.deploy(dual_stack("empty"), [] as [Endpoint; 0]);
    let inside = fixture.deploy(dual_stack("inside").internal_local(), [b.one.endpoint()]);
    let guarded = dual_stack("guarded").load_balancer(*BALANCER).source_ranges(b.node.pod_cidrs());
    let guarded = fixture.deploy(guarded, [a.one.endpoint()]);
    fixture.wait_for_sync();
    // The proxy would delete counters that belong to no Service.
    fixture.proxy(a).kill();
    let (filler, file) =
        (Ipv4Addr::new(198, 51, 100, 250), tempfile::NamedTempFile::new().expect("make a file"));
    let elements = Vec::from_iter((1..=u16::MAX).map(|port| format!("{filler} . udp . {port}"))).join(",");
    for outcome in ["forwarded", "no-endpoints", "no-local-endpoints", "source-not-allowed"] {
        let set = format!("ip nodegate address-count-{outcome}");
        a.node.exec("nft", &[&format!("flush set {set}")]);
        std::fs::write(&file, format!("add element {set} {{ {elements} }}")).expect("write a file");
        a.node.exec("nft", &[&format!("include {:?}", file.path())]);
    }
    let ipv4 = |service: &Service| service.targets([service.cluster_ip(Family::V4)]);
    send(&[&a.client], &ipv4(&web), Ok(()));
    send(&[&a.client], &ipv4(&empty), Err(Failure::Refused));
    send(&[&a.client], &ipv4(&inside), Err(Failure::Dropped));
    send(&[&a.client], &guarded.targets([BALANCER.v4]), Err(Failure::Dropped));
    let listed: Value = serde_json::from_str(
        &a.node.exec("nft", &["--json", "list set ip nodegate address-count-forwarded"]),
    )
    .expect("nft prints JSON");
    assert!(!listed.to_string().contains("packets"), "the set had room");
    a.node.exec("nft", &["flush ruleset"]);
    fixture.proxy(a).start().wait_until_synced();
}
