//! Others' rules in the nat table.

use std::io::ErrorKind;

use serde_json::json;
use testbed::{Failure, Family, Host, Protocol, Target};

use crate::site::{Site, TARGET_PORT, await_outcome, expect, tcp_and_udp};
use crate::{portmap, scenarios};

scenarios! {
    a_service_beats_a_host_port_with_or_without_the_daemon: Both in ALL,
    a_host_port_does_not_get_round_source_ranges: Nodegate in ALL,
    service_traffic_skips_the_vpc_cnis_connection_mark: Both in ALL,
    inserted_rules_come_first: Both in IPTABLES,
    portmap_can_masquerade_through_kube_mark_masq: Both in IPTABLES,
    masquerading_comes_before_an_appended_snat: Both in ALL,
    the_marks_of_others_are_left_as_they_are: Nodegate in ALL,
}

fn on_node(site: &Site, port: u16) -> Vec<Target> {
    tcp_and_udp(site.node.ips(), port)
}

fn a_service_beats_a_host_port_with_or_without_the_daemon(site: &Site) {
    // k3s's ServiceLB gives a Service the node's own addresses, and a pod with the same port as its hostPort.
    let web = site.deploy(site.service("web").load_balancer(site.node.ips()).external_local());
    let (node_ports, balancer, unrelated) = (site.node_ports(&web), on_node(site, 80), on_node(site, 81));
    portmap::add(site, "before", &node_ports[..2], json!({}));
    portmap::add(site, "unrelated", &unrelated[..2], json!({}));
    let mut proxy = site.start();
    portmap::add(site, "after", &balancer[..2], json!({}));
    for is_running in [true, false] {
        for client in [&site.outsider, &site.client, &site.node] {
            expect(client, &[&node_ports[..], &balancer].concat(), Ok("server"));
            expect(client, &unrelated, Ok("other"));
        }
        for target in &balancer {
            assert_eq!(site.outsider.probe(*target).unwrap().source, site.outsider.ip(target.family()));
        }
        if is_running {
            proxy.kill();
        }
    }
}

fn a_host_port_does_not_get_round_source_ranges(site: &Site) {
    site.deploy(site.service("web").load_balancer(site.node.ips()).source_ranges(site.node.pod_cidrs()));
    let _proxy = site.start();
    portmap::add(site, "balancer", &on_node(site, 80)[..2], json!({}));
    expect(&site.client, &on_node(site, 80), Ok("server"));
    expect(&site.outsider, &on_node(site, 80), Err(Failure::TimedOut));
}

fn service_traffic_skips_the_vpc_cnis_connection_mark(site: &Site) {
    // It marks what leaves the VPC, to route that through the first interface. Here that route leads nowhere.
    site.iptables("-t nat -A PREROUTING -i pod+ ! -d {pods} -j CONNMARK --set-mark 0x80/0x80");
    site.iptables("-t nat -A PREROUTING -j CONNMARK --restore-mark --mask 0x80");
    for family in ["-4", "-6"] {
        site.node.exec("ip", &[family, "rule", "add", "fwmark", "0x80/0x80", "unreachable"]);
    }
    let (web, _echo) = (site.deploy(site.service("web")), site.cluster.gateway().serve(7));
    let outside = site.cluster.gateway().ips().into_iter().map(|ip| Target::tcp(ip, 7)).collect::<Vec<_>>();
    let mut proxy = site.start();
    expect(&site.client, &web.cluster_targets(), Ok("server"));
    proxy.kill();
    expect(&site.client, &web.cluster_targets(), Ok("server"));
    expect(&site.client, &outside, Err(Failure::Other(ErrorKind::NetworkUnreachable)));
}

fn inserted_rules_come_first(site: &Site) {
    let web = site.deploy(site.service("web").external_ips(site.node.ips()));
    let (_proxy, _listener) = (site.start(), site.node.serve(80));
    let (tcp, udp): (Vec<_>, Vec<_>) =
        on_node(site, 80).into_iter().partition(|it| it.protocol == Protocol::Tcp);
    site.iptables("-t nat -I PREROUTING -p tcp --dport 80 -j DNAT --to-destination {other}");
    expect(&site.outsider, &tcp, Ok("other"));
    expect(&site.outsider, &udp, Ok("server"));

    // As a mesh exempts its own traffic from the proxy.
    site.iptables("-t nat -N MESH");
    site.iptables("-t nat -I PREROUTING -j MESH");
    site.iptables("-t nat -A MESH -p udp --dport 80 -j ACCEPT");
    await_outcome(&site.outsider, &udp, Ok(site.node.name()));
    expect(&site.outsider, &site.node_ports(&web), Ok("server"));
}

fn portmap_can_masquerade_through_kube_mark_masq(site: &Site) {
    let _proxy = site.start();
    let ports = on_node(site, 81);
    portmap::add(site, "pod", &ports[..2], json!({"externalSetMarkChain": "KUBE-MARK-MASQ"}));
    expect(&site.outsider, &ports, Ok("other"));
    // A pod that reaches its own hostPort gets an answer only if it is masqueraded.
    for target in ports {
        assert_eq!(site.other.probe(target).unwrap().source, site.node.router_ips()[target.family()]);
    }
}

fn masquerading_comes_before_an_appended_snat(site: &Site) {
    site.iptables(&format!(
        "-t nat -A POSTROUTING -p tcp --dport {TARGET_PORT} -j SNAT --to-source {{node}}"
    ));
    let web = site.deploy(site.service("web"));
    let _proxy = site.start();
    for family in Family::BOTH {
        let source = |client: &Host, target| client.probe(target).unwrap().source;
        let node_port = web.node_port_targets([site.node.ip(family)])[0];
        assert_eq!(source(&site.outsider, node_port), site.node.router_ips()[family]);
        assert_eq!(source(&site.client, web.targets([web.cluster_ip(family)])[0]), site.node.ip(family));
    }
}

fn the_marks_of_others_are_left_as_they_are(site: &Site) {
    let web = site.deploy(site.service("web"));
    let _proxy = site.start();
    // Old kubelets drop by 0x8000, and wg-quick copies 0xca6c to the connection.
    let rules = format!(
        "table inet marks {{
            chain first {{ type filter hook prerouting priority -150;
                ct state new meta mark set 0x8001
                ct state new th dport 80 ct mark set 0xffff0fff
                ct state new th dport {TARGET_PORT} ct mark set 0xca6c
            }}
            chain last {{ type filter hook postrouting priority 200;
                ct state new th dport {TARGET_PORT} meta mark != 0x8001 drop
                ct state new th dport {TARGET_PORT} ct status dnat ct mark != 0xffff0fff drop
                ct state new th dport {TARGET_PORT} ct status ! dnat ct mark != 0xca6c drop
            }}
        }}"
    );
    site.node.exec("nft", &[&rules]);
    expect(&site.client, &web.cluster_targets(), Ok("server"));
    expect(&site.client, &tcp_and_udp(site.other.ips(), TARGET_PORT), Ok("other"));
}
