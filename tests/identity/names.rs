//! Name servers and addresses that do not answer.

use std::net::{IpAddr, UdpSocket};
use std::process::Command;
use std::{fs, thread};

use serde_json::json;
use testbed::{Cluster, Family, Host, Object, scratch_file, sealed, set_hosts};

use crate::harness::{NODEGATE, first_server, set_kubeconfig};
use crate::peers::{Peers, own_token};
use crate::tunnels::{PASSWORD, connect, serve};

/// Answers every query for an IPv4 address with `address`, and any other with no records.
fn serve_names(host: &Host, address: IpAddr) {
    let IpAddr::V4(address) = address else { panic!("an IPv4 address is needed") };
    let socket = host.run(|| UdpSocket::bind((host.ip(Family::V4), 53))).expect("listen");
    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((_, client)) = socket.recv_from(&mut query) {
            let name_end = 12 + query[12..].iter().position(|byte| *byte == 0).expect("a name ends");
            let has_answer = query[name_end + 1..][..2] == [0, 1];
            let head = [0x81, 0x80, 0, 1, 0, has_answer.into(), 0, 0, 0, 0];
            let mut reply = [&query[..2], &head, &query[12..name_end + 5]].concat();
            if has_answer {
                reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4].into_iter().chain(address.octets()));
            }
            socket.send_to(&reply, client).expect("reply");
        }
    });
}

#[test]
fn a_silent_first_name_server_or_address_is_passed_over() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (mut peers, server) = (Peers::new(&cluster), cluster.servers()[0].host());
        let (silent, working) = (cluster.add_host("silent"), cluster.add_host("working"));
        silent.filter_input("udp dport 53 drop");
        serve_names(&working, server.ip(Family::V4));
        // The seal shows this file as /etc/resolv.conf. The wait is longer than any for a connection or a probe.
        let [first, second] = [&silent, &working].map(|host| host.ip(Family::V4));
        fs::write(
            "/run/resolv.conf",
            format!("nameserver {first}\nnameserver {second}\noptions timeout:4\n"),
        )
        .unwrap();
        // IPv6 is tried first.
        server.filter_input("meta nfproto ipv6 meta l4proto tcp drop");
        set_hosts(&format!(
            "{} both.example\n{} both.example\n",
            server.ip(Family::V6),
            server.ip(Family::V4)
        ));
        let tunnels = serve(server, connect).port();
        let named = |name| {
            let url = format!("https://{name}:6443");
            first_server(&cluster).with(json!({"server": url, "tls-server-name": "kubernetes"}))
        };

        let admin = fs::read_to_string(cluster.admin_kubeconfig()).unwrap();
        let operators = ["api.example", "both.example"].map(|name| {
            let place = format!("https://{name}:6443\n    tls-server-name: kubernetes");
            let file = scratch_file(&admin.replace(&cluster.servers()[0].url(), &place));
            let mut command = Command::new(NODEGATE);
            working.start("explain", command.args(["explain", "default/canary", "--kubeconfig"]).arg(file))
        });
        peers.serve("the server's name", |proxy| set_kubeconfig(proxy, named("api.example"), own_token()));
        operators.iter().for_each(|operator| operator.wait_for_log("ClusterIP"));

        for name in ["gate.example", "both.example"] {
            let url = format!("http://me:{PASSWORD}@{name}:{tunnels}");
            let entry = first_server(&cluster).with(json!({"proxy-url": url}));
            peers.serve(name, |proxy| set_kubeconfig(proxy, entry.clone(), own_token()));
        }
    });
}
