//! Reads nodegate's tables from the kernel before a reconciliation.

use std::collections::HashMap;

use ipnet::IpNet;
use netfilter::nft::{Connection, Set, SetKind, Snapshot, StoredElements, Table};
use netfilter::{Error, Family};
use routing::Frontend;

use crate::all_sets;
use crate::layout::{SERVICES_CHAIN, UNALLOCATED_CHAIN};
use crate::pick;
use crate::sets::{self, ADDRESS, FrontendSets, NODE_PORT};
use crate::support::Support;

/// The contents of one family's table, or `None` if the table does not exist.
pub type TableSnapshot = (Family, Option<Snapshot>);

/// A map that may have more elements than this is read by key, which is then quicker than listing it.
const MAX_LISTED: usize = 65_536;
/// How many slots one request asks for.
const SLOTS_PER_REQUEST: u32 = 32;

/// How much of a large map of endpoints is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// The slots of each served frontend, up to the first empty one. This takes linear time, and misses only what
    /// another program has added or cut off. [`may_hold_more`] tells if it may have.
    Slots,
    /// Every element. This takes quadratic time.
    Everything,
}

/// Reads nodegate's table of each of these families.
pub fn read_tables(
    connection: &mut Connection,
    families: &[Family],
    coverage: Coverage,
) -> Result<Vec<TableSnapshot>, Error> {
    families.iter().map(|family| Ok((*family, read_table(connection, *family, coverage)?))).collect()
}

fn read_table(
    connection: &mut Connection,
    family: Family,
    coverage: Coverage,
) -> Result<Option<Snapshot>, Error> {
    let (table, mut others) = (sets::table(family), sets::required());
    others.retain(|set| set.kind != SetKind::AddrPortMap);
    let Some(mut snapshot) = connection.snapshot(&table, &others)? else { return Ok(None) };
    for set in Support::found_in(&snapshot).optional_sets().filter(|set| !set.kind.is_dynamic()) {
        *snapshot.elements(set) = connection.stored_elements(&table, set)?;
    }
    for sets in [&ADDRESS, &NODE_PORT] {
        let capacities = capacities(family, &mut snapshot, sets);
        for (pool, users) in [(&sets.any, &sets.served), (&sets.local, &sets.external_local)] {
            let users = Vec::from_iter(members(family, &mut snapshot, users));
            for map in pool.shards {
                let is_in_map = |it: &Frontend| matches!(it, Frontend::Port(address, ..) if pool.endpoints(*address) == map);
                let frontends = Vec::from_iter(users.iter().copied().filter(is_in_map));
                let capacity = |it: &Frontend| capacities.get(it).copied().unwrap_or(pick::capacity(0));
                let is_large = frontends.iter().map(capacity).sum::<usize>() > MAX_LISTED;
                let (slots, count) =
                    if coverage == Coverage::Slots && is_large && snapshot.defines(map) == Some(true) {
                        read_slots(connection, &table, map, &frontends)?
                    } else {
                        Default::default()
                    };
                // A map in which no slot was found is most likely empty, and so quick to list.
                *snapshot.elements(map) =
                    if count == 0 { connection.stored_elements(&table, map)? } else { slots };
                snapshot.may_hold_more |= count > 0 && connection.element_count(&table, map)? != Some(count);
            }
        }
    }
    Ok(Some(snapshot))
}

/// The frontends that have an element in `set`.
fn members(family: Family, snapshot: &mut Snapshot, set: &'static Set) -> impl Iterator<Item = Frontend> {
    snapshot.elements(set).remaining().filter_map(move |element| sets::frontend_of(family, set, &element.key))
}

/// The most endpoints that each frontend above the lowest tier can have.
fn capacities(
    family: Family,
    snapshot: &mut Snapshot,
    sets: &'static FrontendSets,
) -> HashMap<Frontend, usize> {
    let mut capacities = HashMap::new();
    for (tier, set) in (1..).zip(&sets.larger_than) {
        capacities.extend(members(family, snapshot, set).map(|frontend| (frontend, pick::capacity(tier))));
    }
    capacities
}

/// Reads each frontend's slots up to the first empty one, and counts them.
fn read_slots(
    connection: &mut Connection,
    table: &Table,
    map: &Set,
    frontends: &[Frontend],
) -> Result<(StoredElements, usize), Error> {
    let (mut slots, mut count) = (StoredElements::default(), 0);
    for frontend in frontends.iter().copied().map(sets::key) {
        for first in (0..routing::MAX_ENDPOINTS as u32).step_by(SLOTS_PER_REQUEST as usize) {
            let keys = (first..first + SLOTS_PER_REQUEST).map(|slot| frontend.number(slot));
            let found = connection.elements_until_missing(table, map, keys)?;
            found.iter().for_each(|element| slots.push(element));
            count += found.len();
            if found.len() < SLOTS_PER_REQUEST as usize {
                break;
            }
        }
    }
    slots.sort();
    Ok((slots, count))
}

/// Whether the tables may hold elements that only [`Coverage::Everything`] finds.
pub fn may_hold_more(found: &[TableSnapshot]) -> bool {
    found.iter().flat_map(|(_, snapshot)| snapshot).any(|snapshot| snapshot.may_hold_more)
}

/// Whether any table has ever carried Services. It reads only one chain's name.
pub fn has_services(connection: &mut Connection, families: &[Family]) -> Result<bool, Error> {
    families.iter().try_fold(false, |has, family| {
        Ok(has || connection.has_chain(&sets::table(*family), SERVICES_CHAIN)?)
    })
}

/// Whether the tables hold no Services: they do not exist, or only `--init-only` has written to them.
pub fn are_blank(found: &[TableSnapshot]) -> bool {
    found.iter().all(|(_, snapshot)| snapshot.as_ref().is_none_or(Snapshot::has_no_sets))
}

/// The ServiceCIDRs whose unallocated addresses the tables drop.
pub fn read_service_networks(connection: &mut Connection, families: &[Family]) -> Result<Vec<IpNet>, Error> {
    let read = |family: &Family| connection.matched_networks(&sets::table(*family), UNALLOCATED_CHAIN);
    Ok(families.iter().map(read).collect::<Result<Vec<_>, _>>()?.concat())
}

/// Recreates sets that were renamed by a save and restore through `nft` (see [`Set::kernel_name`]), with the
/// elements of the restored copy. The rules can then switch to the real set without losing a connection or a
/// client's session affinity. Returns the updated snapshots.
pub fn adopt_copies(
    connection: &mut Connection,
    mut found: Vec<TableSnapshot>,
) -> Result<Vec<TableSnapshot>, Error> {
    for (family, snapshot) in &mut found {
        let (table, sets) = (sets::table(*family), all_sets::list());
        let is_copied = |set: &&&Set| snapshot.as_ref().is_some_and(|it| it.has_only_a_copy_of(set));
        let copied: Vec<_> = sets.iter().filter(is_copied).collect();
        for set in &copied {
            // Not fatal: reconciliation also creates the set, though it is then empty for a moment.
            if let Err(error) = connection.fill_from_copy(&table, set) {
                tracing::warn!("The set {} of {table} starts empty: {error}", set.name);
            }
        }
        if !copied.is_empty() {
            *snapshot = read_table(connection, *family, Coverage::Everything)?;
        }
    }
    Ok(found)
}
