//! Follows forwarded connections until it is known whether they were answered.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use netfilter::conntrack::Flow;
use netfilter::conntrack_events::Change;
use routing::traffic::Outcome;

use crate::wire::Connection;

/// Long enough for the answer to a SYN that was sent again.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(2500);

/// The connections that wait for an answer, by the id of their entry. The rate at which events are read bounds them.
#[derive(Default)]
pub struct Pending(HashMap<u32, (Instant, Connection)>);

impl Pending {
    /// Returns the connection if this event decides it.
    pub fn note(&mut self, change: Change, flow: Flow) -> Option<Connection> {
        let outcome = match change {
            Change::Created => {
                self.0.insert(flow.id, (Instant::now(), forwarded(&flow)));
                return None;
            }
            _ if flow.is_answered => Outcome::Forwarded,
            // Conntrack deletes the entry as soon as a reset answers the SYN.
            Change::Deleted if flow.is_closed => Outcome::EndpointRefused,
            Change::Deleted => Outcome::EndpointUnanswered,
            Change::Updated => return None,
        };
        self.0.remove(&flow.id).map(|(_, it)| Connection { outcome, answered: Some(flow.is_answered), ..it })
    }

    /// Takes those that have waited too long. Call it only when no event is queued.
    pub fn take_unanswered(&mut self) -> impl Iterator<Item = Connection> {
        let overdue = self.0.extract_if(|_, (since, _)| since.elapsed() > ANSWER_TIMEOUT);
        overdue.map(|(_, (_, it))| Connection {
            outcome: Outcome::EndpointUnanswered,
            answered: Some(false),
            ..it
        })
    }

    /// Takes all, since their answers may be among events that were lost.
    pub fn take_all(&mut self) -> impl Iterator<Item = Connection> {
        self.0.drain().map(|(_, (_, connection))| connection)
    }
}

fn forwarded(flow: &Flow) -> Connection {
    Connection {
        unix_milliseconds: jiff::Timestamp::now().as_millisecond(),
        client: SocketAddr::new(flow.client, flow.client_port),
        frontend: flow.destination,
        protocol: flow.protocol.to_string().to_uppercase(),
        endpoint: Some(flow.server),
        outcome: Outcome::Forwarded,
        answered: None,
    }
}
