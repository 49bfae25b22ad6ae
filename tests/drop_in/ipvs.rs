//! Leaving kube-proxy's IPVS mode. The ignored tests run the real one, and need a kernel with IPVS: see
//! `scripts/test-kernels`. In the others a bridge stands in for `kube-ipvs0`.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use testbed::{
    Failure, Family, Host, Iptables, Program, Proxy, Service, Target, Traffic, eventually, eventually_eq,
    eventually_within, ranges,
};

use crate::fixture::{BINARY, Fixture, TARGET_PORT, await_backend, with_fixture};

const DONE: &str = "Nothing is left of kube-proxy's IPVS mode";
/// IPVS remembers a closed connection for two minutes.
const TIME_WAIT: Duration = Duration::from_secs(200);

fn add_stand_in(fixture: &Fixture, addresses: impl IntoIterator<Item = IpAddr>) {
    fixture.node.namespace().add_bridge("kube-ipvs0").unwrap();
    addresses
        .into_iter()
        .for_each(|it| fixture.node.namespace().add_address("kube-ipvs0", it.into()).unwrap());
}

fn has_link(fixture: &Fixture) -> bool {
    fixture.node.exec("ip", &["link"]).contains("kube-ipvs0")
}

/// The addresses that nodegate keeps local.
fn routes(fixture: &Fixture) -> Vec<IpAddr> {
    let list = |family| fixture.node.exec("ip", &[family, "route", "show", "table", "local", "proto", "110"]);
    ["-4", "-6"].map(list).concat().lines().map(|it| it.split(' ').nth(1).unwrap().parse().unwrap()).collect()
}

fn nodegate(fixture: &Fixture) -> Proxy {
    let mut proxy = fixture.nodegate();
    proxy.set("mode", "ipvs").set("clusterCIDR", "").start().wait_until_synced();
    proxy
}

/// A Service with an externalIP on the LAN, and a target at that address.
fn on_the_lan(fixture: &Fixture) -> (Service, Target) {
    let address = ranges::LAN.nth(250).v4;
    let service = fixture.cluster.api().create(Service::new("lan").tcp("http", 80).external_ips([address]));
    fixture.set_endpoints(&service, &fixture.servers[..1]);
    (service, Target::tcp(address, 80))
}

fn reach_after_new_arp(neighbour: &Host, target: Target) {
    neighbour.exec("ip", &["neighbour", "flush", "all"]);
    await_backend(neighbour, target, "first");
}

/// What `install` learns of the addresses that rely on IPVS mode.
fn survey(fixture: &Fixture) -> serde_json::Value {
    let report = fixture.node.exec(BINARY, &["on-node", "survey"]);
    serde_json::from_str::<serde_json::Value>(&report).unwrap()["ipvsReliance"].take()
}

#[test]
fn an_address_stays_local_while_a_socket_of_the_node_has_it_as_its_source() {
    with_fixture(|fixture| {
        let targets = fixture.web.cluster_targets();
        let mut earlier = nodegate(fixture);
        earlier.stop();
        add_stand_in(fixture, fixture.web.cluster_ips());
        // Bound to the ClusterIPs, as the node's own connections are while those are on a link.
        let bind = |ip| {
            eventually("the address is usable", || fixture.node.run(|| std::net::UdpSocket::bind((ip, 0))))
        };
        let mut sockets = Vec::from_iter(fixture.web.cluster_ips().into_iter().map(bind));
        let mut proxy = nodegate(fixture);
        let traffic = Traffic::start(&fixture.node, targets.clone());
        proxy.daemon().wait_for_log("Sockets of this node still use IPVS's");
        assert_eq!((routes(fixture), has_link(fixture)), (fixture.web.cluster_ips(), true));
        for (target, own) in targets.into_iter().zip(fixture.node.ips()) {
            assert_eq!(fixture.node.probe(target).unwrap().source, own);
        }

        // Another process goes on where this one stopped.
        proxy.restart();
        sockets.pop();
        eventually_eq("one address is released", [fixture.web.cluster_ip(Family::V4)], || routes(fixture));
        sockets.pop();
        proxy.daemon().wait_for_log(DONE);
        assert_eq!((routes(fixture), has_link(fixture)), (Vec::new(), false));
        traffic.let_run(20);
        assert_eq!(traffic.stop().failures, []);
    });
}

