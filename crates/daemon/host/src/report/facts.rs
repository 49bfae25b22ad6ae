//! The node report's types and its JSON format. One release reads the reports of another.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// The format of a serialised [`NodeReport`].
pub(super) const VERSION: u32 = 1;
/// The limit on each text in a report, which keeps the report within the 4 KB of a pod's termination message.
const MAX_TEXT_LEN: usize = 100;
/// The limit on a list of addresses, for the same reason.
pub(super) const MAX_ADDRESSES: usize = 8;

/// A value that may have been unreadable. In JSON it is the value itself, or `{"unknown": "why"}`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Fact<T> {
    /// The value could not be read.
    Unknown {
        /// Why not.
        unknown: String,
    },
    /// The value was read.
    Known(T),
}

impl<T> Fact<T> {
    /// The value, or why there is none.
    pub fn get(&self) -> Result<&T, &str> {
        match self {
            Self::Known(value) => Ok(value),
            Self::Unknown { unknown } => Err(unknown),
        }
    }
}

impl<T, E: std::fmt::Display> From<Result<T, E>> for Fact<T> {
    fn from(outcome: Result<T, E>) -> Self {
        outcome.map_or_else(|error| Self::Unknown { unknown: shortened(&error.to_string()) }, Self::Known)
    }
}

/// What `nodegate on-node survey` reports about a node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeReport {
    /// The version of the report's format.
    pub version: u32,
    /// The kernel's release.
    pub kernel: String,
    /// How full the conntrack table is.
    pub conntrack: Fact<Conntrack>,
    /// The pod bridge of a well-known network plugin, if one exists.
    pub pod_bridge: Fact<Option<String>>,
    /// Whether `kube-ipvs0`, the interface of kube-proxy's IPVS mode, exists.
    pub ipvs: Fact<bool>,
    /// What works only because of IPVS mode. Absent without `kube-ipvs0`.
    #[serde(default)]
    pub ipvs_reliance: Option<Fact<IpvsReliance>>,
    /// Whether a program listens on kube-proxy's health or metrics port. The first releases do not say.
    #[serde(default)]
    pub proxy_listens: Option<bool>,
    /// The facts about IPv4.
    pub ipv4: FamilyReport,
    /// The facts about IPv6.
    pub ipv6: FamilyReport,
}

/// A summary of [`crate::ipvs::Reliance`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct IpvsReliance {
    /// The first few addresses on the LAN for which the node answers ARP.
    pub arp: Vec<IpAddr>,
    /// How many there are.
    pub arp_count: usize,
    /// One address to which the node has no other route.
    pub unrouted: Option<IpAddr>,
}

/// The conntrack table's current and maximum number of entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Conntrack {
    pub count: u64,
    pub max: u64,
}

/// The facts about one IP family.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FamilyReport {
    /// Whether the machine has an IPv4 route, or a global IPv6 address.
    pub in_use: Fact<bool>,
    /// Whether the kernel can run the proxy's rules.
    pub support: Fact<Support>,
    /// Whether IP forwarding is on.
    pub forwarding: Fact<bool>,
    /// Whether bridged packets pass netfilter. False also without the module `br_netfilter`.
    pub bridge_netfilter: Fact<bool>,
    /// Which proxies have rules in nftables.
    pub tables: Fact<Tables>,
    /// Whether iptables-legacy holds kube-proxy's translations.
    pub kube_proxy_legacy: Fact<bool>,
    /// `FORWARD` in iptables' nft back end, if that chain exists.
    pub forward_iptables_nft: Fact<Option<Forward>>,
    /// `FORWARD` in iptables' legacy back end, if that chain exists.
    pub forward_iptables_legacy: Fact<Option<Forward>>,
    /// The strictest other chain on the forward hook, such as firewalld's. kube-proxy never overrode it.
    pub forward_nftables: Fact<Option<Forward>>,
}

/// What the kernel can do in one family.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Support {
    /// The first missing kernel option without which the proxy cannot serve the family.
    pub lacks: Option<String>,
    /// Whether the kernel has the `reject` statement. If not, the proxy drops instead.
    pub can_reject: bool,
    /// Whether it lacks the `jhash` expression, which the scheduler `source-hash` needs.
    #[serde(default)]
    pub lacks_hash: bool,
}

