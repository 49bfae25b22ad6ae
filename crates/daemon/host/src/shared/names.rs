//! The names and comments that tell who owns a chain or rule in iptables.

use netfilter::iptables::{Chains, Entry};

pub const SERVICES: &str = "KUBE-SERVICES";
pub const POSTROUTING: &str = "KUBE-POSTROUTING";
pub const MARK_MASQUERADE: &str = "KUBE-MARK-MASQ";
pub const FORWARD: &str = "KUBE-FORWARD";
pub const NODE_PORTS: &str = "KUBE-NODEPORTS";
pub const PROXY_FIREWALL: &str = "KUBE-PROXY-FIREWALL";
/// Keeps the node's own ports from being reached at the Services' addresses, which IPVS mode makes local.
pub const IPVS_FILTER: &str = "KUBE-IPVS-FILTER";
/// nodegate's own chains, which kube-proxy does not know and so leaves in place.
pub const OUR_CLAIMS: &str = "NODEGATE-CLAIMS";
pub const OUR_FORWARD: &str = "NODEGATE-FORWARD";
pub const OUR_INPUT: &str = "NODEGATE-INPUT";
/// The start of the comment on nodegate's rules. Rules that must be identical to kube-proxy's do not have it.
const OUR_COMMENT: &str = "nodegate ";

/// The kubelet leaves one of these in the mangle table of the back end that the machine uses.
pub const KUBELET_HINTS: [&str; 2] = ["KUBE-IPTABLES-HINT", "KUBE-KUBELET-CANARY"];
/// How the names of Calico's chains start.
pub const CALICO_PREFIX: &str = "cali-";

/// The chains that kube-proxy hooks into the built-in ones. The kubelet's have other names.
const ENTRY_CHAINS: [&str; 9] = [
    SERVICES,
    FORWARD,
    NODE_PORTS,
    POSTROUTING,
    PROXY_FIREWALL,
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-NODE-PORT",
    IPVS_FILTER,
    "KUBE-IPVS-OUT-FILTER",
];
const INNER: [&str; 4] =
    [MARK_MASQUERADE, "KUBE-PROXY-CANARY", "KUBE-LOAD-BALANCER", "KUBE-SOURCE-RANGES-FIREWALL"];
const PREFIXES: [&str; 6] = ["KUBE-SVC-", "KUBE-SVL-", "KUBE-SEP-", "KUBE-EXT-", "KUBE-XLB-", "KUBE-FW-"];

pub fn is_our_chain(chain: &str) -> bool {
    [OUR_CLAIMS, OUR_FORWARD, OUR_INPUT].contains(&chain)
}

/// Whether a proxy, kube-proxy or nodegate, would own a chain of this name.
pub fn is_proxy_chain(chain: &str) -> bool {
    is_entry_chain(chain) || INNER.contains(&chain) || PREFIXES.iter().any(|prefix| chain.starts_with(prefix))
}

/// Whether this is a proxy's chain that a built-in chain jumps to.
pub fn is_entry_chain(chain: &str) -> bool {
    ENTRY_CHAINS.contains(&chain) || is_our_chain(chain)
}

pub fn is_our_rule(rule: &Entry) -> bool {
    rule.comment.as_deref().is_some_and(|comment| comment.starts_with(OUR_COMMENT))
}

/// Whether kube-proxy wrote these rules of the `nat` table's `KUBE-SERVICES`. In every mode, some of its rules
/// there jump to another of its chains or have its comment.
pub fn written_by_kube_proxy(services: &[Entry]) -> bool {
    services
        .iter()
        .any(|rule| rule.verdict.chain().is_some_and(is_proxy_chain) || has_kubernetes_comment(rule))
}

fn has_kubernetes_comment(rule: &Entry) -> bool {
    rule.comment.as_deref().is_some_and(|it| it.starts_with("kubernetes ") || it.starts_with("Kubernetes "))
}

/// The chains of this table that the kubelet writes too. Only kubelets before 1.27 do, and they also create
/// `KUBE-MARK-DROP`.
pub fn kubelet_chains(chains: &Chains) -> &'static [&'static str] {
    if chains.contains_key("KUBE-MARK-DROP") { &[POSTROUTING, MARK_MASQUERADE] } else { &[] }
}
