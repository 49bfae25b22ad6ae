//! `--local`, on the real kernel.

use testbed::{Program, Target};

use crate::NODEGATE;
use crate::harness::{Audit, NODES_CLUSTER};
use crate::node_report::{KUBE_PROXYS_NAT, restore};

tests! {
    each_fault_is_found_and_fixed,
    a_running_proxys_mode_decides_what_a_firewall_means,
}

fn each_fault_is_found_and_fixed() {
    let node = &NODES_CLUSTER.add_node("faulty");
    let audit = || Audit::local(node, &[]);
    let find_and_fix = |id, severity, text| {
        let fix = audit().has(id, severity, &[text])["fix"].as_str().unwrap().to_owned();
        // Modules are the whole machine's, so a test loads none.
        let functions = format!("modprobe() {{ :; }}; nodegate() {{ '{NODEGATE}' \"$@\"; }}");
        node.exec("bash", &["-ec", &format!("{functions}\n{fix}")]);
        audit().is_clean();
    };
    audit().is_clean();
    let unprivileged = Audit::local(node, &["setpriv", "--bounding-set=-all"]);
    for id in ["kernel-feature", "forward-drop", "proxy-leftovers"] {
        unprivileged.skips(id, "CAP_NET_ADMIN");
    }

    node.namespace().set_sysctl("ipv4/ip_forward", "0").unwrap();
    find_and_fix("forwarding-off", "critical", "net.ipv4.ip_forward is off");

    restore(node, "iptables-legacy", "filter", ":FORWARD DROP");
    find_and_fix("forward-drop", "warning", "FORWARD in iptables-legacy has the policy DROP");
    restore(node, "ip6tables-nft", "filter", "-A FORWARD -j REJECT");
    find_and_fix("forward-drop", "warning", "ends in a drop or reject");
    node.exec("nft", &["table inet host { chain f { type filter hook forward priority 0; policy drop; }; }"]);
    find_and_fix("forward-drop", "critical", "inet host f");

    node.exec("nft", &["add table ip kube-proxy; add chain ip kube-proxy nat-prerouting"]);
    let running = node.serve_at([Target::tcp(node.ip(testbed::Family::V4), 10256)]);
    audit().is_clean();
    drop(running);
    testbed::eventually("the port is free", || {
        audit().ids().contains(&"proxy-leftovers").then_some(()).ok_or("taken")
    });
    find_and_fix("proxy-leftovers", "warning", "in nftables, but no proxy listens");
    restore(node, "iptables-legacy", "nat", KUBE_PROXYS_NAT);
    find_and_fix("proxy-leftovers", "warning", "in iptables-legacy, but no proxy listens");

    node.exec("ip", &["link", "add", "cni0", "type", "bridge"]);
    audit().has("bridge-netfilter", "critical", &["cni0", "bridge-nf-call-iptables"]);
}

fn a_running_proxys_mode_decides_what_a_firewall_means() {
    let node = &NODES_CLUSTER.add_node("served");
    let audit = || Audit::local(node, &[]);
    restore(node, "iptables-nft", "filter", ":FORWARD DROP");
    let mut proxy = NODES_CLUSTER.proxy(node, Program::Nodegate(NODEGATE.into()));
    proxy.set("mode", "iptables").start().wait_until_synced();
    audit().is_quiet("proxy-leftovers").has("forward-drop", "note", &["writes again after a reboot"]);

    proxy.set("mode", "nftables").restart().wait_until_synced();
    audit().is_quiet("proxy-leftovers").has("forward-drop", "warning", &["no proxy brings that back"]);
    // As after that reboot.
    restore(node, "iptables-nft", "filter", ":FORWARD DROP");
    audit().has("forward-drop", "critical", &["is lost"]);
}