/// Whose rules nftables holds in one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Tables {
    /// The table of kube-proxy's nftables mode.
    pub kube_proxy_nftables: bool,
    /// The NAT rules of kube-proxy's iptables mode, on the nft back end.
    pub kube_proxy_iptables: bool,
    /// The table of `nodegate proxy`.
    pub nodegate_proxy: bool,
    /// Whether the table `kube-proxy` exists and holds only the chains that nodegate keeps there in nftables mode.
    #[serde(default)]
    pub nodegate_nftables_mode: bool,
    /// The table of `nodegate iam`.
    pub nodegate_iam: bool,
}

/// A chain that filters forwarded packets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Forward {
    /// Its family, table and name.
    pub chain: String,
    /// Whether its policy is DROP.
    pub policy_drops: bool,
    /// Whether the chain jumps to `KUBE-FORWARD`, where a proxy in iptables or IPVS mode accepts Service traffic.
    pub has_kube_forward: bool,
    /// What the chain would do to a DNATed connection if no proxy's chains were there.
    pub without_kube_proxy: Outcome,
}

/// What a chain does to Service traffic, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    /// All of it passes.
    Accepted,
    /// It passes, unless it meets a rule that drops by address, interface or the like, as a network policy does.
    AcceptedUnlessMatched,
    /// It is dropped, unless it meets a rule that accepts by address, interface or the like, as flannel's does.
    DroppedUnlessMatched,
    /// All of it is dropped or rejected.
    Dropped,
}

/// Why a report could not be read.
#[derive(Debug, thiserror::Error)]
pub enum ParseError {
    /// The text is not a report.
    #[error("the node report is unreadable: {0}")]
    Malformed(#[from] serde_json::Error),
    /// The report has this other format version.
    #[error("the node report has format {0}, not {VERSION}; use one release on both sides")]
    Version(u32),
}

impl NodeReport {
    /// One line of JSON, under 4 KB.
    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Reads what [`to_json`](Self::to_json) wrote.
    pub fn from_json(text: &str) -> Result<Self, ParseError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        match serde_json::from_str::<Versioned>(text)?.version {
            VERSION => Ok(serde_json::from_str(text)?),
            other => Err(ParseError::Version(other)),
        }
    }

    /// Each family's facts, after its name.
    pub fn families(&self) -> [(&'static str, &FamilyReport); 2] {
        [("IPv4", &self.ipv4), ("IPv6", &self.ipv6)]
    }
}

/// Truncates `text`, and leaves out the characters that JSON would escape, so that its size as JSON is bounded too.
pub(super) fn shortened(text: &str) -> String {
    let is_plain = |it: &char| it.is_ascii() && !it.is_ascii_control() && !"\"\\".contains(*it);
    text.chars().filter(is_plain).take(MAX_TEXT_LEN).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unknown<T>() -> Fact<T> {
        Err("\u{1}é\"x".repeat(5000)).into()
    }

    #[test]
    fn the_longest_report_fits_a_termination_message_and_reads_back() {
        let forward = Fact::Known(Some(Forward {
            chain: shortened(&"x".repeat(600)),
            policy_drops: false,
            has_kube_forward: false,
            without_kube_proxy: Outcome::AcceptedUnlessMatched,
        }));
        let family = FamilyReport {
            in_use: unknown(),
            support: unknown(),
            forwarding: unknown(),
            bridge_netfilter: unknown(),
            tables: unknown(),
            kube_proxy_legacy: unknown(),
            forward_iptables_nft: forward.clone(),
            forward_iptables_legacy: forward.clone(),
            forward_nftables: forward,
        };
        let report = NodeReport {
            version: VERSION,
            kernel: "x".repeat(64),
            conntrack: unknown(),
            pod_bridge: unknown(),
            ipvs: unknown(),
            ipvs_reliance: Some(Fact::Known(IpvsReliance {
                arp: vec![[255u8; 4].into(); MAX_ADDRESSES],
                arp_count: 99_999,
                unrouted: Some([255u8; 16].into()),
            })),
            proxy_listens: Some(false),
            ipv4: family.clone(),
            ipv6: family,
        };
        assert!(report.to_json().len() < 4000, "{}", report.to_json().len());
        assert_eq!(NodeReport::from_json(&report.to_json()).unwrap(), report);
    }

    #[test]
    fn a_report_of_another_format_is_refused_by_its_version() {
        assert!(matches!(NodeReport::from_json(r#"{"version": 2}"#), Err(ParseError::Version(2))));
    }

    #[test]
    fn text_that_is_no_report_is_malformed() {
        for text in ["", "exec format error", "{}", r#"{"version": 1}"#] {
            assert!(matches!(NodeReport::from_json(text), Err(ParseError::Malformed(_))), "{text}");
        }
    }
}
