//! The sets and fixed chains of `round-robin`, `source-hash` and ejections. The tables have them only while a route needs them, so
//! a node that uses none pays nothing.

use netfilter::Family;
use netfilter::nft::{Chain, Operation, Set, Snapshot};
use routing::{Route, Schedule};

use crate::chain_steps::chain_steps;
use crate::{Layout, ejection, round_robin, sets, source_hash};

/// For which of them the tables are prepared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Support {
    pub round_robin: bool,
    pub source_hash: bool,
    pub ejection: bool,
}

impl Support {
    pub const FULL: Self = Self { round_robin: true, source_hash: true, ejection: true };

    /// What a route needs. An affinity chain does its own scheduling.
    pub fn needed_by(route: &Route) -> Self {
        let schedule = route.forward().filter(|it| it.affinity.is_none()).map(|it| it.schedule);
        Self {
            round_robin: matches!(schedule, Some(Schedule::RoundRobin { .. })),
            source_hash: schedule == Some(Schedule::SourceHash),
            ejection: route.forward().is_some_and(|it| !it.ejections.is_empty()),
        }
    }

    /// What a table has at least a part of.
    pub fn found_in(snapshot: &Snapshot) -> Self {
        Self {
            round_robin: round_robin::maps().any(|set| snapshot.defines(set).is_some()),
            source_hash: source_hash::sets().any(|set| snapshot.defines(set).is_some()),
            ejection: ejection::sets().any(|set| snapshot.defines(set).is_some()),
        }
    }

    pub fn union(self, other: Self) -> Self {
        Self {
            round_robin: self.round_robin | other.round_robin,
            source_hash: self.source_hash | other.source_hash,
            ejection: self.ejection | other.ejection,
        }
    }

    /// Every set of a table. The kernel searches them in order, so the optional ones come last.
    pub fn sets(self) -> Vec<&'static Set> {
        sets::required().into_iter().chain(self.optional_sets()).collect()
    }

    /// The sets that not every table has.
    pub fn optional_sets(self) -> impl Iterator<Item = &'static Set> {
        let for_source_hash = self.source_hash.then(source_hash::sets).into_iter().flatten();
        let for_ejections = self.ejection.then(ejection::sets).into_iter().flatten();
        for_source_hash
            .chain(for_ejections)
            .chain(self.round_robin.then(round_robin::maps).into_iter().flatten())
    }

    /// Every fixed chain of a table.
    pub fn chains(self, layout: &Layout, family: Family) -> Vec<Chain> {
        let mut chains = layout.chains(family);
        if self.source_hash {
            source_hash::add_chains(&mut chains);
        }
        if self.ejection {
            ejection::add_rules(&mut chains);
        }
        chains
    }

    /// The steps that give a table `wanted` instead.
    pub fn steps_to(self, wanted: Self, layout: &Layout, family: Family) -> Vec<Operation> {
        let (old, new) = (self.sets(), wanted.sets());
        let mut steps = chain_steps(&self.chains(layout, family), wanted.chains(layout, family));
        steps.extend(new.iter().filter(|set| !old.contains(set)).map(|set| Operation::AddSet(set)));
        let unused = old.iter().filter(|set| !new.contains(set));
        steps.extend(unused.map(|set| Operation::DeleteSet(set.kernel_name().into_owned())));
        steps
    }
}
