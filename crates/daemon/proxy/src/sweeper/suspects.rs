//! Decides which endpoints to probe and to eject, and for how long. It does no I/O.
//!
//! A client can make its own connections fail at will, and a NetworkPolicy's drop looks like a dead pod. So clients only
//! raise a suspicion, which the node's probe must bear out. Even then an endpoint is ejected only for the clients that it
//! failed, unless there are several and the node is known to be allowed in.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use routing::{Ejection, Fault, MAX_EJECTING_CLIENTS, ServiceName};

use super::probe::Reply;

const MAX_SUSPECTS: usize = 1024;
/// So that one tenant cannot use up all the room.
const MAX_SUSPECTS_IN_A_NAMESPACE: usize = 128;
/// The most suspects that are probed at a time.
const MAX_PROBES: usize = 32;
/// The first and the longest pause between two probes of a suspect.
const PROBE_PAUSE: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(16)];
/// The first and the longest duration of an ejection. A probe that is accepted ends it sooner.
const EJECTION: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(300)];
/// The same where the probe may be blocked, so that only clients can find out that the endpoint is back.
const UNCONFIRMED_EJECTION: [Duration; 2] = [Duration::from_secs(15), EJECTION[1]];
/// A suspect is forgotten this long after its last failure or ejection.
const MEMORY: Duration = Duration::from_secs(60);

/// An endpoint of one Service. A tenant can list any address in a Service of its own, and must affect no other.
pub type Endpoint = (ServiceName, SocketAddr);

/// How a connection failed.
#[derive(Clone, Copy)]
pub enum Failure {
    /// This client had no answer.
    Unanswered(IpAddr),
    /// So many were refused.
    Refused(u64),
}

pub struct Record {
    /// `None` until the first probe.
    pub fault: Option<Fault>,
    pub failed_connections: u64,
    /// The clients that had no answer, since the last ejection ended.
    clients: BTreeSet<IpAddr>,
    since: Instant,
    forgotten_at: Instant,
    probes: u32,
    next_probe: Instant,
    ejections: u32,
    ejected_until: Option<Instant>,
    /// Whether a probe has failed since the last ejection ended.
    may_eject: bool,
}

#[derive(Default)]
pub struct Suspects(BTreeMap<Endpoint, Record>);

/// The duration after so many doublings.
fn back_off([first, longest]: [Duration; 2], count: u32) -> Duration {
    longest.min(first * (1 << count.min(8)))
}

impl Suspects {
    pub fn iter(&self) -> impl Iterator<Item = (&Endpoint, &Record)> {
        self.0.iter()
    }

    pub fn contains(&self, endpoint: &Endpoint) -> bool {
        self.0.contains_key(endpoint)
    }

    pub fn remove(&mut self, endpoint: &Endpoint) -> Option<Record> {
        self.0.remove(endpoint)
    }

    pub fn note_failure(&mut self, endpoint: Endpoint, failure: Failure, now: Instant) {
        if !self.contains(&endpoint) && !self.make_room(endpoint.0.parts().0) {
            return;
        }
        let record = self.0.entry(endpoint).or_insert(Record {
            fault: None,
            failed_connections: 0,
            clients: BTreeSet::new(),
            since: now,
            forgotten_at: now,
            probes: 0,
            next_probe: now,
            ejections: 0,
            ejected_until: None,
            may_eject: false,
        });
        record.forgotten_at = record.forgotten_at.max(now + MEMORY);
        match failure {
            Failure::Refused(count) => record.failed_connections += count,
            Failure::Unanswered(client) => {
                record.failed_connections += 1;
                record.clients.extend((record.clients.len() < MAX_EJECTING_CLIENTS).then_some(client));
            }
        }
    }

