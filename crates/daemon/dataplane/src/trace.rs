//! Has the rules note the connections that they refuse or drop, for `nodegate on-node trace`.

use std::collections::HashSet;
use std::net::SocketAddr;

use netfilter::nft::{Connection, Element, Key, Operation, Transaction, Value};
use netfilter::{Error, Family, Protocol};
use routing::Frontend;
use routing::traffic::Outcome;

use crate::sets;
use crate::traffic_sets::TRACED_FAILURES;

/// For how long a frontend stays traced after [`renew`].
pub const LEASE_SECONDS: u32 = 10;

/// A connection that reached no endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Failure {
    pub outcome: Outcome,
    pub client: SocketAddr,
    pub protocol: Protocol,
    pub destination: SocketAddr,
}

/// The Service to which the tables give a frontend.
pub fn service(connection: &mut Connection, frontend: Frontend) -> Result<Option<String>, Error> {
    let Frontend::Port(address, ..) = frontend else { return Ok(None) };
    let (table, sets) = (sets::table(sets::family(frontend)), sets::for_address(address));
    for set in [&sets.served, &sets.refused] {
        if let Some(element) = connection.element(&table, set, &sets::key(frontend))? {
            return Ok(element.comment().map(str::to_owned));
        }
    }
    Ok(None)
}

/// Traces these frontends for the next [`LEASE_SECONDS`]. Several processes may trace the same one.
pub fn renew(connection: &mut Connection, frontends: &[Frontend]) -> Result<(), Error> {
    let mut renewal = Transaction::default();
    for &frontend in frontends {
        let Frontend::Port(address, ..) = frontend else { continue };
        let (table, set) = (sets::table(sets::family(frontend)), &sets::for_address(address).traffic.traced);
        let lease = Element::new(sets::key(frontend), Value::None).with_timeout(LEASE_SECONDS);
        renewal.push(&table, Operation::DestroyElement(set, lease.key));
        renewal.push(&table, Operation::AddElement(set, lease));
    }
    connection.commit(&renewal)
}

/// The failures of the last seconds on all traced frontends, and whether there may have been no room for more.
pub fn failures(connection: &mut Connection) -> Result<(HashSet<Failure>, bool), Error> {
    let (mut all, mut may_be_full) = (HashSet::new(), false);
    for family in Family::ALL {
        for (outcome, set) in &TRACED_FAILURES {
            let before = all.len();
            connection
                .elements(&sets::table(family), set, |it| all.extend(decode(family, *outcome, &it.key)))?;
            // Expired elements are not listed, but take room until the kernel collects them.
            may_be_full |= set.kind.dynamic_size().is_some_and(|size| all.len() - before > size / 2);
        }
    }
    Ok((all, may_be_full))
}

fn decode(family: Family, outcome: Outcome, key: &Key) -> Option<Failure> {
    let mut fields = key.read();
    let client = SocketAddr::new(fields.address(family)?, fields.port()?);
    let (ip, protocol) = (fields.address(family)?, fields.protocol()?);
    Some(Failure { outcome, client, protocol, destination: SocketAddr::new(ip, fields.port()?) })
}
