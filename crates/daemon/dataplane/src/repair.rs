//! Undoes another program's edits by reading only what it touched.

use std::collections::{BTreeMap, HashMap, HashSet};

use netfilter::nft::{Chain, Connection, Key, Operation, Set, Snapshot, Touched, Transaction};
use netfilter::{Error, Family};
use routing::Frontend;

use crate::all_sets;
use crate::batcher::{Batcher, Written};
use crate::entries::Entries;
use crate::read::TableSnapshot;
use crate::reconcile::{is_usable, same_byte_elements};
use crate::sets::{self, RESOURCE_VERSIONS, SAME_BYTE};
use crate::support::Support;
use crate::{Dataplane, frontend_chain};

/// With more parts to check than this, a reconciliation is quicker.
const MAX_SUSPECTS: usize = 50_000;

/// The parts of nodegate's tables that may be wrong.
#[derive(Debug, Default)]
pub struct Suspects(BTreeMap<Family, Touched>);

impl Suspects {
    /// The parts that were touched in one family's table. No element of a dynamic set is wrong, and a trace writes some.
    pub fn of(family: Family, mut touched: Touched) -> Self {
        touched.elements.retain(|name, _| all_sets::named(name).is_none_or(|set| !set.kind.is_dynamic()));
        Self([(family, touched)].into())
    }

    /// Adds all of `other`.
    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(family, touched)| self.0.entry(family).or_default().merge(touched));
    }

    /// Whether there is nothing to check.
    pub fn is_empty(&self) -> bool {
        self.0.values().all(|touched| !touched.is_table && touched.count() == 0)
    }

    /// Whether only [`Dataplane::reconcile`] can put it right: a table or one of its sets was replaced, or most of it
    /// is wrong.
    pub fn need_reconciliation(&self) -> bool {
        self.0.values().any(|touched| {
            touched.is_table
                || touched.count() > MAX_SUSPECTS
                || touched.sets.iter().any(|name| all_sets::named(name).is_some())
        })
    }
}

impl Dataplane {
    /// The parts of `found` that differ from the record. They are only suspects, since changes may have been applied
    /// while the tables were being read.
    pub fn compare(&self, found: Vec<TableSnapshot>) -> Suspects {
        let mut suspects = Suspects::default();
        for (family, snapshot) in found {
            let touched = suspects.0.entry(family).or_default();
            let has_all_sets = |it: &Snapshot| {
                Support::found_in(it) == self.support
                    && self.support.sets().iter().all(|set| it.defines(set).is_some())
            };
            let Some(mut snapshot) = snapshot.filter(|it| is_usable(it) && has_all_sets(it)) else {
                touched.is_table = true;
                continue;
            };
            for chain in self.support.chains(&self.layout, family) {
                if !snapshot.chains.remove(&chain.name).is_some_and(|listed| listed.equals(family, &chain)) {
                    touched.chains.insert(chain.name);
                }
            }
            let mut steps = Vec::new();
            for frontend in self.installed.frontends().filter(|frontend| sets::family(*frontend) == family) {
                let (mut listed, wanted) =
                    (Entries::taken_from(&mut snapshot, frontend), self.entries(frontend));
                listed.adopt_chains(frontend, &wanted, &mut snapshot);
                listed.steps_to(wanted, &mut steps);
                if steps.len() > MAX_SUSPECTS {
                    touched.is_table = true;
                    break;
                }
            }
            let missing =
                same_byte_elements().filter(|it| snapshot.elements(&SAME_BYTE).take(&it.key).is_empty());
            steps.extend(missing.map(|element| Operation::AddElement(&SAME_BYTE, element)));
            for set in self.support.sets() {
                let extra = snapshot.elements(set).remaining().take(MAX_SUSPECTS + 1);
                steps.extend(extra.map(|element| Operation::DeleteElement(set, element.key)));
            }
            let stored = self.versions.stored.iter().filter(|_| self.versions.family == Some(family));
            steps.extend(stored.map(|key| Operation::DeleteElement(&RESOURCE_VERSIONS, *key)));
            steps.into_iter().for_each(|step| note_step(touched, step));
            touched
                .sets
                .extend(snapshot.set_names().filter(|it| all_sets::named(it).is_none()).map(str::to_owned));
            touched.chains.extend(snapshot.chains.into_keys());
        }
        suspects
    }

    /// Reads each suspect, and corrects it if it differs from the record. They must not
    /// [need a reconciliation](Suspects::need_reconciliation). `None` if it turns out that they do. The record stays
    /// right after an error, so the repair may be tried again.
    pub fn repair(
        &mut self,
        connection: &mut Connection,
        suspects: &Suspects,
    ) -> Result<Option<Written>, Error> {
        let mut plans = Vec::new();
        for (&family, touched) in &suspects.0 {
            if !self.families.contains(&family) {
                continue;
            }
            let mut plan = Plan::default();
            if !touched.chains.is_empty() {
                let fixed = self.support.chains(&self.layout, family);
                if self.has_renamed_chain(connection, family, &fixed, touched)? {
                    return Ok(None);
                }
                self.plan_chains(connection, family, fixed, touched, &mut plan)?;
            }
            for (set, keys) in
                touched.elements.iter().filter_map(|(name, keys)| Some((all_sets::named(name)?, keys)))
            {
                self.plan_elements(connection, family, set, keys.iter().copied(), &mut plan)?;
            }
            for name in touched.sets.iter().cloned() {
                let exists = connection.has_named_set(&sets::table(family), &name)?;
                plan.deletions.extend(exists.then_some(Operation::DeleteSet(name)));
            }
            plans.push((family, plan));
        }
        let mut batcher = Batcher::new(connection, false);
        for (family, Plan { fixed_chains, parts, deletions, removed_udp }) in plans {
            batcher.commit(family, fixed_chains)?;
            for part in parts {
                batcher.push(None, Transaction::on(&sets::table(family), part))?;
            }
            batcher.commit(family, deletions)?;
            self.removed_udp.extend(removed_udp);
        }
        batcher.finish().map(Some)
    }

