//! Facts about this machine that decide whether the proxy can work on it.
//!
//! Taking them needs `CAP_NET_ADMIN` and nothing else, and changes no rule or setting. Asking nftables about an
//! expression makes the kernel load its module; the legacy back end is never made to load or create anything.

mod firewall;
mod machine;

use serde::{Deserialize, Serialize};

pub use firewall::{Forward, Outcome};

/// The format of a serialised [`NodeReport`].
pub const VERSION: u32 = 1;
/// Keeps the whole within the 4 KB of a termination message.
const LONGEST_REASON: usize = 100;

/// Something that may not have been readable. In JSON, the value itself or `{"unknown": "why"}`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Fact<T> {
    /// It could not be read.
    Unknown {
        /// Why not.
        unknown: String,
    },
    /// It was read.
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

/// All the facts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeReport {
    /// [`VERSION`].
    pub version: u32,
    /// The kernel's release.
    pub kernel: String,
    /// The table of tracked connections.
    pub conntrack: Fact<Conntrack>,
    /// A bridge with the name that a well-known network plugin gives the pods' one.
    pub pod_bridge: Fact<Option<String>>,
    /// Whether `kube-ipvs0`, the interface of kube-proxy's IPVS mode, exists.
    pub ipvs: Fact<bool>,
    /// The facts about IPv4.
    pub ipv4: FamilyReport,
    /// Those about IPv6.
    pub ipv6: FamilyReport,
}

/// How full the table of tracked connections is.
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
    /// Whether it forwards packets.
    pub forwarding: Fact<bool>,
    /// Whether bridged packets pass netfilter. False also without the module `br_netfilter`.
    pub bridge_netfilter: Fact<bool>,
    /// The rules of proxies that nftables holds.
    pub tables: Fact<Tables>,
    /// Whether iptables-legacy holds kube-proxy's translations.
    pub kube_proxy_legacy: Fact<bool>,
    /// `FORWARD` in iptables' nft back end, if that chain exists.
    pub forward_iptables_nft: Fact<Option<Forward>>,
    /// Likewise in its legacy back end.
    pub forward_iptables_legacy: Fact<Option<Forward>>,
    /// The strictest other chain on the forward hook, such as firewalld's. kube-proxy never overrode it.
    pub forward_nftables: Fact<Option<Forward>>,
}

/// What the kernel can do in one family.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Support {
    /// The first kernel option that it lacks, without which the proxy cannot serve the family.
    pub lacks: Option<String>,
    /// Whether it can reject a connection. Otherwise the proxy drops it.
    pub can_reject: bool,
}

/// Whose rules nftables holds in one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Tables {
    /// The table of kube-proxy's nftables mode.
    pub kube_proxy_nftables: bool,
    /// The translations of its iptables mode, on the nft back end.
    pub kube_proxy_iptables: bool,
    /// The table of `nodegate proxy`.
    pub nodegate_proxy: bool,
    /// Whether the table `kube-proxy` is the one that it keeps in nftables mode.
    #[serde(default)]
    pub nodegate_nftables_mode: bool,
    /// The table of `nodegate iam`.
    pub nodegate_iam: bool,
}

impl NodeReport {
    /// Surveys the calling thread's network namespace.
    pub fn take() -> Self {
        machine::survey()
    }

    /// One line of JSON, under 4 KB.
    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Reads what [`to_json`](Self::to_json) wrote.
    pub fn from_json(text: &str) -> Result<Self, String> {
        let unreadable = |error| format!("the survey is unreadable: {error}");
        let value: serde_json::Value = serde_json::from_str(text).map_err(unreadable)?;
        if value["version"] != VERSION {
            let version = shortened(&value["version"].to_string());
            return Err(format!(
                "the survey has format {version}, not {VERSION}; use one release on both sides"
            ));
        }
        serde_json::from_value(value).map_err(unreadable)
    }

    /// Each family's facts, after its name.
    pub fn families(&self) -> [(&'static str, &FamilyReport); 2] {
        [("IPv4", &self.ipv4), ("IPv6", &self.ipv6)]
    }
}

/// Bounds the text's size as JSON too, by leaving out what would be escaped.
fn shortened(text: &str) -> String {
    let is_plain = |it: &char| it.is_ascii() && !it.is_ascii_control() && !"\"\\".contains(*it);
    text.chars().filter(is_plain).take(LONGEST_REASON).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unknown<T>() -> Fact<T> {
        Err("\u{1}é\"x".repeat(5000)).into()
    }

    #[test]
    fn the_longest_survey_fits_a_termination_message_and_reads_back() {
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
        let survey = NodeReport {
            version: VERSION,
            kernel: "x".repeat(64),
            conntrack: unknown(),
            pod_bridge: unknown(),
            ipvs: unknown(),
            ipv4: family.clone(),
            ipv6: family,
        };
        assert!(survey.to_json().len() < 4000, "{}", survey.to_json().len());
        assert_eq!(NodeReport::from_json(&survey.to_json()), Ok(survey));
        assert!(NodeReport::from_json(r#"{"version": 2}"#).unwrap_err().contains("format 2"));
    }
}