    /// A blocked client can make any number of suspects `SilentOrBlocked`, so the oldest of those gives way to a new one.
    fn make_room(&mut self, namespace: &str) -> bool {
        let is_neighbour = |(service, _): &Endpoint| service.parts().0 == namespace;
        let is_namespace_full =
            self.0.keys().filter(|it| is_neighbour(it)).count() >= MAX_SUSPECTS_IN_A_NAMESPACE;
        if !is_namespace_full && self.0.len() < MAX_SUSPECTS {
            return true;
        }
        let unconfirmed = self.0.iter().filter(|(endpoint, record)| {
            record.fault == Some(Fault::SilentOrBlocked) && (!is_namespace_full || is_neighbour(endpoint))
        });
        let oldest = unconfirmed.min_by_key(|(_, record)| record.since).map(|(endpoint, _)| endpoint.clone());
        oldest.is_some_and(|it| self.remove(&it).is_some())
    }

    /// The endpoints to probe now. New and known ones take turns, so that a flood of either cannot hold up the others.
    pub fn due(&self, now: Instant) -> Vec<Endpoint> {
        let mut due = Vec::from_iter(self.0.iter().filter(|(_, record)| record.next_probe <= now));
        due.sort_by_key(|(_, record)| record.next_probe);
        let (new, known): (Vec<_>, Vec<_>) = due.into_iter().partition(|(_, record)| record.fault.is_none());
        let turns = (0..MAX_PROBES).flat_map(|index| [new.get(index), known.get(index)]).flatten();
        turns.take(MAX_PROBES).map(|(endpoint, _)| Endpoint::clone(endpoint)).collect()
    }

    /// Notes a probe that was not accepted. `is_node_admitted` if an endpoint like it accepted one. Returns the fault, if
    /// that is new.
    pub fn note_probe(
        &mut self,
        endpoint: &Endpoint,
        reply: Option<Reply>,
        is_node_admitted: bool,
        now: Instant,
    ) -> Option<Fault> {
        let record = self.0.get_mut(endpoint)?;
        let has_only_refused =
            record.clients.is_empty() && matches!(record.fault, None | Some(Fault::Refuses));
        let fault = match record.fault {
            _ if reply.is_some() || has_only_refused => Fault::Refuses,
            Some(Fault::Silent) => Fault::Silent,
            _ if is_node_admitted => Fault::Silent,
            _ => Fault::SilentOrBlocked,
        };
        record.next_probe = now + back_off(PROBE_PAUSE, record.probes);
        record.probes += 1;
        record.may_eject = true;
        (record.fault.replace(fault) != Some(fault)).then_some(fault)
    }

    /// Forgets the suspects that have been quiet.
    pub fn expire(&mut self, now: Instant) {
        self.0.retain(|_, record| now < record.forgotten_at);
    }

    /// Starts and ends ejections, and returns those that are wanted now, oldest first.
    pub fn eject(&mut self, now: Instant) -> HashMap<ServiceName, Vec<Ejection>> {
        let mut records = Vec::from_iter(&mut self.0);
        records.sort_by_key(|(_, record)| record.since);
        let mut all = HashMap::<_, Vec<_>>::new();
        for ((service, endpoint), record) in records {
            for client in record.eject(now) {
                all.entry(service.clone()).or_default().push(Ejection { client, endpoint: *endpoint });
            }
        }
        all
    }
}

