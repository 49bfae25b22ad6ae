//! Name servers and addresses that do not answer.

use std::net::{IpAddr, UdpSocket};
use std::process::Command;
use std::{fs, thread};

use serde_json::json;
use testbed::{Cluster, Family, Host, Object, scratch_file, sealed, set_hosts};

use crate::harness::{NODEGATE, first_server, set_kubeconfig};
use crate::peers::{Peers, pod_token};
use crate::tunnels::{PASSWORD, connect, serve};

/// Answers every DNS query of type A with `address`. Other types, and names under `corp.example`, get no records.
fn serve_dns(host: &Host, address: IpAddr) {
    let IpAddr::V4(address) = address else { panic!("an IPv4 address is needed") };
    let socket = host.run(|| UdpSocket::bind((host.ip(Family::V4), 53))).expect("listen");
    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((_, client)) = socket.recv_from(&mut query) {
            let name_end = 12 + query[12..].iter().position(|byte| *byte == 0).expect("a name ends");
            let is_searched = query[..name_end].ends_with(b"\x04corp\x07example");
            let has_answer = query[name_end + 1..][..2] == [0, 1] && !is_searched;
            let head = [0x81, 0x80, 0, 1, 0, has_answer.into(), 0, 0, 0, 0];
            let mut reply = [&query[..2], &head, &query[12..name_end + 5]].concat();
            if has_answer {
                reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4].into_iter().chain(address.octets()));
            }
            socket.send_to(&reply, client).expect("reply");
        }
    });
}

/// Lists two name servers in resolv.conf, followed by `settings`. The first never answers, and the second resolves
/// every name to the first API server. Returns the second one's host.
pub fn silence_first_name_server(cluster: &Cluster, settings: &str) -> Host {
    let (silent, working) = (cluster.add_host("silent"), cluster.add_host("working"));
    silent.filter_input("udp dport 53 drop");
    serve_dns(&working, cluster.servers()[0].host().ip(Family::V4));
    let [first, second] = [&silent, &working].map(|host| host.ip(Family::V4));
    // Inside the sealed namespaces, this file is mounted on /etc/resolv.conf.
    fs::write("/run/resolv.conf", format!("nameserver {first}\nnameserver {second}\n{settings}\n"))
        .expect("write resolv.conf");
    working
}

#[test]
fn a_silent_first_name_server_or_address_is_skipped() {
    sealed(|| {
        let cluster = Cluster::start(1);
        let (mut peers, server) = (Peers::new(&cluster), cluster.servers()[0].host());
        // This is longer than the timeout of a connection or a probe.
        let working = silence_first_name_server(&cluster, "options timeout:4");
        // The resolver lists the IPv6 address first, so make that one silent.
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
        peers.serve("the server's name", |proxy| set_kubeconfig(proxy, named("api.example"), pod_token()));
        operators.iter().for_each(|operator| operator.wait_for_log("ClusterIP"));

        for name in ["gate.example", "both.example"] {
            let url = format!("http://me:{PASSWORD}@{name}:{tunnels}");
            let entry = first_server(&cluster).with(json!({"proxy-url": url}));
            peers.serve(name, |proxy| set_kubeconfig(proxy, entry.clone(), pod_token()));
        }
    });
}
