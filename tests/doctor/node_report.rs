//! The node report, against the real kernel and real iptables of both back ends.

use host::report::{Fact, NodeReport, Outcome};
use testbed::{Family, Host, Target};

use crate::NODEGATE;
use crate::harness::NODES_CLUSTER;

tests! {
    a_report_of_a_clean_machine_changes_nothing,
    leftovers_are_found_and_what_is_hidden_is_unknown,
    the_reported_outcome_of_forwarding_is_that_of_real_packets,
}

pub const KUBE_PROXYS_NAT: &str = ":KUBE-SERVICES -; :KUBE-NODEPORTS -; -A KUBE-SERVICES -j KUBE-NODEPORTS";

/// As in a pod: one capability or none, a read-only root, and no other program.
fn report_with(capabilities: &str, host: &Host) -> NodeReport {
    let script = format!(
        "mount -o remount,bind,ro / && mount --bind -o ro /proc/sys /proc/sys && \
         exec setpriv --bounding-set={capabilities} env PATH= \"$0\" on-node survey"
    );
    let line = host.exec("unshare", &["--mount", "sh", "-c", &script, NODEGATE]);
    assert!(line.lines().count() == 1 && line.len() < 4096, "{line}");
    NodeReport::from_json(&line).unwrap()
}

fn report(host: &Host) -> NodeReport {
    report_with("-all,+net_admin", host)
}

pub fn restore(host: &Host, program: &str, table: &str, rules: &str) {
    let file = testbed::scratch_file(&format!("*{table}\n{}\nCOMMIT\n", rules.replace("; ", "\n")));
    host.exec(&format!("{program}-restore"), &[file.to_str().unwrap()]);
}

fn a_report_of_a_clean_machine_changes_nothing() {
    let node = &NODES_CLUSTER.add_node("clean");
    let found = report(node);
    assert!(!found.to_json().contains("unknown"), "{}", found.to_json());
    for (_, family) in found.families() {
        let support = family.support.get().unwrap();
        assert!(support.lacks.is_none() && support.can_reject);
        assert_eq!([&family.in_use, &family.forwarding], [&Fact::Known(true); 2]);
        assert_eq!([&family.bridge_netfilter, &family.kube_proxy_legacy], [&Fact::Known(false); 2]);
        assert_eq!([&family.forward_iptables_nft, &family.forward_iptables_legacy], [&Fact::Known(None); 2]);
    }
    let max = node.exec("cat", &["/proc/sys/net/netfilter/nf_conntrack_max"]);
    assert_eq!(found.conntrack.get().unwrap().max.to_string(), max.trim());
    assert_eq!(node.exec("sh", &["-c", "nft list ruleset; cat /proc/net/ip*_tables_names || true"]), "");
}

fn leftovers_are_found_and_what_is_hidden_is_unknown() {
    let node = &NODES_CLUSTER.add_node("used");
    node.exec(
        "nft",
        &["add table ip6 kube-proxy; add chain ip6 kube-proxy nat-prerouting; add table ip nodegate-iam"],
    );
    restore(node, "iptables-nft", "nat", KUBE_PROXYS_NAT);
    restore(node, "ip6tables-legacy", "nat", KUBE_PROXYS_NAT);
    restore(node, "ip6tables-legacy", "filter", ":FORWARD DROP");
    for name in ["kube-ipvs0", "cbr0"] {
        node.exec("ip", &["link", "add", name, "type", "bridge"]);
    }
    let found = report(node);
    let kinds = found.families().map(|(_, family)| {
        let (tables, legacy) = (family.tables.get().unwrap(), *family.kube_proxy_legacy.get().unwrap());
        [tables.kube_proxy_nftables, tables.kube_proxy_iptables, legacy, tables.nodegate_iam]
    });
    assert_eq!(kinds, [[false, true, false, true], [true, false, true, false]]);
    assert_eq!((found.ipvs, found.pod_bridge), (Fact::Known(true), Fact::Known(Some("cbr0".into()))));

    let unprivileged = report_with("-all", node).ipv6;
    assert!(unprivileged.support.get().is_err() && unprivileged.tables.get().is_err(), "{unprivileged:?}");
    assert!(
        unprivileged.kube_proxy_legacy.get().is_err() && unprivileged.forward_iptables_legacy.get().is_err()
    );
    assert!(unprivileged.forward_iptables_nft.get().is_err() && unprivileged.forward_nftables.get().is_err());
}

