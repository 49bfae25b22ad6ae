//! What the users of each of kube-proxy's modes see.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use rustix::net::{AddressFamily, SendFlags, SocketType, ipproto};
use testbed::{Failure, Family, Host, Proxy, Target};

use crate::site::{Site, await_backend, on_site};

const LOCALHOST: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

fn node_port(site: &Site, address: IpAddr) -> Target {
    site.web.node_port_targets([address])[0]
}

#[test]
fn each_mode_keeps_its_node_port_addresses_and_its_section_of_settings() {
    on_site(|site| {
        for (mode, section, on_secondary, on_localhost) in [
            ("nftables", "nftables", false, false),
            ("ipvs", "iptables", true, false),
            ("", "iptables", true, true),
        ] {
            let mut proxy = site.nodegate();
            proxy
                .set("mode", mode)
                .set(&format!("{section}.masqueradeAll"), true)
                .set("ipvs.scheduler", "lc");
            proxy.flag("--metrics-bind-address=203.0.113.1:1").start().wait_until_synced();
            let answers =
                |client: &Host, address| client.probe(node_port(site, address)).map(|it| it.backend);
            let expected = |is_served| if is_served { Ok("first".to_owned()) } else { Err(Failure::Refused) };
            for family in Family::BOTH {
                assert_eq!(answers(&site.client, site.node.ip(family)), expected(true), "{mode:?}");
                assert_eq!(
                    answers(&site.client, site.node.router_ips()[family]),
                    expected(on_secondary),
                    "{mode:?}"
                );
            }
            assert_eq!(answers(&site.node, LOCALHOST), expected(on_localhost), "{mode:?}");
            let source = site.client.probe(site.web.cluster_targets()[0]).unwrap().source;
            assert_eq!(source, site.node.router_ips().v4, "{mode:?} masquerades all");

            let log = proxy.daemon().log();
            let ignored: Vec<_> =
                log.lines().filter(|line| line.contains("--metrics-bind-address")).collect();
            assert!(ignored.len() == 1 && ignored[0].contains("metricsBindAddress"), "{log}");
            assert_eq!(ignored[0].contains("ipvs.scheduler"), mode == "ipvs", "{log}");
            assert_eq!(proxy.get(Proxy::METRICS_PORT, "/proxyMode").unwrap().body, "nftables");
        }
    });
}

#[test]
fn node_ports_on_localhost_do_not_open_loopback_to_neighbours() {
    on_site(|site| {
        // The neighbour takes 127.0.0.2 to be behind the node.
        let (neighbour, private) = (&site.client, IpAddr::from([127, 0, 0, 2]));
        neighbour.namespace().set_sysctl("ipv4/conf/all/route_localnet", "1").unwrap();
        neighbour.exec("ip", &["address", "delete", "127.0.0.1/8", "dev", "lo"]);
        let _listener = site.node.serve_at([Target::tcp(private, 9000)]);

        let mut proxy = site.started();
        await_backend(&site.node, node_port(site, LOCALHOST), "first");
        await_backend(&site.node, Target::tcp(private, 9000), site.node.name());
        for target in [Target::tcp(private, 9000), node_port(site, private)] {
            assert_eq!(neighbour.glance(target), Err(Failure::TimedOut));
        }

        // Only the guard was in the way.
        proxy.stop();
        site.node.exec("nft", &["flush chain ip nodegate loopback-guard"]);
        await_backend(neighbour, Target::tcp(private, 9000), site.node.name());
        // So removing our rules must close the door too.
        assert!(proxy.flag("--cleanup").start().daemon().wait_for_exit().success());
        assert_eq!(neighbour.glance(Target::tcp(private, 9000)), Err(Failure::TimedOut));
        assert_eq!(site.ruleset(), "");
    });
}

#[test]
fn only_invalid_packets_to_a_service_are_dropped() {
    on_site(|site| {
        let count = "add table ip count; add chain ip count in { type filter hook prerouting priority 0; }; \
                     flush chain ip count in; add rule ip count in tcp sport 12345 tcp flags & (fin|syn) == fin|syn counter";
        // What the node does not translate goes to the gateway.
        let receivers = [
            (&*site.servers[0], site.servers[0].ip(Family::V4), 1),
            (site.cluster.gateway(), site.web.cluster_ip(Family::V4), 0),
        ];
        for mode in ["iptables", "nftables"] {
            let mut proxy = site.nodegate();
            proxy.set("mode", mode).start().wait_until_synced();
            // No flow has a segment with both SYN and FIN.
            let segment = [0x30, 0x39, 0, 80, 0, 0, 0, 1, 0, 0, 0, 0, 0x50, 0x03, 0x10, 0, 0, 0, 0, 0];
            let open = || rustix::net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::TCP));
            let socket = site.client.run(open).unwrap();
            for (receiver, destination, packets) in receivers {
                receiver.exec("nft", &[count]);
                let _echo = receiver.serve(7);
                let behind_it =
                    || await_backend(&site.client, Target::tcp(receiver.ip(Family::V4), 7), receiver.name());
                behind_it();
                rustix::net::sendto(&socket, &segment, SendFlags::empty(), &SocketAddr::new(destination, 0))
                    .unwrap();
                // What follows it on the same path has arrived, so it has or never will.
                behind_it();
                let counted = receiver.exec("nft", &["list table ip count"]);
                assert!(counted.contains(&format!("packets {packets} ")), "{mode} mode: {counted}");
            }
        }
    });
}
