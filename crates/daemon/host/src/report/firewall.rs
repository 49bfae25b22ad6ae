//! What the host's firewall would do to Service traffic without a proxy's help.

use netfilter::forward::{Disregard, Fate, Filter};
use netfilter::iptables::legacy;
use netfilter::nft::Connection;
use netfilter::{Error, Family};
use serde::{Deserialize, Serialize};

use super::shortened;
use crate::shared::{KUBE_PROXY_TABLE, names};
use dataplane::sets;

/// Docker's bridges carry no pods, so the rules that it adds for them do not soften its DROP policy.
const DISREGARD: Disregard = Disregard {
    chain: names::is_a_proxys,
    interface: |name| name == "docker0" || name.starts_with("br-") && name.len() == 15,
};

/// A chain that filters forwarded packets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Forward {
    /// Its family, table and name.
    pub chain: String,
    /// Whether its policy is DROP.
    pub policy_drops: bool,
    /// Whether it leads to `KUBE-FORWARD`, where a proxy that is not in nftables mode accepts Service traffic.
    pub has_kube_forward: bool,
    /// What becomes of a translated connection without a proxy's chains.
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

impl From<&Filter> for Forward {
    fn from(filter: &Filter) -> Self {
        Self {
            chain: shortened(&filter.name),
            policy_drops: filter.drops_by_default,
            has_kube_forward: filter.leads_to(names::FORWARD),
            without_kube_proxy: match filter.fate(&DISREGARD) {
                Fate { is_dropped: false, has_exceptions: false } => Outcome::Accepted,
                Fate { is_dropped: false, has_exceptions: true } => Outcome::AcceptedUnlessMatched,
                Fate { is_dropped: true, has_exceptions: true } => Outcome::DroppedUnlessMatched,
                Fate { is_dropped: true, has_exceptions: false } => Outcome::Dropped,
            },
        }
    }
}

/// iptables' chain, and the strictest of the others.
pub fn in_nftables(connection: &mut Connection, family: Family) -> Result<[Option<Forward>; 2], Error> {
    let filters = connection.forward_filters(family, &[KUBE_PROXY_TABLE, &sets::table(family).name])?;
    let (iptables, others): (Vec<_>, Vec<_>) =
        filters.iter().map(Forward::from).partition(|it| it.chain == format!("{family} filter FORWARD"));
    Ok([iptables, others].map(|chains| chains.into_iter().max_by_key(|chain| chain.without_kube_proxy)))
}

pub fn in_legacy(family: Family) -> Result<Option<Forward>, Error> {
    Ok(legacy::forward_filter(family)?.as_ref().map(Forward::from))
}