const KUBE_FORWARD: &str = ":KUBE-FORWARD -; -A FORWARD -j KUBE-FORWARD; -A KUBE-FORWARD -j ACCEPT";
const DOCKER: &str = ":FORWARD DROP; :DOCKER-USER -; -A FORWARD -j DOCKER-USER; -A DOCKER-USER -j RETURN; \
    -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT; \
    -A FORWARD -i docker0 ! -o docker0 -j ACCEPT";
const FIREWALLS: [(&str, Outcome); 10] = [
    (":FORWARD ACCEPT; -A FORWARD; -A FORWARD -m conntrack --ctstate INVALID -j DROP", Outcome::Accepted),
    (":FORWARD DROP", Outcome::Dropped),
    (DOCKER, Outcome::Dropped),
    (
        ":FORWARD ACCEPT; -A FORWARD -m state --state ESTABLISHED -j ACCEPT; -A FORWARD -j REJECT",
        Outcome::Dropped,
    ),
    (":FORWARD DROP; -A FORWARD -m conntrack --ctstate NEW -j ACCEPT", Outcome::Dropped),
    (":FORWARD DROP; -A FORWARD -m conntrack --ctstate DNAT -j ACCEPT", Outcome::Accepted),
    (":FORWARD DROP; :A -; -A FORWARD -m comment --comment a -j A; -A A -j ACCEPT", Outcome::Accepted),
    (":FORWARD DROP; :A -; -A FORWARD -g A; -A FORWARD -j ACCEPT", Outcome::Dropped),
    (":FORWARD DROP; -A FORWARD -p udp -j ACCEPT", Outcome::DroppedUnlessMatched),
    (":FORWARD ACCEPT; -A FORWARD -i other -j DROP", Outcome::AcceptedUnlessMatched),
];

fn the_reported_outcome_of_forwarding_is_that_of_real_packets() {
    let node = &NODES_CLUSTER.add_node("firewalled");
    let (client, server) = (node.add_pod("client"), node.add_pod("server"));
    let _echo = server.serve(8080);
    for (family, ip) in [(Family::V4, "ip"), (Family::V6, "ip6")] {
        let hook = "type nat hook prerouting priority -100";
        let rule = format!("tcp dport 80 dnat to {}", std::net::SocketAddr::new(server.ip(family), 8080));
        node.exec("nft", &[&format!("table {ip} test {{ chain c {{ {hook}; {rule}; }}; }}")]);
        let target = Target::tcp(server.ip(family), 80);
        let facts = || if family == Family::V4 { report(node).ipv4 } else { report(node).ipv6 };
        let agrees = |outcome: Outcome, rules: &str| match outcome <= Outcome::AcceptedUnlessMatched {
            true => assert!(client.probe(target).is_ok(), "{rules}"),
            false => assert!(client.probe_once(target).is_err(), "{rules}"),
        };
        for back_end in ["nft", "legacy"] {
            let program = format!("{ip}tables-{back_end}");
            let forward = |rules: &str| {
                restore(node, &program, "filter", rules);
                let facts = facts();
                let chain = if back_end == "nft" {
                    facts.forward_iptables_nft
                } else {
                    facts.forward_iptables_legacy
                };
                chain.get().unwrap().clone().unwrap()
            };
            for (rules, outcome) in FIREWALLS {
                let found = forward(rules);
                let expected = (outcome, rules.starts_with(":FORWARD DROP"), false);
                let facts = (found.without_kube_proxy, found.policy_drops, found.has_kube_forward);
                assert_eq!(facts, expected, "{program}: {rules}");
                agrees(outcome, rules);
            }
            let helped = forward(&format!(":FORWARD DROP; {KUBE_FORWARD}"));
            assert_eq!((helped.without_kube_proxy, helped.has_kube_forward), (Outcome::Dropped, true));
            restore(node, &program, "filter", ":FORWARD ACCEPT");
        }
        for (rules, outcome) in [
            ("policy drop; ct state established,related accept; iifname docker0 accept", Outcome::Dropped),
            ("ct status dnat accept; reject", Outcome::Accepted),
        ] {
            node.exec(
                "nft",
                &[&format!(
                    "table inet host {{ chain f {{ type filter hook forward priority 9; {rules}; }}; }}"
                )],
            );
            let found = facts().forward_nftables.get().unwrap().clone().unwrap();
            assert_eq!((found.chain.as_str(), found.without_kube_proxy), ("inet host f", outcome), "{rules}");
            agrees(outcome, rules);
            node.exec("nft", &["delete table inet host"]);
        }
    }
}
