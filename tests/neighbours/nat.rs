//! Other programs' rules in the nat table.

use std::io::ErrorKind;

use serde_json::json;
use testbed::{Failure, Family, Host, Protocol, Target};

use crate::fixture::{Fixture, TARGET_PORT, await_outcome, expect, tcp_and_udp};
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

fn on_node(fixture: &Fixture, port: u16) -> Vec<Target> {
    tcp_and_udp(fixture.node.ips(), port)
}

fn a_service_beats_a_host_port_with_or_without_the_daemon(fixture: &Fixture) {
    // k3s's ServiceLB gives a Service the node's own addresses, and a pod with the same port as its hostPort.
    let web = fixture.deploy(fixture.service("web").load_balancer(fixture.node.ips()).external_local());
    let (node_ports, balancer, unrelated) =
        (fixture.node_ports(&web), on_node(fixture, 80), on_node(fixture, 81));
    portmap::add(fixture, "before", &node_ports[..2], json!({}));
    portmap::add(fixture, "unrelated", &unrelated[..2], json!({}));
    let mut proxy = fixture.start();
    portmap::add(fixture, "after", &balancer[..2], json!({}));
    for is_running in [true, false] {
        for client in [&fixture.external_client, &fixture.client, &fixture.node] {
            expect(client, &[&node_ports[..], &balancer].concat(), Ok("server"));
            expect(client, &unrelated, Ok("other"));
        }
        for target in &balancer {
            assert_eq!(
                fixture.external_client.probe(*target).unwrap().source,
                fixture.external_client.ip(target.family())
            );
        }
        if is_running {
            proxy.kill();
        }
    }
}

fn a_host_port_does_not_get_round_source_ranges(fixture: &Fixture) {
    fixture.deploy(
        fixture.service("web").load_balancer(fixture.node.ips()).source_ranges(fixture.node.pod_cidrs()),
    );
    let _proxy = fixture.start();
    portmap::add(fixture, "balancer", &on_node(fixture, 80)[..2], json!({}));
    expect(&fixture.client, &on_node(fixture, 80), Ok("server"));
    expect(&fixture.external_client, &on_node(fixture, 80), Err(Failure::Dropped));
}

fn service_traffic_skips_the_vpc_cnis_connection_mark(fixture: &Fixture) {
    // The VPC CNI marks traffic that leaves the VPC, to route it through the primary interface. Here marked traffic
    // is made unreachable, so that a wrong mark shows.
    fixture.iptables("-t nat -A PREROUTING -i pod+ ! -d {pods} -j CONNMARK --set-mark 0x80/0x80");
    fixture.iptables("-t nat -A PREROUTING -j CONNMARK --restore-mark --mask 0x80");
    for family in ["-4", "-6"] {
        fixture.node.exec("ip", &[family, "rule", "add", "fwmark", "0x80/0x80", "unreachable"]);
    }
    let (web, _echo) = (fixture.deploy(fixture.service("web")), fixture.cluster.gateway().serve(7));
    let outside =
        fixture.cluster.gateway().ips().into_iter().map(|ip| Target::tcp(ip, 7)).collect::<Vec<_>>();
    let mut proxy = fixture.start();
    expect(&fixture.client, &web.cluster_targets(), Ok("server"));
    proxy.kill();
    expect(&fixture.client, &web.cluster_targets(), Ok("server"));
    expect(&fixture.client, &outside, Err(Failure::Other(ErrorKind::NetworkUnreachable)));
}

fn inserted_rules_come_first(fixture: &Fixture) {
    let web = fixture.deploy(fixture.service("web").external_ips(fixture.node.ips()));
    let (_proxy, _listener) = (fixture.start(), fixture.node.serve(80));
    let (tcp, udp): (Vec<_>, Vec<_>) =
        on_node(fixture, 80).into_iter().partition(|it| it.protocol == Protocol::Tcp);
    fixture.iptables("-t nat -I PREROUTING -p tcp --dport 80 -j DNAT --to-destination {other}");
    expect(&fixture.external_client, &tcp, Ok("other"));
    expect(&fixture.external_client, &udp, Ok("server"));

    // A service mesh exempts its own traffic from the proxy like this.
    fixture.iptables("-t nat -N MESH");
    fixture.iptables("-t nat -I PREROUTING -j MESH");
    fixture.iptables("-t nat -A MESH -p udp --dport 80 -j ACCEPT");
    await_outcome(&fixture.external_client, &udp, Ok(fixture.node.name()));
    expect(&fixture.external_client, &fixture.node_ports(&web), Ok("server"));
}

fn portmap_can_masquerade_through_kube_mark_masq(fixture: &Fixture) {
    let _proxy = fixture.start();
    let ports = on_node(fixture, 81);
    portmap::add(fixture, "pod", &ports[..2], json!({"externalSetMarkChain": "KUBE-MARK-MASQ"}));
    expect(&fixture.external_client, &ports, Ok("other"));
    // A pod that reaches its own hostPort gets an answer only if it is masqueraded.
    for target in ports {
        assert_eq!(fixture.other.probe(target).unwrap().source, fixture.node.router_ips()[target.family()]);
    }
}

fn masquerading_comes_before_an_appended_snat(fixture: &Fixture) {
    fixture.iptables(&format!(
        "-t nat -A POSTROUTING -p tcp --dport {TARGET_PORT} -j SNAT --to-source {{node}}"
    ));
    let web = fixture.deploy(fixture.service("web"));
    let _proxy = fixture.start();
    for family in Family::BOTH {
        let source = |client: &Host, target| client.probe(target).unwrap().source;
        let node_port = web.node_port_targets([fixture.node.ip(family)])[0];
        assert_eq!(source(&fixture.external_client, node_port), fixture.node.router_ips()[family]);
        assert_eq!(
            source(&fixture.client, web.targets([web.cluster_ip(family)])[0]),
            fixture.node.ip(family)
        );
    }
}

fn the_marks_of_others_are_left_as_they_are(fixture: &Fixture) {
    let web = fixture.deploy(fixture.service("web"));
    let _proxy = fixture.start();
    // Old kubelets drop packets with the mark 0x8000, and wg-quick copies 0xca6c to the connection mark.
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
    fixture.node.exec("nft", &[&rules]);
    expect(&fixture.client, &web.cluster_targets(), Ok("server"));
    expect(&fixture.client, &tcp_and_udp(fixture.other.ips(), TARGET_PORT), Ok("other"));
}
