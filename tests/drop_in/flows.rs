//! The conntrack cleaner on a large table, and SCTP on a kernel without SCTP sockets.

use std::net::{SocketAddr, UdpSocket};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, ipproto};
use rustix::process::{Pid, Resource, Rlimit};
use testbed::{Family, Service, WAIT_TIMEOUT, eventually_eq};

use crate::fixture::{TARGET_PORT, metric, with_fixture};

const FLOWS: u16 = 40_000;

#[test]
fn in_a_large_table_only_stale_udp_flows_go_and_a_restart_removes_none() {
    with_fixture(|fixture| {
        let dns = fixture.cluster.api().create(Service::new("dns").udp("dns", 53));
        fixture.set_endpoints(&dns, &fixture.servers);
        let mut proxy = fixture.nodegate();
        proxy
            .set("conntrack.udpTimeout", "10m")
            .set("conntrack.udpStreamTimeout", "10m")
            .start()
            .wait_until_synced();
        let target = SocketAddr::new(dns.cluster_ip(Family::V4), 53);
        // Resolve the endpoints' MAC addresses first, or the node would drop the packets that overflow its ARP
        // queue.
        fixture.servers.iter().for_each(|server| {
            drop(fixture.client.probe(testbed::Target::udp(server.ip(Family::V4), TARGET_PORT)).unwrap())
        });
        fixture.client.run(|| {
            (0..FLOWS).for_each(|port| {
                drop(UdpSocket::bind(("0.0.0.0", 20_000 + port)).unwrap().send_to(b"", target))
            })
        });
        let flows_to = |server: usize| {
            let (frontend, endpoint) =
                (target.ip().to_string(), fixture.servers[server].ip(Family::V4).to_string());
            fixture
                .node
                .exec("conntrack", &["-L", "-p", "udp", "--orig-dst", &frontend, "--reply-src", &endpoint])
                .lines()
                .count()
        };
        let before = [flows_to(0), flows_to(1)];
        assert!(before.iter().all(|count| *count > usize::from(FLOWS) / 4), "{before:?}");

        let deleted = "kubeproxy_conntrack_reconciler_deleted_entries_total{ip_family=\"IPv4\"}";
        proxy.restart();
        eventually_eq("the first clean-up removes nothing", Some(0.0), || metric(&proxy, deleted));
        let limit = Rlimit { current: Some(256 << 20), maximum: Some(256 << 20) };
        rustix::process::prlimit(Pid::from_raw(proxy.daemon().pid().cast_signed()), Resource::Data, limit)
            .unwrap();
        fixture.set_endpoints(&dns, &fixture.servers[1..]);
        eventually_eq("the stale flows are removed", Some(before[0] as f64), || metric(&proxy, deleted));
        assert_eq!([flows_to(0), flows_to(1)], [0, before[1]]);
    });
}

#[test]
fn an_sctp_association_is_translated() {
    with_fixture(|fixture| {
        let ports = serde_json::json!({ "ports": [{ "name": "signal", "protocol": "SCTP", "port": 9 }] });
        let service = fixture.cluster.api().create(Service::new("signal").spec(ports));
        fixture.set_endpoints(&service, &fixture.servers[..1]);
        let _proxy = fixture.started();
        // Raw sockets stand in for SCTP ones, which not every kernel has. The packet then has no checksum.
        fixture.node.namespace().set_sysctl("netfilter/nf_conntrack_checksum", "0").unwrap();
        let raw = || rustix::net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::SCTP)).unwrap();
        let (sender, receiver) = (fixture.client.run(raw), fixture.servers[0].run(raw));
        let header = [&5000u16.to_be_bytes()[..], &9u16.to_be_bytes(), &[0; 8]].concat();
        let init_chunk = [1, 0, 0, 20, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1];
        let frontend = SocketAddr::new(service.cluster_ip(Family::V4), 0);
        rustix::net::sendto(&sender, &[&header[..], &init_chunk].concat(), SendFlags::empty(), &frontend)
            .unwrap();

        rustix::net::sockopt::set_socket_timeout(
            &receiver,
            rustix::net::sockopt::Timeout::Recv,
            Some(WAIT_TIMEOUT),
        )
        .unwrap();
        let mut packet = [0; 64];
        rustix::net::recv(&receiver, &mut packet, RecvFlags::empty()).unwrap();
        let destination_port = 22;
        assert_eq!(packet[destination_port..][..2], TARGET_PORT.to_be_bytes());
    });
}