impl Record {
    /// The clients that are to avoid the endpoint, where `None` stands for all.
    fn eject(&mut self, now: Instant) -> Vec<Option<IpAddr>> {
        if self.ejected_until.take_if(|until| *until <= now).is_some() {
            self.clients.clear();
            (self.may_eject, self.next_probe) = (false, now);
        }
        let duration = match self.fault {
            _ if self.clients.is_empty() || !self.may_eject => return Vec::new(),
            Some(Fault::Silent) => EJECTION,
            Some(Fault::SilentOrBlocked) => UNCONFIRMED_EJECTION,
            _ => return Vec::new(),
        };
        if self.ejected_until.is_none() {
            let until = now + back_off(duration, self.ejections);
            (self.ejected_until, self.forgotten_at) = (Some(until), until + MEMORY);
            self.ejections += 1;
        }
        let is_for_all = self.fault == Some(Fault::Silent) && self.clients.len() > 1;
        if is_for_all { vec![None] } else { self.clients.iter().copied().map(Some).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoint(namespace: &str, port: u16) -> Endpoint {
        (ServiceName::new(namespace, "web"), ([198, 18, 0, 1], port).into())
    }

    fn client(number: u8) -> IpAddr {
        [198, 18, 1, number].into()
    }

    /// One endpoint, which has failed these clients and then the probe.
    fn failing(clients: &[u8], reply: Option<Reply>, is_node_admitted: bool, now: Instant) -> Suspects {
        let mut suspects = Suspects::default();
        clients
            .iter()
            .for_each(|it| suspects.note_failure(endpoint("a", 1), Failure::Unanswered(client(*it)), now));
        assert_eq!(ejected_for(&mut suspects, now), [], "clients alone eject nothing");
        suspects.note_probe(&endpoint("a", 1), reply, is_node_admitted, now);
        suspects
    }

    fn ejected_for(suspects: &mut Suspects, now: Instant) -> Vec<Option<IpAddr>> {
        suspects.expire(now);
        suspects.eject(now).values().flatten().map(|it| it.client).collect()
    }

    #[test]
    fn an_ejection_for_all_takes_two_clients_and_a_probe_that_is_known_to_be_admitted() {
        let now = Instant::now();
        let outcome =
            |clients, reply, is_admitted| ejected_for(&mut failing(clients, reply, is_admitted, now), now);
        assert_eq!(outcome(&[1, 2], None, true), [None]);
        assert_eq!(outcome(&[1, 1], None, true), [Some(client(1))]);
        assert_eq!(outcome(&[1, 2], None, false), [Some(client(1)), Some(client(2))]);
        assert_eq!(outcome(&[1, 2], Some(Reply::Refused), true), []);
    }

    #[test]
    fn each_ejection_ends_and_the_next_lasts_twice_as_long() {
        let mut now = Instant::now();
        let mut suspects = failing(&[1], None, false, now);
        for seconds in [15, 30, 60, 120, 240, 300, 300] {
            let ejected =
                (0..).take_while(|it| !ejected_for(&mut suspects, now + Duration::from_secs(*it)).is_empty());
            assert_eq!(ejected.count() as u64, seconds);
            now += Duration::from_secs(seconds + 2);
            suspects.note_failure(endpoint("a", 1), Failure::Unanswered(client(1)), now);
            assert_eq!(ejected_for(&mut suspects, now), [], "the old probe does not count");
            suspects.note_probe(&endpoint("a", 1), None, false, now);
        }
        suspects.expire(now + MEMORY);
        assert_eq!(suspects.iter().count(), 0);
    }

    #[test]
    fn probes_back_off_and_a_fault_is_reported_once() {
        let start = Instant::now();
        let mut suspects = failing(&[1], None, true, start);
        let is_probed = |seconds: &u64| {
            let now = start + Duration::from_secs(*seconds);
            let due = suspects.due(now);
            due.iter().for_each(|it| assert_eq!(suspects.note_probe(it, None, false, now), None));
            !due.is_empty()
        };
        assert_eq!(Vec::from_iter((0..50).filter(is_probed)), [1, 3, 7, 15, 31, 47]);
    }

    #[test]
    fn one_namespace_cannot_use_up_the_room() {
        let (mut suspects, now) = (Suspects::default(), Instant::now());
        (0..2000).for_each(|port| suspects.note_failure(endpoint("a", port), Failure::Refused(1), now));
        suspects.note_failure(endpoint("b", 1), Failure::Refused(1), now);
        assert_eq!(
            (suspects.iter().count(), suspects.due(now).len()),
            (MAX_SUSPECTS_IN_A_NAMESPACE + 1, MAX_PROBES)
        );
    }

    #[test]
    fn a_flood_of_suspects_neither_holds_up_a_probe_nor_keeps_a_new_one_out() {
        let now = Instant::now();
        let mut suspects = failing(&[1, 2], None, true, now);
        for port in 2..2000 {
            suspects.note_failure(endpoint("a", port), Failure::Unanswered(client(3)), now);
            suspects.note_probe(&endpoint("a", port), None, false, now + MEMORY);
        }
        (0..100).for_each(|port| suspects.note_failure(endpoint("b", port), Failure::Refused(1), now));
        assert!(
            suspects.contains(&endpoint("a", 1999))
                && suspects.due(now + PROBE_PAUSE[0]).contains(&endpoint("a", 1))
        );
    }
}
