//! Reconciles the parts of a table that belong to no route: the table itself, its sets, its fixed chains and any
//! leftovers.

use netfilter::nft::{Chain, Element, Key, Operation, Snapshot, Transaction, Value};
use netfilter::{Error, Family};
use routing::{Frontend, ServiceName};

use super::all_sets;
use super::batcher::{Batcher, Kernel};
use super::frontend_chain::Kind;
use super::layout::{Layout, UNALLOCATED_CHAIN};
use super::sets::{self, ADDRESS, FORMAT, NODE_PORT, SAME_BYTE, table};
use super::source_hash;
use super::support::Support;

/// Whether a table can be corrected in place.
pub fn is_usable(snapshot: &Snapshot) -> bool {
    !snapshot.is_dormant()
        && snapshot.comment().is_none_or(|comment| comment == FORMAT)
        && all_sets::list().iter().all(|set| snapshot.defines(set) != Some(false))
}

/// The contents of [`SAME_BYTE`].
pub fn same_byte_elements() -> impl Iterator<Item = Element> {
    (0..=u8::MAX).map(|byte| Element::new(Key::default().byte(byte).byte(byte), Value::None))
}

/// Gives each tier's set that the table lacks all members of the one below, here and in `snapshot`. Starting too high
/// only takes longer, while starting too low would leave endpoints out until the frontend's turn came.
fn fill_new_tiers(snapshot: &mut Snapshot) -> Vec<Operation> {
    let mut steps = Vec::new();
    for [lower, tier] in [&ADDRESS, &NODE_PORT].into_iter().flat_map(|sets| sets.larger_than.array_windows())
    {
        if snapshot.defines(tier).is_none() {
            for member in Vec::from_iter(snapshot.elements(lower).remaining()) {
                snapshot.elements(tier).push(&member);
                steps.push(Operation::AddElement(tier, member));
            }
            snapshot.elements(tier).sort();
        }
    }
    steps
}

/// One table during a reconciliation.
pub struct Reconciler {
    pub family: Family,
    /// The table's contents that have not been matched with anything wanted yet. `None` for a new table.
    pub snapshot: Option<Snapshot>,
    /// A chain to write once the routes are in.
    postponed: Option<Chain>,
}

impl Reconciler {
    /// Creates or corrects the table, its sets and its fixed chains.
    pub fn begin(
        batcher: &mut Batcher<'_, impl Kernel>,
        family: Family,
        mut snapshot: Option<Snapshot>,
        layout: &Layout,
        support: Support,
    ) -> Result<Self, Error> {
        let mut steps = Vec::new();
        if let Some(unusable) = snapshot.take_if(|snapshot| !is_usable(snapshot)) {
            let comment = unusable.comment();
            tracing::warn!(
                comment,
                "Rebuilding table {}: it is dormant, or has another format",
                table(family)
            );
            steps.push(Operation::DeleteTable);
        }
        if snapshot.is_none() {
            steps.push(Operation::AddTable(FORMAT));
        }
        let missing = support
            .sets()
            .into_iter()
            .filter(|set| snapshot.as_ref().and_then(|it| it.defines(set)).is_none());
        steps.extend(missing.map(Operation::AddSet));
        steps.extend(snapshot.iter_mut().flat_map(fill_new_tiers));
        for element in same_byte_elements() {
            if snapshot
                .as_mut()
                .is_none_or(|snapshot| snapshot.elements(&SAME_BYTE).take(&element.key).is_empty())
            {
                steps.push(Operation::AddElement(&SAME_BYTE, element));
            }
        }
        let (mut postponed, mut fixed) = (None, Vec::new());
        for mut chain in support.chains(layout, family) {
            match snapshot.as_mut().and_then(|snapshot| snapshot.chains.remove(&chain.name)) {
                Some(listed) if listed.equals(family, &chain) => continue,
                Some(listed) if !listed.has_hook(chain.hook) => {
                    fixed.push(Operation::DeleteBaseChain(chain.name.clone()))
                }
                _ => {}
            }
            // This chain drops traffic to ClusterIPs that nodegate does not know. Keep it empty until all Services
            // are loaded, so that IPVS's leftover virtual servers go on serving them meanwhile.
            if layout.has_ipvs_leftovers && chain.name == UNALLOCATED_CHAIN && !chain.rules.is_empty() {
                let rules = std::mem::take(&mut chain.rules);
                postponed = Some(Chain { rules, ..chain.clone() });
            }
            if source_hash::owns_chain(&chain.name) { &mut steps } else { &mut fixed }
                .push(Operation::WriteChain(chain));
        }
        // With the chains of `source-hash`, one transaction would be too large for a user namespace.
        if support != Support::default() {
            batcher.commit(family, std::mem::take(&mut steps))?;
        }
        batcher.commit(family, steps.into_iter().chain(fixed))?;
        Ok(Self { family, snapshot, postponed })
    }

    /// Deletes everything that is left in the snapshot, and adds its frontends to `retired`. The UDP ones also go to
    /// `removed`.
    pub fn finish(
        self,
        batcher: &mut Batcher<'_, impl Kernel>,
        support: Support,
        removed: &mut Vec<Frontend>,
        retired: &mut Vec<(Frontend, ServiceName)>,
    ) -> Result<(), Error> {
        batcher.commit(self.family, self.postponed.map(Operation::WriteChain))?;
        let Some(mut snapshot) = self.snapshot else { return Ok(()) };
        let (table, sets) = (table(self.family), support.sets());
        for set in &sets {
            for element in snapshot.elements(set).remaining() {
                removed.extend(sets::udp_frontend(self.family, set, &element.key));
                let service = element.comment().and_then(ServiceName::parse);
                retired.extend(
                    service.and_then(|it| Some((sets::frontend_of(self.family, set, &element.key)?, it))),
                );
                batcher.push(None, Transaction::on(&table, [Operation::DeleteElement(set, element.key)]))?;
            }
        }
        let unknown_sets = snapshot.set_names().filter(|name| all_sets::named(name).is_none());
        let mut steps: Vec<_> = unknown_sets.map(|name| Operation::DeleteSet(name.to_owned())).collect();
        // The frontends' chains jump to no other chain and may number thousands, so they are deleted in batches. Chains
        // that someone else added may jump to each other, so they must be deleted in one transaction.
        let (frontend_chains, foreign_chains): (Vec<_>, Vec<_>) =
            snapshot.chains.into_keys().partition(|name| Kind::of_chain(name).is_some());
        steps.extend(foreign_chains.into_iter().map(Operation::DeleteChain));
        // A frontend's chain may refer to a restored copy of a set, which cannot be deleted until the chain is
        // flushed.
        for name in frontend_chains.iter().filter(|_| !steps.is_empty()) {
            batcher.push(None, Transaction::on(&table, [Operation::FlushChain(name.clone())]))?;
        }
        batcher.commit(self.family, steps)?;
        frontend_chains
            .into_iter()
            .try_for_each(|name| batcher.push(None, Transaction::on(&table, [Operation::DeleteChain(name)])))
    }
}
