//! What the host's firewall would do to Service traffic without a proxy's help.

use netfilter::forward::{self, Filter, Ignore, Prediction};

use netfilter::nft::Connection;
use netfilter::{Error, Family};

use super::facts::{Forward, Outcome, shortened};
use crate::shared::{KUBE_PROXY_TABLE, names};
use dataplane::sets;

/// Ignore the proxies' own chains. Also ignore Docker's bridges: they carry no pods, so Docker's accept rules for
/// them do not save Service traffic from its DROP policy.
const IGNORED: Ignore = Ignore {
    chain: names::is_proxy_chain,
    interface: |name| name == "docker0" || name.starts_with("br-") && name.len() == 15,
};

impl From<&Filter> for Forward {
    fn from(filter: &Filter) -> Self {
        Self {
            chain: shortened(&filter.name),
            policy_drops: filter.drops_by_default,
            has_kube_forward: filter.jumps_to(names::FORWARD),
            without_kube_proxy: match filter.predict(&IGNORED) {
                Prediction { is_dropped: false, has_exceptions: false } => Outcome::Accepted,
                Prediction { is_dropped: false, has_exceptions: true } => Outcome::AcceptedUnlessMatched,
                Prediction { is_dropped: true, has_exceptions: true } => Outcome::DroppedUnlessMatched,
                Prediction { is_dropped: true, has_exceptions: false } => Outcome::Dropped,
            },
        }
    }
}

/// Returns the `FORWARD` chain of iptables-nft, and the strictest of the other base chains on the forward hook.
pub fn in_nftables(connection: &mut Connection, family: Family) -> Result<[Option<Forward>; 2], Error> {
    let filters = forward::in_nftables(connection, family, &[KUBE_PROXY_TABLE, &sets::table(family).name])?;
    let (iptables, others): (Vec<_>, Vec<_>) =
        filters.iter().map(Forward::from).partition(|it| it.chain == format!("{family} filter FORWARD"));
    Ok([iptables, others].map(|chains| chains.into_iter().max_by_key(|chain| chain.without_kube_proxy)))
}

pub fn in_legacy(family: Family) -> Result<Option<Forward>, Error> {
    Ok(forward::in_legacy(family)?.as_ref().map(Forward::from))
}
