//! The tables that we share with kube-proxy and others: iptables' on both back ends, and the table `kube-proxy`.
//!
//! This module alone knows what in them is ours, kube-proxy's or neither. The takeover, the hand-back, `--cleanup`
//! and the survey for `doctor` and `install` all ask it.

mod back_ends;
mod edits;
mod kube_proxy_table;
pub mod names;
mod rules;

use std::collections::{BTreeSet, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use netfilter::iptables::{BUILT_IN, BackEnd, Chains, TableId, TableName};
use netfilter::nft::{Connection, Table};
use netfilter::{Error, Family};
use proxy_config::{Config, Mode};

pub use back_ends::BackEnds;
pub use kube_proxy_table::NAME as KUBE_PROXY_TABLE;

/// What our rules follow from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub mode: Mode,
    pub masquerade_mark: u32,
    pub can_reject: bool,
    /// The health-check ports of IPv4 and of IPv6, once they are known.
    pub health_ports: Option<[BTreeSet<u16>; 2]>,
}

impl Settings {
    pub fn new(config: &Config, can_reject: bool) -> Self {
        Self {
            mode: config.mode(),
            masquerade_mark: 1 << config.masquerade_bit(),
            can_reject,
            health_ports: None,
        }
    }
}

/// Where kube-proxy keeps its translations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    Nftables,
    /// In its iptables mode, and partly in IPVS mode.
    Iptables(BackEnd),
}

impl Store {
    const ALL: [Self; 3] = [Self::Nftables, Self::Iptables(BackEnd::Nft), Self::Iptables(BackEnd::Legacy)];

    /// Whether kube-proxy's rules are there. Ours, in chains of the same names, do not count.
    pub fn has_kube_proxy(self, connection: &mut Connection, family: Family) -> Result<bool, Error> {
        let Self::Iptables(back_end) = self else {
            return kube_proxy_table::is_kube_proxys(connection, family);
        };
        let nat = TableId { back_end, family, name: TableName::Nat };
        Ok(names::are_kube_proxys(&nat.read_chain(connection, names::SERVICES)?))
    }
}

/// Where kube-proxy has rules for any of these families.
pub fn kube_proxys_stores(connection: &mut Connection, families: &[Family]) -> Result<Vec<Store>, Error> {
    let mut stores = Vec::new();
    for (store, family) in
        Store::ALL.into_iter().flat_map(|store| families.iter().map(move |it| (store, *it)))
    {
        if !stores.contains(&store) && store.has_kube_proxy(connection, family)? {
            stores.push(store);
        }
    }
    Ok(stores)
}

/// A number that changes when kube-proxy changes its rules in iptables-legacy, which sends no events.
pub fn kube_proxys_legacy_fingerprint(
    connection: &mut Connection,
    families: &[Family],
) -> Result<u64, Error> {
    let mut hasher = DefaultHasher::new();
    for family in families {
        for name in [TableName::Nat, TableName::Filter] {
            let chains = TableId { back_end: BackEnd::Legacy, family: *family, name }.read(connection)?;
            for (name, chain) in chains.iter().filter(|(name, _)| names::is_a_proxys(name)) {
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
pub fn is_kube_proxys_work(tables: &HashSet<Table>, chains: &HashSet<String>) -> bool {
    touches(tables, KUBE_PROXY_TABLE)
        || touches(tables, TableName::Nat.text()) && chains.iter().any(|chain| names::is_a_proxys(chain))
}

/// Whether it may have changed our rules, or what stands before them. Network policies change often, and do not.
pub fn may_affect_ours(tables: &HashSet<Table>, chains: &HashSet<String>) -> bool {
    let matters = |chain: &String| BUILT_IN.contains(&chain.as_str()) || names::is_a_proxys(chain);
    touches(tables, KUBE_PROXY_TABLE)
        || touches(tables, TableName::Nat.text())
        || touches(tables, TableName::Filter.text()) && (chains.is_empty() || chains.iter().any(matters))
}

/// The nat table is written last, since its rules say whose all of them are.
fn tables(back_end: BackEnd, family: Family) -> [TableId; 3] {
    [TableName::Mangle, TableName::Filter, TableName::Nat].map(|name| TableId { back_end, family, name })
}

fn all_tables(family: Family) -> impl Iterator<Item = TableId> {
    BackEnd::ALL.into_iter().flat_map(move |back_end| tables(back_end, family))
}

/// What [`repair`] came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Repair {
    Unneeded,
    /// Only rules that accept or refuse were written.
    Filtering,
    /// Connections may have gone untranslated.
    Translation,
    /// kube-proxy is writing its rules, and they were left alone.
    MetKubeProxy,
}

/// Makes our rules of one family right, where kube-proxy has none.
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
            // It writes its filter table first, so that may be the only sign of it yet.
            let sign = if table.name == TableName::Nat { names::SERVICES } else { names::FORWARD };
            let is_taken = chains.get(sign).is_some_and(|chain| names::are_kube_proxys(&chain.rules));
            (!is_taken).then(|| edits::ensure(table, chains, &wanted))
        };
        outcome = outcome.max(match table.edit(connection, ensure)? {
            (None, _) => return Ok(Repair::MetKubeProxy),
            (_, false) => Repair::Unneeded,
            (_, true) if table.name == TableName::Nat => Repair::Translation,
            (_, true) => Repair::Filtering,
        });
    }
    Ok(outcome)
}

