//! The behaviour that differs between kube-proxy's modes.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use rustix::net::{AddressFamily, SendFlags, SocketType, ipproto};
use testbed::{Failure, Family, Host, Proxy, Target};

use crate::fixture::{Fixture, await_backend, with_fixture};

const LOCALHOST: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

fn node_port(fixture: &Fixture, address: IpAddr) -> Target {
    fixture.web.node_port_targets([address])[0]
}

#[test]
fn nftables_mode_has_its_own_section_and_node_ports_only_on_the_primary_address() {
    check_mode("nftables", "nftables", false, false);
}

#[test]
fn ipvs_mode_uses_the_iptables_section_and_has_no_node_ports_on_localhost() {
    check_mode("ipvs", "iptables", true, false);
}

#[test]
fn the_default_mode_has_node_ports_on_every_address() {
    check_mode("", "iptables", true, true);
}

/// Checks which section of the configuration `mode` reads, and on which addresses its NodePorts answer.
fn check_mode(mode: &str, section: &str, on_secondary: bool, on_localhost: bool) {
    with_fixture(|fixture| {
        let mut proxy = fixture.nodegate();
        proxy.set("mode", mode).set(&format!("{section}.masqueradeAll"), true).set("ipvs.scheduler", "dh");
        proxy.flag("--metrics-bind-address=203.0.113.1:1").start().wait_until_synced();
        let answers = |client: &Host, address| client.probe(node_port(fixture, address)).map(|it| it.backend);
        let expected = |is_served| if is_served { Ok("first".to_owned()) } else { Err(Failure::Refused) };
        for family in Family::BOTH {
            assert_eq!(answers(&fixture.client, fixture.node.ip(family)), expected(true), "{mode:?}");
            assert_eq!(
                answers(&fixture.client, fixture.node.router_ips()[family]),
                expected(on_secondary),
                "{mode:?}"
            );
        }
        assert_eq!(answers(&fixture.node, LOCALHOST), expected(on_localhost), "{mode:?}");
        let source = fixture.client.probe(fixture.web.cluster_targets()[0]).unwrap().source;
        assert_eq!(source, fixture.node.router_ips().v4, "{mode:?} masquerades all");

        let log = proxy.daemon().log();
        let ignored: Vec<_> = log.lines().filter(|line| line.contains("--metrics-bind-address")).collect();
        assert!(ignored.len() == 1 && ignored[0].contains("metricsBindAddress"), "{log}");
        assert_eq!(ignored[0].contains("ipvs.scheduler"), mode == "ipvs", "{log}");
        assert_eq!(proxy.get(Proxy::METRICS_PORT, "/proxyMode").unwrap().body, "nftables");
    });
}

#[test]
fn node_ports_on_localhost_do_not_open_loopback_to_neighbours() {
    with_fixture(|fixture| {
        // Make the neighbour route 127.0.0.2 through the node.
        let (neighbour, private) = (&fixture.client, IpAddr::from([127, 0, 0, 2]));
        neighbour.namespace().set_sysctl("ipv4/conf/all/route_localnet", "1").unwrap();
        neighbour.exec("ip", &["address", "delete", "127.0.0.1/8", "dev", "lo"]);
        let _listener = fixture.node.serve_at([Target::tcp(private, 9000)]);

        let mut proxy = fixture.started();
        await_backend(&fixture.node, node_port(fixture, LOCALHOST), "first");
        await_backend(&fixture.node, Target::tcp(private, 9000), fixture.node.name());
        for target in [Target::tcp(private, 9000), node_port(fixture, private)] {
            assert_eq!(neighbour.probe_once(target), Err(Failure::Dropped));
        }

        // The control: without the guard chain, the same connection succeeds.
        proxy.stop();
        fixture.node.exec("nft", &["flush chain ip nodegate loopback-guard"]);
        await_backend(neighbour, Target::tcp(private, 9000), fixture.node.name());
        // `--cleanup` removes the guard, so it must also turn `route_localnet` off.
        assert!(proxy.flag("--cleanup").start().daemon().wait_for_exit().success());
        assert_eq!(neighbour.probe_once(Target::tcp(private, 9000)), Err(Failure::Dropped));
        assert_eq!(fixture.ruleset(), "");
    });
}

#[test]
fn in_iptables_mode_only_invalid_packets_to_a_service_are_dropped() {
    only_invalid_packets_to_a_service_are_dropped("iptables");
}

#[test]
fn in_nftables_mode_only_invalid_packets_to_a_service_are_dropped() {
    only_invalid_packets_to_a_service_are_dropped("nftables");
}

fn only_invalid_packets_to_a_service_are_dropped(mode: &str) {
    with_fixture(|fixture| {
        let count = "add table ip count; add chain ip count in { type filter hook prerouting priority 0; }; \
                     flush chain ip count in; add rule ip count in tcp sport 12345 tcp flags & (fin|syn) == fin|syn counter";
        // What the node does not translate goes to the gateway.
        let receivers = [
            (&*fixture.servers[0], fixture.servers[0].ip(Family::V4), 1),
            (fixture.cluster.gateway(), fixture.web.cluster_ip(Family::V4), 0),
        ];

        let mut proxy = fixture.nodegate();
        proxy.set("mode", mode).start().wait_until_synced();
        // Conntrack finds a segment with both SYN and FIN invalid.
        let segment = [0x30, 0x39, 0, 80, 0, 0, 0, 1, 0, 0, 0, 0, 0x50, 0x03, 0x10, 0, 0, 0, 0, 0];
        let open = || rustix::net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::TCP));
        let socket = fixture.client.run(open).unwrap();
        for (receiver, destination, packets) in receivers {
            receiver.exec("nft", &[count]);
            let _echo = receiver.serve(7);
            let round_trip =
                || await_backend(&fixture.client, Target::tcp(receiver.ip(Family::V4), 7), receiver.name());
            round_trip();
            rustix::net::sendto(&socket, &segment, SendFlags::empty(), &SocketAddr::new(destination, 0))
                .unwrap();
            // A later connection on the same path has succeeded, so the segment has either arrived or been
            // dropped.
            round_trip();
            let counted = receiver.exec("nft", &["list table ip count"]);
            assert!(counted.contains(&format!("packets {packets} ")), "{mode} mode: {counted}");
        }
    });
}
