//! The contents of an iptables table, in the same form for both back ends.

use std::collections::BTreeMap;

use super::rule::Rule;
use crate::verdict::Verdict;

/// The chains of a table, by name.
pub type Chains = BTreeMap<String, Chain>;

/// A chain with its rules.
#[derive(Clone, Debug, Default)]
pub struct Chain {
    /// Whether its policy is `DROP`.
    pub drops_by_default: bool,
    /// The rules, in order. An edit may remove listed rules and insert new ones, but must not reorder the listed
    /// ones.
    pub rules: Vec<Entry>,
}

/// A rule that the kernel holds, or one that is to be added.
#[derive(Clone, Debug)]
pub struct Entry {
    /// What it does with a packet that it matches.
    pub verdict: Verdict,
    /// The text of its `comment` match.
    pub comment: Option<Box<str>>,
    pub(super) origin: Origin,
}

#[derive(Clone, Debug)]
pub(super) enum Origin {
    /// A rule that was read. `id` is its handle in nftables, or its index in a legacy table.
    Listed {
        id: u64,
        fingerprint: u64,
    },
    New(Rule),
}

impl From<Rule> for Entry {
    fn from(rule: Rule) -> Self {
        Self { verdict: rule.verdict(), comment: rule.comment().map(Into::into), origin: Origin::New(rule) }
    }
}

impl Entry {
    /// A hash of a listed rule's matches and target. `None` for a new rule.
    pub fn fingerprint(&self) -> Option<u64> {
        if let Origin::Listed { fingerprint, .. } = self.origin { Some(fingerprint) } else { None }
    }

    pub(super) fn id(&self) -> Option<u64> {
        if let Origin::Listed { id, .. } = self.origin { Some(id) } else { None }
    }
}

/// The ids of each chain's rules, kept to find out what an edit changed. A new rule has no id.
pub(super) type RuleIds = BTreeMap<String, Vec<Option<u64>>>;

pub(super) fn rule_ids(chains: &Chains) -> RuleIds {
    let ids = |chain: &Chain| chain.rules.iter().map(Entry::id).collect();
    chains.iter().map(|(name, chain)| (name.clone(), ids(chain))).collect()
}
