//! The chains that steer new connections around ejected endpoints.
//!
//! A frontend's usual rules and elements stay as they are. A chain that comes before them chooses among the remaining
//! endpoints with the same scheduler, but only while the lease lasts. So an ejection ends by itself if the proxy dies.

use std::net::SocketAddr;

use netfilter::nft::{
    Chain, Connection, Element, Field, Key, Operation, Rule, Set, Side, Statement, Transaction, Value,
};
use netfilter::{Error, Family};
use routing::{Forward, Protocol, Remainder, Schedule, ServiceName};

use crate::sets::{self, ADDRESS, EJECTION_LEASE, FrontendSets, NODE_PORT};
use crate::{affinity, round_robin, source_hash};

const LEASE_SECONDS: u32 = 10;

/// The sets that only ejections use.
pub fn sets() -> impl Iterator<Item = &'static Set> {
    sets::pools().map(|(_, pool)| &pool.ejections).chain([
        &ADDRESS.remaining,
        &NODE_PORT.remaining,
        &EJECTION_LEASE,
    ])
}

/// Puts the jump to a frontend's chain ahead of every other choice.
pub fn add_rules(chains: &mut [Chain]) {
    for (sets, pool) in sets::pools() {
        let has_lease = Statement::Lookup(EJECTION_LEASE.key.into(), &EJECTION_LEASE);
        let rule = Rule::from([has_lease, Statement::Vmap(sets.frontend(), &pool.ejections)]);
        chains
            .iter_mut()
            .filter(|it| it.name == pool.pick_chain)
            .for_each(|it| it.rules.insert(0, rule.clone()));
    }
}

/// The rules of one pool's chain, and the numbered endpoints that they look up in [`FrontendSets::remaining`].
pub fn rules(
    sets: &'static FrontendSets,
    service: &ServiceName,
    forward: &Forward,
    is_local: bool,
) -> (Vec<Rule>, Vec<(u32, SocketAddr)>) {
    let (mut rules, mut endpoints) = (Vec::new(), Vec::new());
    for (index, Remainder { client, targets }) in (0..).zip(forward.remainders(forward.targets(is_local))) {
        // Each remainder of each pool has its own range of numbers.
        let (offset, count) =
            ((2 * index + u32::from(is_local)) * source_hash::POSITIONS, targets.len() as u32);
        let look_up = |number| {
            Rule::from([Statement::DnatMap([sets.frontend(), vec![number]].concat(), &sets.remaining)])
        };
        let (own_rules, numbered) = match (&forward.affinity, forward.schedule) {
            (Some(wanted), schedule) => {
                (affinity::rules(service, (wanted, schedule), Protocol::Tcp, &targets), Vec::new())
            }
            (None, Schedule::SourceHash) if count > 1 => {
                (source_hash::look_ups(offset).map(look_up).collect(), source_hash::positions(&targets))
            }
            (None, Schedule::RoundRobin { first }) => (
                vec![look_up(Field::Counter { modulus: count, offset })],
                (0..).zip(round_robin::in_turn(&targets, first)).collect(),
            ),
            (None, _) => {
                (vec![look_up(Field::Random { modulus: count, offset })], (0..).zip(targets).collect())
            }
        };
        let is_client = client.map(|client| Statement::AddrIn(Side::Source, client.into()));
        rules.extend(
            own_rules.into_iter().map(|Rule(rest)| Rule(is_client.iter().cloned().chain(rest).collect())),
        );
        endpoints.extend(numbered.into_iter().map(|(number, target)| (offset + number, target)));
    }
    (rules, endpoints)
}

/// Starts the lease anew once half of it is over.
pub fn renew_lease(connection: &mut Connection, families: &[Family]) -> Result<(), Error> {
    let key = Key::default().protocol(netfilter::Protocol::Tcp).protocol(netfilter::Protocol::Tcp);
    let mut renewal = Transaction::default();
    for table in families.iter().copied().map(sets::table) {
        if connection
            .element(&table, &EJECTION_LEASE, &key)?
            .is_none_or(|it| it.seconds_left() <= LEASE_SECONDS / 2)
        {
            let lease = Element::new(key, Value::None).with_timeout(LEASE_SECONDS);
            renewal.push(&table, Operation::DestroyElement(&EJECTION_LEASE, key));
            renewal.push(&table, Operation::AddElement(&EJECTION_LEASE, lease));
        }
    }
    connection.commit(&renewal)
}
