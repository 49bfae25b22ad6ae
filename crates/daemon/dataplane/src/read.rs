//! Reads nodegate's tables from the kernel before a reconciliation.

use ipnet::IpNet;
use netfilter::nft::{Connection, Set, Snapshot};
use netfilter::{Error, Family};

use crate::layout::UNALLOCATED_CHAIN;
use crate::sets;

/// The contents of one family's table, or `None` if the table does not exist.
pub type TableSnapshot = (Family, Option<Snapshot>);

/// Reads nodegate's table of each of these families.
pub fn read_tables(connection: &mut Connection, families: &[Family]) -> Result<Vec<TableSnapshot>, Error> {
    let sets = sets::all();
    families.iter().map(|family| Ok((*family, connection.snapshot(&sets::table(*family), &sets)?))).collect()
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
        let (table, sets) = (sets::table(*family), sets::all());
        let is_copied = |set: &&&Set| snapshot.as_ref().is_some_and(|it| it.has_only_a_copy_of(set));
        let copied: Vec<_> = sets.iter().filter(is_copied).collect();
        for set in &copied {
            // Not fatal: reconciliation also creates the set, though it is then empty for a moment.
            if let Err(error) = connection.fill_from_copy(&table, set) {
                tracing::warn!("The set {} of {table} starts empty: {error}", set.name);
            }
        }
        if !copied.is_empty() {
            *snapshot = connection.snapshot(&table, &sets)?;
        }
    }
    Ok(found)
}
