//! `--local`, on the real kernel.

use testbed::{Program, Target};

use crate::clinic::Audit;
use crate::survey::{KUBE_PROXYS_NAT, restore};
use crate::{Clinic, NODEGATE};

pub fn each_fault_is_found_and_mended(clinic: &Clinic) {
    let node = &clinic.cluster.add_node("sick");
    let audit = || Audit::local(node, &[]);
    let mend = |id, severity, text| {
        let fix = audit().has(id, severity, &[text])["fix"].as_str().unwrap().to_owned();
        // Modules are the whole machine's, so a test loads none.
        let functions = format!("modprobe() {{ :; }}; nodegate() {{ '{NODEGATE}' \"$@\"; }}");
        node.exec("bash", &["-ec", &format!("{functions}\n{fix}")]);
        audit().is_clean();
    };
    audit().is_clean();
    let blind = Audit::local(node, &["setpriv", "--bounding-set=-all"]);
    for id in ["kernel-feature", "forward-drop", "proxy-leftovers"] {
        blind.skips(id, "CAP_NET_ADMIN");
    }

    node.namespace().set_sysctl("ipv4/ip_forward", "0").unwrap();
    mend("forwarding-off", "critical", "net.ipv4.ip_forward is off");

    restore(node, "iptables-legacy", "filter", ":FORWARD DROP");
    mend("forward-drop", "warning", "FORWARD in iptables-legacy has the policy DROP");
    restore(node, "ip6tables-nft", "filter", "-A FORWARD -j REJECT");
    mend("forward-drop", "warning", "ends in a rule that drops or rejects");
    node.exec("nft", &["table inet host { chain f { type filter hook forward priority 0; policy drop; }; }"]);
    mend("forward-drop", "critical", "inet host f");

    node.exec("nft", &["add table ip kube-proxy; add chain ip kube-proxy nat-prerouting"]);
    let running = node.serve_at([Target::tcp(node.ip(testbed::Family::V4), 10256)]);
    audit().is_clean();
    drop(running);
    testbed::eventually("the port is free", || {
        audit().ids().contains(&"proxy-leftovers").then_some(()).ok_or("taken")
    });
    mend("proxy-leftovers", "warning", "in nftables, but no proxy listens");
    restore(node, "iptables-legacy", "nat", KUBE_PROXYS_NAT);
    mend("proxy-leftovers", "warning", "in iptables-legacy, but no proxy listens");

    node.exec("ip", &["link", "add", "cni0", "type", "bridge"]);
    audit().has("bridge-netfilter", "critical", &["cni0", "bridge-nf-call-iptables"]);
}

pub fn a_running_proxys_mode_decides_what_a_firewall_means(clinic: &Clinic) {
    let node = &clinic.cluster.add_node("served");
    let audit = || Audit::local(node, &[]);
    restore(node, "iptables-nft", "filter", ":FORWARD DROP");
    let mut proxy = clinic.cluster.proxy(node, Program::Nodegate(NODEGATE.into()));
    proxy.set("mode", "iptables").start().wait_until_synced();
    audit().is_quiet("proxy-leftovers").has("forward-drop", "note", &["writes again after a reboot"]);

    proxy.set("mode", "nftables").restart().wait_until_synced();
    audit().is_quiet("proxy-leftovers").has("forward-drop", "warning", &["no proxy brings that back"]);
    // As after that reboot.
    restore(node, "iptables-nft", "filter", ":FORWARD DROP");
    audit().has("forward-drop", "critical", &["is lost"]);
}
