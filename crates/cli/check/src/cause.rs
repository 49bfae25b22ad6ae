//! Works out why a path failed, from the nodes' settings and from which other paths work.

use std::collections::BTreeMap;

use host::report::{self, FamilyReport, NodeReport};

use crate::on_node::probe::Reply;
use crate::path::{Client, Family, Kind, Outcome, Path};
use crate::pods::{self, NodePods};

type Replies = BTreeMap<Path, Reply>;

pub struct Evidence<'a> {
    replies: Replies,
    own: &'a NodePods,
    /// The settings of the node itself, and of the one with the Service's endpoint. They are only read if a path fails.
    reports: [(&'a str, Option<NodeReport>); 2],
}

impl<'a> Evidence<'a> {
    pub fn gather(replies: Replies, own: &'a NodePods, remote: &'a NodePods) -> Self {
        let has_failure = replies.values().any(|it| matches!(it, Reply::Failed(_)));
        let reports =
            [own, remote].map(|it| (&*it.node, has_failure.then(|| pods::report(&it.on_host)).flatten()));
        Self { replies, own, reports }
    }
}

/// What came of `path`. `None` if it was not tried.
pub fn judge(path: Path, Evidence { replies, own, reports }: &Evidence<'_>) -> Option<Outcome> {
    let failed = |symptom: &str, (node, cause): (&str, String), is_certain| Outcome::Failed {
        symptom: symptom.to_owned(),
        cause,
        at_fault: node.to_owned(),
        is_certain,
    };
    if path.kind == Kind::Forwarding {
        let is_on = *facts(own.first_report.as_ref()?, path.family).forwarding.get().ok()?;
        let symptom = "off when the check began; a new pod, such as the check's, may turn it on for a while";
        return Some(if is_on {
            Outcome::Passed
        } else {
            failed(symptom, (&own.node, forwarding_off(path.family)), true)
        });
    }
    let from_node = Path { from: Client::Node, ..path };
    let symptom = match (replies.get(&path)?, replies.get(&from_node)) {
        (Reply::Answered, _) => return Some(Outcome::Passed),
        // nodePortAddresses may leave the Node's own address out on purpose.
        (Reply::AnsweredAt(ip), _) | (_, Some(Reply::AnsweredAt(ip))) => {
            let reason = format!("NodePorts answer on {ip}, and not on the Node's own address");
            return Some(Outcome::NotChecked { reason });
        }
        (Reply::Failed(symptom), _) => symptom,
    };
    let suspects = &reports[..if path.kind == Kind::Hairpin { 1 } else { 2 }];
    let in_settings = suspects.iter().find_map(|(node, report)| {
        let report = report.as_ref()?;
        let in_own = || in_own_settings(report, path, replies).filter(|_| *node == own.node);
        Some((*node, blocks_forwarding(report, path.family).or_else(in_own)?))
    });
    Some(match in_settings {
        Some(fault) => failed(symptom, fault, true),
        None => failed(symptom, (&own.node, by_elimination(path, replies).to_owned()), false),
    })
}

fn forwarding_off(family: Family) -> String {
    let sysctl = if family == Family::IPv4 { "net.ipv4.ip_forward" } else { "net.ipv6.conf.all.forwarding" };
    format!("{sysctl} is off. Turn it on with `sysctl -w {sysctl}=1`, and in /etc/sysctl.d")
}

fn facts(report: &NodeReport, family: Family) -> &FamilyReport {
    if family == Family::IPv4 { &report.ipv4 } else { &report.ipv6 }
}

/// A setting that keeps packets from passing through the node, to or from its pods.
fn blocks_forwarding(report: &NodeReport, family: Family) -> Option<String> {
    let facts = facts(report, family);
    if facts.forwarding.get() == Ok(&false) {
        return Some(forwarding_off(family));
    }
    let chains = [&facts.forward_iptables_nft, &facts.forward_iptables_legacy, &facts.forward_nftables];
    let mut chains = chains.into_iter().filter_map(|chain| chain.get().ok()?.as_ref());
    let dropping =
        chains.find(|it| it.without_kube_proxy == report::Outcome::Dropped && !it.has_kube_forward)?;
    Some(format!(
        "the chain {} drops forwarded packets. Accept the pods' traffic in the host's firewall",
        dropping.chain
    ))
}

fn in_own_settings(report: &NodeReport, path: Path, replies: &Replies) -> Option<String> {
    let facts = facts(report, path.family);
    let has_rules =
        |it: &report::Tables| it.nodegate_proxy || it.kube_proxy_iptables || it.kube_proxy_nftables;
    let has_no_rules = facts.tables.get().is_ok_and(|it| !has_rules(it))
        && facts.kube_proxy_legacy.get() == Ok(&false)
        && report.ipvs.get() == Ok(&false);
    let has_bridge = report.pod_bridge.get().is_ok_and(Option::is_some);
    if has_no_rules && path.kind != Kind::OtherPod && fails(replies, Kind::ClusterIp, Client::Node, path) {
        Some("no proxy has written any rule. `nodegate doctor` says why none runs there".to_owned())
    } else if has_bridge && facts.bridge_netfilter.get() == Ok(&false) && path.kind == Kind::Hairpin {
        Some("bridged packets bypass netfilter. Load br_netfilter, and set net.bridge.bridge-nf-call-*tables to 1".to_owned())
    } else {
        None
    }
}

/// Whether another path of the same family as `like` failed.
fn fails(replies: &Replies, kind: Kind, from: Client, like: Path) -> bool {
    matches!(replies.get(&Path { kind, from, ..like }), Some(Reply::Failed(_)))
}

/// The simplest path that fails has the cause of those that build on it.
fn by_elimination(path: Path, replies: &Replies) -> &'static str {
    let client = if path.from == Client::OtherNode { Client::Node } else { path.from };
    let fails = |kind, from| fails(replies, kind, from, path);
    match path.kind {
        kind if kind != Kind::Hairpin && fails(Kind::OtherPod, client) => {
            "pods on other nodes cannot be reached even without a Service. Look at the network plugin, the routes and \
             firewalls between the nodes, and any cluster-wide network policy"
        }
        _ if fails(Kind::ClusterIp, Client::Node) && fails(Kind::ClusterIp, Client::Pod) => {
            "the proxy did not take up a new Service in time, so it is stopped, stalled or cut off from the API. \
             `nodegate doctor` and its log say which"
        }
        _ if fails(Kind::ClusterIp, client) => {
            "the Service has rules, but they do not work for this client. Check the proxy's clusterCIDR and \
             detectLocalMode, the node's route to the Service range, and its firewall"
        }
        Kind::NodePort if fails(Kind::NodePort, Client::Node) => {
            "no address of the node serves NodePorts. Check the proxy's nodePortAddresses"
        }
        Kind::NodePort => {
            "the NodePort works from the node itself, so a firewall or a security group blocks the others"
        }
        Kind::Hairpin if path.from == Client::Pod => {
            "a pod cannot reach itself through a Service. Turn on hairpin mode in the network plugin or the kubelet"
        }
        Kind::Hairpin => {
            "the node cannot reach its own pod through a Service. Look at the network plugin and the firewall"
        }
        Kind::Udp => {
            "TCP works and UDP does not. Look for a firewall rule, or faulty checksum offloading on the overlay"
        }
        Kind::Dns if fails(Kind::Udp, client) => "UDP does not work, so DNS cannot",
        Kind::Dns => {
            "Services work, so the DNS server is at fault. `nodegate explain kube-system/kube-dns` shows its pods"
        }
        Kind::EndpointChange | Kind::ClusterIp | Kind::OtherPod | Kind::Forwarding => {
            "the rules are there, but the proxy does not follow changes, so it is stopped, stalled or cut off from the \
             API. `nodegate doctor` and its log say which"
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The cause of the first of the `failed` paths, when all others work.
    fn cause(failed: &[(Kind, Client)]) -> &'static str {
        let path = |&(kind, from)| Path { kind, from, family: Family::IPv4 };
        let replies = failed.iter().map(|it| (path(it), Reply::Failed(String::new()))).collect();
        by_elimination(path(&failed[0]), &replies)
    }

    #[test]
    fn a_broken_pod_network_is_not_blamed_on_the_proxy() {
        let failed =
            [(Kind::ClusterIp, Client::Pod), (Kind::ClusterIp, Client::Node), (Kind::OtherPod, Client::Pod)];
        assert!(cause(&failed).contains("even without a Service"));
    }

    #[test]
    fn without_any_cluster_ip_a_node_port_is_the_proxys_fault() {
        let failed =
            [(Kind::NodePort, Client::Node), (Kind::ClusterIp, Client::Node), (Kind::ClusterIp, Client::Pod)];
        assert!(cause(&failed).contains("did not take up a new Service"));
    }

    #[test]
    fn a_node_port_that_fails_from_the_node_too_points_at_the_addresses() {
        let failed = [(Kind::NodePort, Client::OtherNode), (Kind::NodePort, Client::Node)];
        assert!(cause(&failed).contains("nodePortAddresses"));
    }

    #[test]
    fn a_node_port_that_fails_only_from_outside_points_at_a_firewall() {
        assert!(cause(&[(Kind::NodePort, Client::OtherNode)]).contains("firewall"));
    }

    #[test]
    fn dns_is_not_blamed_while_udp_fails() {
        assert!(cause(&[(Kind::Dns, Client::Pod), (Kind::Udp, Client::Pod)]).contains("UDP does not work"));
    }
}
