//! The sets in which rules count connections, and note those that a trace asks for. They are a part of table format 1.

use netfilter::nft::{Field, Set, SetKind, Side};
use routing::traffic::Outcome;

const SOURCE: Field = Field::Address(Side::Source);
const DESTINATION: Field = Field::Address(Side::Destination);

/// The sets for one kind of frontend. Each key is a frontend.
pub struct TrafficSets {
    /// A counter for each frontend that has had a connection with this outcome. Each outcome has its own set, so that
    /// a full one leaves room for the others.
    pub counters: &'static [(Outcome, Set)],
    /// The frontends that someone traces. The elements expire unless the trace renews them.
    pub traced: Set,
}

const fn dynamic(name: &'static str, key: &'static [Field]) -> Set {
    Set { name, key, kind: SetKind::Dynamic }
}

const ADDRESS_KEY: &[Field] = &[DESTINATION, Field::L4proto, Field::Dport];
const NODE_PORT_KEY: &[Field] = &[Field::L4proto, Field::Dport];

pub static ADDRESS: TrafficSets = TrafficSets {
    counters: &[
        (Outcome::Forwarded, dynamic("address-count-forwarded", ADDRESS_KEY)),
        (Outcome::NoEndpoints, dynamic("address-count-no-endpoints", ADDRESS_KEY)),
        (Outcome::NoLocalEndpoints, dynamic("address-count-no-local-endpoints", ADDRESS_KEY)),
        (Outcome::SourceNotAllowed, dynamic("address-count-source-not-allowed", ADDRESS_KEY)),
    ],
    traced: dynamic("address-traced", ADDRESS_KEY),
};

pub static NODE_PORT: TrafficSets = TrafficSets {
    counters: &[
        (Outcome::Forwarded, dynamic("nodeport-count-forwarded", NODE_PORT_KEY)),
        (Outcome::NoEndpoints, dynamic("nodeport-count-no-endpoints", NODE_PORT_KEY)),
        (Outcome::NoLocalEndpoints, dynamic("nodeport-count-no-local-endpoints", NODE_PORT_KEY)),
    ],
    traced: dynamic("nodeport-traced", NODE_PORT_KEY),
};

const fn connections(name: &'static str) -> Set {
    let key = &[SOURCE, Field::Sport, DESTINATION, Field::L4proto, Field::Dport];
    Set { name, key, kind: SetKind::SmallDynamic }
}

/// The connections to traced frontends that were refused or dropped in the last seconds. Conntrack never learns of them.
pub static TRACED_FAILURES: [(Outcome, Set); 3] = [
    (Outcome::NoEndpoints, connections("traced-no-endpoints")),
    (Outcome::NoLocalEndpoints, connections("traced-no-local-endpoints")),
    (Outcome::SourceNotAllowed, connections("traced-source-not-allowed")),
];

/// The counts that no counter holds any more, so that a restart does not lower a Service's total. No rule uses it.
///
/// The comment is the Service. The key is the high and low half of its hash, whose last two bits are replaced by the
/// position of the outcome in [`Outcome::VERDICTS`], and then those of the count.
pub static EARLIER_COUNTS: Set = dynamic("earlier-counts", &[Field::Constant(0); 4]);

/// The set for `outcome`, if there is one.
pub fn for_outcome(sets: &'static [(Outcome, Set)], outcome: Outcome) -> Option<&'static Set> {
    sets.iter().find(|(own, _)| *own == outcome).map(|(_, set)| set)
}

pub fn all() -> impl Iterator<Item = &'static Set> {
    let by_outcome = [ADDRESS.counters, NODE_PORT.counters, &TRACED_FAILURES].into_iter().flatten();
    by_outcome.map(|(_, set)| set).chain([&ADDRESS.traced, &NODE_PORT.traced, &EARLIER_COUNTS])
}
