//! Recognises kube-proxy's rules and transactions in the shared tables. Nothing here writes.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use netfilter::iptables::{BUILT_IN, BackEnd, TableId, TableName};
use netfilter::nft::{Connection, Table};
use netfilter::{Error, Family};

use super::{KUBE_PROXY_TABLE, kube_proxy_table, names};

/// A place where kube-proxy keeps its NAT rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuleLocation {
    /// The table `kube-proxy`, in nftables mode.
    Nftables,
    /// The `nat` table of this back end, in iptables mode and partly in IPVS mode.
    Iptables(BackEnd),
}

impl RuleLocation {
    const ALL: [Self; 3] = [Self::Nftables, Self::Iptables(BackEnd::Nft), Self::Iptables(BackEnd::Legacy)];

    /// Whether kube-proxy has rules there. nodegate's rules, in chains of the same names, do not count.
    pub(crate) fn has_kube_proxy(self, connection: &mut Connection, family: Family) -> Result<bool, Error> {
        let Self::Iptables(back_end) = self else {
            return kube_proxy_table::belongs_to_kube_proxy(connection, family);
        };
        let nat = TableId { back_end, family, name: TableName::Nat };
        Ok(names::written_by_kube_proxy(&nat.read_chain(connection, names::SERVICES)?))
    }
}

/// Where kube-proxy has rules for any of these families.
pub fn find_kube_proxy_rules(
    connection: &mut Connection,
    families: &[Family],
) -> Result<Vec<RuleLocation>, Error> {
    let mut locations = Vec::new();
    for (location, family) in
        RuleLocation::ALL.into_iter().flat_map(|location| families.iter().map(move |it| (location, *it)))
    {
        if !locations.contains(&location) && location.has_kube_proxy(connection, family)? {
            locations.push(location);
        }
    }
    Ok(locations)
}

/// A number that changes when kube-proxy changes its rules in iptables-legacy, which sends no events.
pub fn kube_proxy_legacy_fingerprint(connection: &mut Connection, families: &[Family]) -> Result<u64, Error> {
    let mut hasher = DefaultHasher::new();
    for family in families {
        for name in [TableName::Nat, TableName::Filter] {
            let chains = TableId { back_end: BackEnd::Legacy, family: *family, name }.read(connection)?;
            for (name, chain) in chains.iter().filter(|(name, _)| names::is_proxy_chain(name)) {
                name.hash(&mut hasher);
                chain.rules.iter().for_each(|rule| rule.fingerprint().hash(&mut hasher));
            }
        }
    }
    Ok(hasher.finish())
}

fn touches(tables: &HashSet<Table>, name: &str) -> bool {
    tables.iter().any(|table| table.name == name)
}

/// Whether a transaction on these tables and chains looks like kube-proxy's, and not a CNI plugin's.
pub fn looks_like_kube_proxy(tables: &HashSet<Table>, chains: &HashSet<String>) -> bool {
    touches(tables, KUBE_PROXY_TABLE)
        || touches(tables, TableName::Nat.text()) && chains.iter().any(|chain| names::is_proxy_chain(chain))
}

/// Whether a transaction on these tables and chains may have changed nodegate's shared rules, or the rules before
/// them. Changes to network policies are frequent and do neither.
pub fn may_affect_shared_rules(tables: &HashSet<Table>, chains: &HashSet<String>) -> bool {
    let matters = |chain: &String| BUILT_IN.contains(&chain.as_str()) || names::is_proxy_chain(chain);
    touches(tables, KUBE_PROXY_TABLE)
        || touches(tables, TableName::Nat.text())
        || touches(tables, TableName::Filter.text()) && (chains.is_empty() || chains.iter().any(matters))
}

/// Whether `KUBE-FIREWALL`, of the kubelet or kube-proxy, blocks other hosts' traffic to 127.0.0.0/8.
pub fn loopback_is_guarded(connection: &mut Connection) -> bool {
    BackEnd::ALL.into_iter().any(|back_end| {
        let filter = TableId { back_end, family: Family::Ipv4, name: TableName::Filter };
        filter.read_chain(connection, "KUBE-FIREWALL").is_ok_and(|rules| !rules.is_empty())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a transaction on one chain looks like kube-proxy's, and whether it may affect the shared rules.
    fn classify(table: &'static str, chain: &str) -> (bool, bool) {
        let (tables, chains) = ([Table::new(Family::Ipv4, table)].into(), [chain.to_owned()].into());
        (looks_like_kube_proxy(&tables, &chains), may_affect_shared_rules(&tables, &chains))
    }

    #[test]
    fn a_change_to_a_service_chain_is_attributed_to_kube_proxy() {
        assert_eq!(classify("nat", "KUBE-SVC-ABC"), (true, true));
        assert_eq!(classify("kube-proxy", "services"), (true, true));
    }

    #[test]
    fn a_host_port_is_checked_but_not_attributed_to_kube_proxy() {
        assert_eq!(classify("nat", "CNI-HOSTPORT-DNAT"), (false, true));
    }

    #[test]
    fn a_network_policy_is_ignored() {
        assert_eq!(classify("filter", "cali-pi-abc"), (false, false));
    }
}