    /// A chain that was renamed is reported only under its new name, so look for a missing one.
    fn has_renamed_chain(
        &self,
        connection: &mut Connection,
        family: Family,
        fixed: &[Chain],
        touched: &Touched,
    ) -> Result<bool, Error> {
        let mut ours = HashSet::<_>::from_iter(fixed.iter().map(|chain| chain.name.clone()));
        ours.extend(self.installed.chain_names(family == Family::Ipv6));
        if touched.chains.iter().all(|name| ours.contains(name)) {
            return Ok(false);
        }
        for present in connection.chain_names(&sets::table(family))? {
            ours.remove(&present);
        }
        Ok(ours.iter().any(|missing| !touched.chains.contains(missing)))
    }

    fn plan_chains(
        &self,
        connection: &mut Connection,
        family: Family,
        fixed: Vec<Chain>,
        touched: &Touched,
        plan: &mut Plan,
    ) -> Result<(), Error> {
        let (table, by_name) = (sets::table(family), |chain: Chain| (chain.name.clone(), chain));
        let mut fixed: HashMap<_, _> = fixed.into_iter().map(by_name).collect();
        for name in touched.chains.iter().cloned() {
            let (is_fixed, mut listed) = (fixed.contains_key(&name), connection.chain(&table, &name)?);
            let Some(wanted) = fixed.remove(&name).or_else(|| self.frontend_chain(family, &name)) else {
                plan.deletions.extend(listed.map(|_| Operation::DeleteChain(name)));
                continue;
            };
            let mut steps = Vec::new();
            if let Some(listed) = &mut listed {
                listed.rules = connection.rules(&table, &name)?;
                if listed.equals(family, &wanted) {
                    continue;
                }
                steps.extend((!listed.has_hook(wanted.hook)).then_some(Operation::DeleteBaseChain(name)));
            }
            steps.push(Operation::WriteChain(wanted));
            if is_fixed { plan.fixed_chains.extend(steps) } else { plan.parts.push(steps) }
        }
        Ok(())
    }

    fn frontend_chain(&self, family: Family, name: &str) -> Option<Chain> {
        self.entries(frontend_chain::frontend_of(family, name)?)
            .into_chains()
            .find(|chain| chain.name == name)
    }

    /// `keys` must be sorted, so that those of one frontend are adjacent.
    fn plan_elements(
        &mut self,
        connection: &mut Connection,
        family: Family,
        set: &'static Set,
        keys: impl Iterator<Item = Key>,
        plan: &mut Plan,
    ) -> Result<(), Error> {
        let keys: Vec<_> = keys.map(|key| (sets::frontend_of(family, set, &key), key)).collect();
        for keys in keys.chunk_by(|one, next| one.0 == next.0) {
            let wanted: Vec<_> = match keys[0].0 {
                Some(frontend) => self.entries(frontend).into_elements_of(set).collect(),
                None => same_byte_elements().filter(|_| *set == SAME_BYTE).collect(),
            };
            let mut wanted: HashMap<_, _> =
                wanted.into_iter().map(|element| (element.key, element)).collect();
            let mut steps = Vec::new();
            for (_, key) in keys {
                let (listed, wanted) =
                    (connection.element(&sets::table(family), set, key)?, wanted.remove(key));
                if *set == RESOURCE_VERSIONS && self.versions.family == Some(family) {
                    // The next change replaces whatever is there.
                    self.versions.stored.retain(|stored| stored != key);
                    self.versions.stored.extend(listed.map(|_| *key));
                } else if listed != wanted {
                    plan.removed_udp.extend(sets::udp_frontend(family, set, key));
                    steps.extend(listed.map(|_| Operation::DeleteElement(set, *key)));
                    steps.extend(wanted.map(|element| Operation::AddElement(set, element)));
                }
            }
            plan.parts.push(steps);
        }
        Ok(())
    }
}

/// The corrections to one table, in the order in which they are committed.
#[derive(Default)]
struct Plan {
    /// These may jump to each other, so they share a transaction.
    fixed_chains: Vec<Operation>,
    /// The frontends' chains, and then the elements that may jump to them.
    parts: Vec<Vec<Operation>>,
    /// Other programs' chains and sets, once nothing of nodegate's refers to them.
    deletions: Vec<Operation>,
    removed_udp: Vec<Frontend>,
}

fn note_step(touched: &mut Touched, step: Operation) {
    let (set, key) = match step {
        Operation::AddElement(set, element) => (set, element.key),
        Operation::DeleteElement(set, key) => (set, key),
        Operation::WriteChain(chain) => return touched.chains.extend([chain.name]),
        _ => return,
    };
    touched.elements.entry(set.kernel_name().into_owned()).or_default().insert(key);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lease_of_a_trace_is_no_suspect() {
        let is_suspect = |set: &str| {
            let mut touched = Touched::default();
            touched.elements.entry(set.to_owned()).or_default().insert(Key::default());
            !Suspects::of(Family::Ipv4, touched).is_empty()
        };
        assert_eq!(["address-traced", "address-served"].map(is_suspect), [false, true]);
    }
}
