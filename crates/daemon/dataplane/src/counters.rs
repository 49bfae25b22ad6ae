//! Reads the counts of connections from the kernel, and keeps there those whose counters are gone.
//!
//! A frontend's first connection adds its counter, which stays until it is deleted. One that expired could come back
//! between two readings with any value, and nobody could tell that from a rise.

use std::collections::{HashMap, HashSet};

use netfilter::nft::{Connection, Counter, Element, Key, Operation, Set, Transaction, Value};
use netfilter::{Error, Family};
use routing::traffic::{Counts, Outcome};
use routing::{Frontend, ServiceName};

use crate::hash::stable_hash;
use crate::sets::{self, ADDRESS, NODE_PORT};
use crate::traffic_sets::EARLIER_COUNTS;

/// A transaction holds up the proxy's changes, so it is kept short.
const MAX_STEPS: usize = 500;

/// The counters in the kernel. While packets add new ones, it may miss some.
#[derive(Default)]
pub struct Listing {
    /// The counts of each frontend that has a counter.
    pub counts: HashMap<Frontend, Counts>,
    /// The name of a set that has no room for a further frontend, if there is one.
    pub full_set: Option<&'static str>,
}

/// Lists all counters.
pub fn list(connection: &mut Connection, families: &[Family]) -> Result<Listing, Error> {
    let mut listing = Listing::default();
    for &family in families {
        for (outcome, set) in [&ADDRESS, &NODE_PORT].into_iter().flat_map(|sets| sets.traffic.counters) {
            let mut len = 0;
            connection.counters(&sets::table(family), set, |Counter { key, packets, .. }| {
                len += 1;
                if let Some(frontend) = sets::frontend_of(family, set, &key) {
                    listing.counts.entry(frontend).or_default()[*outcome] = packets;
                }
            })?;
            if set.kind.dynamic_size().is_some_and(|size| len >= size) {
                listing.full_set = Some(set.name);
            }
        }
    }
    Ok(listing)
}

fn sets_of(frontend: Frontend) -> &'static [(Outcome, Set)] {
    if let Frontend::Port(address, ..) = frontend { sets::for_address(address).traffic.counters } else { &[] }
}

/// Reads one frontend's counters by their key.
pub fn read(connection: &mut Connection, frontend: Frontend) -> Result<Counts, Error> {
    let (table, mut counts) = (sets::table(sets::family(frontend)), Counts::default());
    for (outcome, set) in sets_of(frontend) {
        counts[*outcome] = connection.counter(&table, set, &sets::key(frontend))?.map_or(0, |it| it.packets);
    }
    Ok(counts)
}

fn commit(
    connection: &mut Connection,
    steps: impl Iterator<Item = (Family, Operation)>,
) -> Result<(), Error> {
    let mut transaction = Transaction::default();
    for (family, step) in steps {
        transaction.push(&sets::table(family), step);
        if transaction.len() == MAX_STEPS {
            connection.commit(&std::mem::take(&mut transaction))?;
        }
    }
    connection.commit(&transaction)
}

/// The counts that [`store`] has left in the table of `family`.
pub fn read_earlier(
    connection: &mut Connection,
    family: Family,
) -> Result<HashMap<ServiceName, Counts>, Error> {
    let mut earlier = HashMap::<_, Counts>::new();
    connection.elements(&sets::table(family), &EARLIER_COUNTS, |element| {
        if let Some((service, outcome, count)) = decode(&element) {
            earlier.entry(service).or_default()[outcome] = count;
        }
    })?;
    Ok(earlier)
}

/// Deletes the counters from which `retired` was read, and makes the table of `family` hold `earlier` and no other such
/// counts. Unless they are very many, that is one transaction, so a crash loses nothing.
pub fn store(
    connection: &mut Connection,
    retired: &HashMap<Frontend, Counts>,
    family: Family,
    earlier: &HashMap<ServiceName, Counts>,
) -> Result<(), Error> {
    let counters = retired.iter().flat_map(|(&frontend, counts)| {
        let present = sets_of(frontend).iter().filter(|(outcome, _)| counts[*outcome] > 0);
        present
            .map(move |(_, set)| (sets::family(frontend), Operation::DeleteElement(set, sets::key(frontend))))
    });
    let mut stale = HashSet::new();
    connection.elements(&sets::table(family), &EARLIER_COUNTS, |element| _ = stale.insert(element.key))?;
    let wanted = earlier.iter().flat_map(|(service, counts)| encode(service, *counts));
    let missing = Vec::from_iter(wanted.filter(|element| !stale.remove(&element.key)));
    let deletions = stale.into_iter().map(|key| Operation::DeleteElement(&EARLIER_COUNTS, key));
    let additions = missing.into_iter().map(|element| Operation::AddElement(&EARLIER_COUNTS, element));
    commit(connection, counters.chain(deletions.chain(additions).map(|step| (family, step))))
}

fn encode(service: &ServiceName, counts: Counts) -> impl Iterator<Item = Element> {
    let hash = stable_hash(service.text().as_bytes());
    (0..).zip(Outcome::VERDICTS).filter(move |(_, outcome)| counts[*outcome] > 0).map(
        move |(position, outcome)| {
            let key = Key::default().long_number(hash & !3 | position).long_number(counts[outcome]);
            Element::new(key, Value::None).with_comment(service.text())
        },
    )
}

fn decode(element: &Element) -> Option<(ServiceName, Outcome, u64)> {
    let mut fields = element.key.read();
    let outcome = Outcome::VERDICTS[(fields.long_number()? & 3) as usize];
    Some((ServiceName::parse(element.comment()?)?, outcome, fields.long_number()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_earlier_count_keeps_its_format() {
        let (service, count) = (ServiceName::new("shop", "web"), 5 << 32 | 7);
        let elements = Vec::from_iter(encode(&service, Counts::of(Outcome::NoLocalEndpoints, count)));
        let mut fields = elements[0].key.read();
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| fields.number())), [0x1b2ce43c, 0x8d2a78c6, 5, 7]);
        assert_eq!(decode(&elements[0]), Some((service, Outcome::NoLocalEndpoints, count)));
    }
}