/// Puts our rules of one family in the place of kube-proxy's, and removes the rest of those and any of ours for
/// another mode. Returns whether anything that translates changed.
pub fn take_over(
    connection: &mut Connection,
    family: Family,
    back_ends: &BackEnds,
    settings: &Settings,
) -> Result<bool, Error> {
    let is_nftables = settings.mode == Mode::Nftables;
    let mut has_changed = is_nftables && kube_proxy_table::ensure(connection, family)?;
    for table in all_tables(family) {
        let wanted = rules::wanted(table, back_ends, settings);
        let replace = |chains: &mut Chains| {
            edits::ensure(table, chains, &wanted);
            let is_firewall = is_nftables && table.name == TableName::Filter;
            let accepts = if is_firewall { edits::needed_accepts(chains) } else { Vec::new() };
            let kept: Vec<_> = wanted.iter().map(|chain| chain.name).chain(accepts.iter().copied()).collect();
            (edits::sweep(chains, &kept), accepts)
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

/// Removes our rules of one family. Where kube-proxy has rules, they stay, unless `with_kube_proxys`.
pub fn remove(connection: &mut Connection, family: Family, with_kube_proxys: bool) -> Result<(), Error> {
    match with_kube_proxys {
        true => delete_kube_proxy_table(connection, family).map(drop)?,
        false => kube_proxy_table::withdraw(connection, family)?,
    }
    for back_end in BackEnd::ALL {
        let is_in_use = !with_kube_proxys && Store::Iptables(back_end).has_kube_proxy(connection, family)?;
        for table in tables(back_end, family) {
            if is_in_use {
                table.edit(connection, edits::withdraw)?;
            } else if let (removed, true) = table.edit(connection, |chains| edits::sweep(chains, &[]))? {
                log_removal(table, removed);
                table.delete_if_unused(connection)?;
            }
        }
    }
    Ok(())
}

/// If kube-proxy has synced this family, switches our tables off wherever it has not done so itself. Should we stop,
/// they then do nothing, as if it had started after us.
pub fn give_way(connection: &mut Connection, family: Family) -> Result<(), Error> {
    let stores = kube_proxys_stores(connection, &[family])?;
    if stores.is_empty() {
        return Ok(());
    }
    if !stores.contains(&Store::Nftables) {
        kube_proxy_table::delete(connection, family)?;
    }
    for table in all_tables(family).filter(|table| !stores.contains(&Store::Iptables(table.back_end))) {
        table.edit(connection, edits::switch_off)?;
    }
    Ok(())
}

/// Whether the kubelet or kube-proxy keeps neighbours from loopback.
pub fn loopback_is_guarded(connection: &mut Connection) -> bool {
    BackEnd::ALL.into_iter().any(|back_end| {
        let filter = TableId { back_end, family: Family::Ipv4, name: TableName::Filter };
        filter.read_chain(connection, "KUBE-FIREWALL").is_ok_and(|rules| !rules.is_empty())
    })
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
