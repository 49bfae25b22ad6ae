//! Writes, repairs and removes nodegate's rules in the shared tables.

use netfilter::iptables::{BackEnd, Chains, TableId, TableName};
use netfilter::nft::Connection;
use netfilter::route::Routing;
use netfilter::{Error, Family};
use proxy_config::Mode;

use super::detect::{RuleLocation, find_kube_proxy_rules};
use super::{BackEnds, KUBE_PROXY_TABLE, Settings, edits, kube_proxy_table, names, rules};

/// The tables of one back end, in the order in which they are written. `nat` is last, because its rules are how the
/// owner of all three is recognised.
fn tables(back_end: BackEnd, family: Family) -> [TableId; 3] {
    [TableName::Mangle, TableName::Filter, TableName::Nat].map(|name| TableId { back_end, family, name })
}

fn all_tables(family: Family) -> impl Iterator<Item = TableId> {
    BackEnd::ALL.into_iter().flat_map(move |back_end| tables(back_end, family))
}

/// What [`repair`] found, from least to most serious.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Repair {
    /// The rules were correct.
    Unneeded,
    /// Only rules that accept or reject were rewritten.
    Filtering,
    /// Rules that DNAT depends on were rewritten, so some connections may have gone untranslated.
    Translation,
    /// kube-proxy is writing its own rules, so they were left alone.
    KubeProxyActive,
}

/// Restores nodegate's shared rules of one family, unless kube-proxy has rules there.
pub fn repair(
    connection: &mut Connection,
    family: Family,
    back_ends: &BackEnds,
    settings: &Settings,
) -> Result<Repair, Error> {
    if settings.mode == Mode::Nftables {
        let has_changed = kube_proxy_table::ensure(connection, family)?;
        return Ok(if has_changed { Repair::Translation } else { Repair::Unneeded });
    }
    let mut outcome = Repair::Unneeded;
    for table in all_tables(family) {
        let wanted = rules::wanted(table, back_ends, settings);
        if wanted.is_empty() {
            continue;
        }
        let ensure = |chains: &mut Chains| {
            // kube-proxy writes its `filter` table first, so that table may be the only sign of it so far.
            let sign = if table.name == TableName::Nat { names::SERVICES } else { names::FORWARD };
            let is_taken = chains.get(sign).is_some_and(|chain| names::written_by_kube_proxy(&chain.rules));
            (!is_taken).then(|| edits::ensure(table, chains, &wanted))
        };
        outcome = outcome.max(match table.edit(connection, ensure)? {
            (None, _) => return Ok(Repair::KubeProxyActive),
            (_, false) => Repair::Unneeded,
            (_, true) if table.name == TableName::Nat => Repair::Translation,
            (_, true) => Repair::Filtering,
        });
    }
    Ok(outcome)
}

/// Replaces kube-proxy's rules of one family with nodegate's, and removes nodegate's rules for any other mode.
/// Returns whether a rule that affects DNAT changed.
pub fn take_over(
    connection: &mut Connection,
    family: Family,
    back_ends: &BackEnds,
    settings: &Settings,
) -> Result<bool, Error> {
    let is_nftables = settings.mode == Mode::Nftables;
    let ipvs_filter = crate::ipvs::has_link(&mut Routing::open()?)?.then_some(names::IPVS_FILTER);
    let mut has_changed = is_nftables && kube_proxy_table::ensure(connection, family)?;
    for table in all_tables(family) {
        let wanted = rules::wanted(table, back_ends, settings);
        let replace = |chains: &mut Chains| {
            edits::ensure(table, chains, &wanted);
            let is_firewall = is_nftables && table.name == TableName::Filter;
            let accepts = if is_firewall { edits::needed_accepts(chains) } else { Vec::new() };
            let others = accepts.iter().copied().chain(ipvs_filter);
            let kept = Vec::from_iter(wanted.iter().map(|chain| chain.name).chain(others));
            (edits::remove_proxy_chains(chains, &kept), accepts)
        };
        let ((removed, accepts), is_edited) = table.edit(connection, replace)?;
        has_changed |= is_edited && table.name == TableName::Nat;
        log_removal(table, removed);
        for chain in accepts {
            tracing::warn!(
                "In {table} a policy or a rule discards packets, so the chain {chain} is kept. In nftables mode \
                 nothing brings it back after a reboot: accept that traffic in the host's own firewall, or use \
                 iptables mode"
            );
        }
    }
    Ok(!is_nftables && delete_kube_proxy_table(connection, family)? || has_changed)
}

/// Removes the chain of IPVS mode that [`take_over`] keeps while `kube-ipvs0` exists.
pub fn remove_ipvs_filter(connection: &mut Connection, family: Family) -> Result<(), Error> {
    all_tables(family).filter(|table| table.name == TableName::Filter).try_for_each(|table| {
        table.edit(connection, |chains| edits::remove_chain(chains, names::IPVS_FILTER)).map(drop)
    })
}

/// Removes nodegate's shared rules of one family and, with `including_kube_proxy`, kube-proxy's too.
pub fn remove(connection: &mut Connection, family: Family, including_kube_proxy: bool) -> Result<(), Error> {
    match including_kube_proxy {
        true => delete_kube_proxy_table(connection, family).map(drop)?,
        false => kube_proxy_table::remove_own_rules(connection, family)?,
    }
    for back_end in BackEnd::ALL {
        let is_in_use =
            !including_kube_proxy && RuleLocation::Iptables(back_end).has_kube_proxy(connection, family)?;
        for table in tables(back_end, family) {
            if is_in_use {
                table.edit(connection, edits::remove_own_rules)?;
            } else if let (removed, true) =
                table.edit(connection, |chains| edits::remove_proxy_chains(chains, &[]))?
            {
                log_removal(table, removed);
                table.delete_if_unused(connection)?;
            }
        }
    }
    Ok(())
}

/// If kube-proxy has written rules for this family, removes nodegate's confirming rules from the places that
/// kube-proxy did not overwrite itself. nodegate's tables are then inactive, even after its daemon stops.
pub fn yield_to_kube_proxy(connection: &mut Connection, family: Family) -> Result<(), Error> {
    let locations = find_kube_proxy_rules(connection, &[family])?;
    if locations.is_empty() {
        return Ok(());
    }
    if !locations.contains(&RuleLocation::Nftables) {
        kube_proxy_table::delete(connection, family)?;
    }
    for table in
        all_tables(family).filter(|table| !locations.contains(&RuleLocation::Iptables(table.back_end)))
    {
        table.edit(connection, edits::remove_confirmations)?;
    }
    Ok(())
}

fn delete_kube_proxy_table(connection: &mut Connection, family: Family) -> Result<bool, Error> {
    let existed = kube_proxy_table::delete(connection, family)?;
    if existed {
        tracing::info!("Removed the table {family} {KUBE_PROXY_TABLE}");
    }
    Ok(existed)
}

fn log_removal(table: TableId, chains: usize) {
    if chains > 0 {
        tracing::info!(chains, "Removed a proxy's old chains from {table}");
    }
}
