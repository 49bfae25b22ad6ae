//! The parts of a table that someone changed.

use std::collections::{BTreeMap, BTreeSet};

use netlink::wire::Message;

use super::Key;
use super::code::{chain, element, rule, set, table};
use super::element::decode_list;

/// The parts of one table that may have changed, by their names in the kernel.
#[derive(Debug, Default)]
pub struct Touched {
    /// Whether the table itself was created, deleted or given other flags.
    pub is_table: bool,
    /// The chains that were created, deleted or changed.
    pub chains: BTreeSet<String>,
    /// The sets that were created or deleted.
    pub sets: BTreeSet<String>,
    /// The keys of the elements that were added or deleted, by their set.
    pub elements: BTreeMap<String, BTreeSet<Key>>,
}

impl Touched {
    /// How many chains, sets and elements it names.
    pub fn count(&self) -> usize {
        self.chains.len() + self.sets.len() + self.elements.values().map(BTreeSet::len).sum::<usize>()
    }

    /// Adds all that `other` names.
    pub fn merge(&mut self, other: Self) {
        self.is_table |= other.is_table;
        self.chains.extend(other.chains);
        self.sets.extend(other.sets);
        for (set, keys) in other.elements {
            self.elements.entry(set).or_default().extend(keys);
        }
    }

    pub(super) fn note(&mut self, event: &Message<'_>) {
        let attributes = event.attributes();
        let name = |kind| attributes.text(kind).map(str::to_owned);
        match event.kind {
            table::NEW | table::DELETE => self.is_table = true,
            chain::NEW | chain::DELETE => self.chains.extend(name(chain::NAME)),
            rule::NEW | rule::DELETE => self.chains.extend(name(rule::CHAIN)),
            set::NEW | set::DELETE => self.sets.extend(name(set::NAME)),
            element::NEW | element::DELETE => {
                let keys = self.elements.entry(name(set::NAME).unwrap_or_default()).or_default();
                keys.extend(decode_list(attributes).map(|element| element.key));
            }
            _ => {}
        }
    }
}