#[test]
fn the_node_goes_on_answering_arp_for_a_service_on_the_lan_and_warns() {
    with_fixture(|fixture| {
        let ((_, target), unused) = (on_the_lan(fixture), ranges::LAN.nth(251).v4);
        let address = ranges::LAN.nth(250).v4;
        add_stand_in(fixture, [address, unused, fixture.node.ip(Family::V4), ranges::EXTERNAL.nth(1).v4]);
        assert_eq!(survey(fixture)["arp"], serde_json::json!([address, unused]));
        let mut proxy = nodegate(fixture);
        let note = fixture.await_event("AddressReliesOnIpvs")["note"].to_string();
        assert!(note.contains(&format!("answers ARP for {address} only")), "{note}");
        assert_eq!(routes(fixture), [address]);
        reach_after_new_arp(&fixture.cluster.add_host("neighbour"), target);

        fixture.node.run(|| std::fs::write("/proc/sys/net/ipv4/conf/all/arp_ignore", "1")).unwrap();
        assert_eq!(survey(fixture)["arp"], serde_json::json!([]));
        proxy.daemon().wait_for_log(DONE);
    });
}

#[test]
fn a_node_without_a_default_route_keeps_its_way_to_the_services_and_warns() {
    with_fixture(|fixture| {
        let (address, target) = (fixture.web.cluster_ip(Family::V4), fixture.web.cluster_targets()[0]);
        add_stand_in(fixture, [address]);
        assert!(survey(fixture)["unrouted"].is_null());
        let default = fixture.node.exec("ip", &["route", "show", "default"]);
        fixture.node.exec("ip", &["route", "delete", "default"]);
        assert_eq!(survey(fixture)["unrouted"], address.to_string());
        let mut proxy = nodegate(fixture);
        let note = fixture.await_event("AddressReliesOnIpvs")["note"].to_string();
        assert!(note.contains(&format!("has a route to {address} only")), "{note}");
        assert_eq!(fixture.node.probe(target).unwrap().backend, "first");

        fixture
            .node
            .exec("ip", &Vec::from_iter(["route", "add"].into_iter().chain(default.split_whitespace())));
        proxy.daemon().wait_for_log(DONE);
    });
}

#[test]
fn the_routes_go_with_a_clean_up_and_with_the_link() {
    with_fixture(|fixture| {
        on_the_lan(fixture);
        let leave_a_route = || {
            add_stand_in(fixture, [ranges::LAN.nth(250).v4]);
            let mut proxy = nodegate(fixture);
            eventually_eq("the address has a route", 1, || routes(fixture).len());
            proxy.stop();
            proxy
        };
        assert!(leave_a_route().flag("--cleanup").start().daemon().wait_for_exit().success());
        assert_eq!((routes(fixture), has_link(fixture)), (Vec::new(), false));

        let mut proxy = leave_a_route();
        fixture.node.exec("ip", &["link", "delete", "kube-ipvs0"]);
        proxy.start().daemon().wait_for_log(DONE);
        assert_eq!(routes(fixture).len(), 0);
    });
}

fn real_ipvs(fixture: &Fixture, back_end: Iptables) -> Proxy {
    let mut proxy = fixture.cluster.proxy(&fixture.node, Program::KubeProxy);
    proxy.set("mode", "ipvs").set("ipvs.udpTimeout", "20s").iptables(back_end).start().wait_until_synced();
    fixture.await_answer(&fixture.web, "first");
    proxy
}

fn virtual_servers(fixture: &Fixture) -> Vec<String> {
    let saved = fixture.node.exec("ipvsadm", &["--save", "--numeric"]);
    let servers = saved.lines().filter_map(|it| it.strip_prefix("-A ")?.split(' ').nth(1));
    BTreeSet::from_iter(servers).into_iter().map(str::to_owned).collect()
}

/// Whatever is left, apart from the virtual servers.
fn other_leftovers(fixture: &Fixture, back_end: Iptables) -> (bool, Vec<IpAddr>, String, bool) {
    let has_chains = back_end.save(&fixture.node).contains("KUBE-IPVS");
    (has_link(fixture), routes(fixture), fixture.node.exec("ipset", &["list", "-name"]), has_chains)
}

fn swap(fixture @ Fixture { cluster, node, client, .. }: &Fixture, back_end: Iptables, mode: &str) {
    let balancer = ranges::EXTERNAL.nth(1);
    let service = Service::new("both").tcp("tcp", 80).udp("udp", 80).families(&Family::BOTH);
    let both = cluster.api().create(service.load_balancer(balancer));
    fixture.set_endpoints(&both, &fixture.servers);
    let (lan, on_lan) = on_the_lan(fixture);
    let (outsider, neighbour) =
        (cluster.add_external_client("outsider", node), cluster.add_host("neighbour"));
    let _nodes_own_server = node.serve_at([Target::tcp(IpAddr::from([0; 4]), TARGET_PORT)]);
    let mut old = real_ipvs(fixture, back_end);
    reach_after_new_arp(&neighbour, on_lan);
    // This stays open to the end, and must not keep the server of a deleted Service.
    let _flow = neighbour.open(on_lan).unwrap();

    let external = [both.targets(balancer), both.node_port_targets(node.ips())].concat();
    let paths: [(&Host, Vec<Target>); 4] = [
        (client, both.cluster_targets()),
        (node, both.cluster_targets()),
        (&fixture.servers[0], both.cluster_targets()),
        (&outsider, external),
    ];
    let mut flows = Vec::new();
    for (client, targets) in &paths {
        for target in targets {
            let mut flow = client.open(*target).unwrap();
            flows.push((flow.ask().unwrap(), flow, *target));
        }
    }
    let mut assert_flows_go_on = || {
        flows
            .iter_mut()
            .for_each(|(first, flow, target)| assert_eq!(flow.ask().as_ref(), Ok(&*first), "{target}"))
    };
    let traffic = paths.map(|(client, targets)| Traffic::start(client, targets));
    traffic.iter().for_each(|it| it.let_run(8));
    old.stop();
    // These stand for kube-vip's load balancer, a standby keepalived, an excluded server and kube-router's policies.
    let node_port = both.node_port_targets([ranges::EXTERNAL.nth(9).v4])[0].address.to_string();
    let excluded = format!("{}:80", fixture.web.cluster_ip(Family::V4));
    let mut foreign = [format!("{}:6443", node.ip(Family::V4)), node_port, excluded];
    foreign[..2].iter().for_each(|it| _ = node.exec("ipvsadm", &["--add-service", "--tcp-service", it]));
    foreign.sort();
    node.exec("ipset", &["create", "KUBE-SRC-OTHER", "hash:ip"]);

    let mut new = fixture.nodegate();
    new.set("mode", mode)
        .set("ipvs.excludeCIDRs", [format!("{}/32", fixture.web.cluster_ip(Family::V4))])
        .start();
    eventually_within(TIME_WAIT, "the idle virtual servers are gone", || {
        assert_flows_go_on();
        new.daemon().lines_with("IPVS still has connections").pop().ok_or("no word")
    });
    let (idle, busy) = (fixture.web.cluster_ip(Family::V4), both.cluster_ip(Family::V4));
    assert!(virtual_servers(fixture).contains(&format!("{busy}:80")) && routes(fixture).contains(&busy));
    assert_flows_go_on();
    assert_eq!(outsider.probe(Target::tcp(balancer.v4, TARGET_PORT)), Err(Failure::Refused));
    reach_after_new_arp(&neighbour, on_lan);
    cluster.api().delete(&lan);
    // A floating address arrives, at which the node has a server of its own.
    node.namespace().add_address("lo", balancer.v4.into()).unwrap();
    eventually("the node's port is open there", || {
        assert_flows_go_on();
        outsider.probe(Target::tcp(balancer.v4, TARGET_PORT))
    });
    eventually_within(TIME_WAIT, "an idle address is released", || {
        assert_flows_go_on();
        Some(routes(fixture)).filter(|it| !it.contains(&idle)).ok_or("still local")
    });

    drop(flows);
    eventually_within(TIME_WAIT, "all is removed", || new.daemon().lines_with(DONE).pop().ok_or("no word"));
    assert_eq!(virtual_servers(fixture), foreign);
    assert_eq!(other_leftovers(fixture, back_end), (false, Vec::new(), "KUBE-SRC-OTHER\n".to_owned(), false));
    for traffic in traffic {
        traffic.let_run(8);
        assert_eq!(traffic.stop().failures, []);
    }
}

#[test]
#[ignore = "needs a kernel with IPVS"]
fn real_swap_breaks_no_connection_and_leaves_nothing() {
    with_fixture(|fixture| swap(fixture, Iptables::Nft, "ipvs"));
}

#[test]
#[ignore = "needs a kernel with IPVS"]
fn real_swap_from_iptables_legacy_to_nftables_mode() {
    with_fixture(|fixture| swap(fixture, Iptables::Legacy, "nftables"));
}

#[test]
#[ignore = "needs a kernel with IPVS"]
fn real_return_to_kube_proxy_and_clean_up() {
    with_fixture(|fixture| {
        let mut old = real_ipvs(fixture, Iptables::Nft);
        let mut flow = fixture.client.open(fixture.web.cluster_targets()[0]).unwrap();
        let traffic = Traffic::start(&fixture.client, fixture.web.cluster_targets());
        old.stop();
        let mut new = fixture.nodegate();
        new.set("mode", "ipvs").start();
        eventually_within(TIME_WAIT, "the removal begins", || {
            new.daemon().lines_with("IPVS still has").pop().ok_or("no word")
        });
        new.stop();
        old.start().wait_until_synced();
        assert!(new.flag("--cleanup").start().daemon().wait_for_exit().success());
        assert_eq!((routes(fixture), flow.ask().unwrap().backend), (Vec::new(), "first".to_owned()));
        traffic.let_run(8);
        assert_eq!(traffic.stop().failures, []);

        old.stop();
        assert!(new.start().daemon().wait_for_exit().success());
        assert_eq!(virtual_servers(fixture), [""; 0]);
        assert_eq!(other_leftovers(fixture, Iptables::Nft), (false, Vec::new(), String::new(), false));
    });
}
