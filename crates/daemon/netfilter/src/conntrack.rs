//! Deletes chosen flows from the connection tracking table, in memory that does not grow with it.

use std::net::SocketAddr;

use rustix::io::Errno;

use crate::socket::Socket;
use crate::wire::{self, Attributes, Header, NESTED, Writer};
use crate::{Error, Family, Protocol};

const GET: u16 = 1 << 8 | 1;
const DELETE: u16 = 1 << 8 | 2;

const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const FILTER_ON_ORIGINAL: u16 = 1;
const FILTER_BY_PROTOCOL: u32 = 1 << 3;
const FILTER_BY_DESTINATION_PORT: u32 = 1 << 5;

const TUPLE_ADDRESSES: u16 = 1;
const TUPLE_TRANSPORT: u16 = 2;
const PROTOCOL_NUMBER: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;

/// Few enough that an error for every one still fits the default receive buffer.
const DELETIONS_PER_SEND: usize = 128;

/// A tracked flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    /// The transport protocol.
    pub protocol: Protocol,
    /// Where the client sent its first packet.
    pub destination: SocketAddr,
    /// Where that packet went. It equals `destination` when nothing translated it.
    pub server: SocketAddr,
}

impl Flow {
    pub(crate) fn decode(family: Family, entry: Attributes<'_>) -> Option<Self> {
        let end = |direction, address, port| {
            let tuple = entry.nested(direction);
            let address = wire::read_address(tuple.nested(TUPLE_ADDRESSES).raw(address)?)?;
            Some(SocketAddr::new(address, u16::from_be_bytes(tuple.nested(TUPLE_TRANSPORT).array(port)?)))
        };
        let [protocol] = entry.nested(ORIGINAL).nested(TUPLE_TRANSPORT).array(PROTOCOL_NUMBER)?;
        let (source_address, destination_address) = family.choose((1, 2), (3, 4));
        Some(Self {
            protocol: Protocol::from_number(protocol)?,
            destination: end(ORIGINAL, destination_address, DESTINATION_PORT)?,
            server: end(REPLY, source_address, SOURCE_PORT)?,
        })
    }
}

/// The flows to look at. The kernel applies this, so the rest cost next to nothing.
#[derive(Clone, Copy, Debug)]
pub struct Scope {
    /// Their IP version.
    pub family: Family,
    /// Their transport protocol.
    pub protocol: Protocol,
    /// Their original destination port, or any.
    pub port: Option<u16>,
}

impl Scope {
    fn encode(self, request: &mut Writer) {
        request.nested(ORIGINAL | NESTED, |tuple| {
            tuple.nested(TUPLE_TRANSPORT | NESTED, |transport| {
                transport.raw(PROTOCOL_NUMBER, &[self.protocol as u8]);
                if let Some(port) = self.port {
                    transport.raw(DESTINATION_PORT, &port.to_be_bytes());
                }
            });
        });
        let criteria = FILTER_BY_PROTOCOL | self.port.map_or(0, |_| FILTER_BY_DESTINATION_PORT);
        request.nested(FILTER | NESTED, |filter| {
            filter.raw(FILTER_ON_ORIGINAL, &criteria.to_ne_bytes());
        });
    }

    fn holds(self, flow: &Flow) -> bool {
        flow.protocol == self.protocol && self.port.is_none_or(|port| port == flow.destination.port())
    }
}

/// Deletes the flows in `scope` that `is_stale` picks, and returns how many.
pub fn delete_flows(scope: Scope, mut is_stale: impl FnMut(&Flow) -> bool) -> Result<u64, Error> {
    let open = || Socket::open().map_err(Error::during("open a netlink socket"));
    let mut listing = open()?;
    let mut deletions = Deletions { socket: open()?, queued: Writer::default(), count: 0, deleted: Ok(0) };
    let header = Header { kind: GET, flags: wire::DUMP, family: scope.family.number(), ..Header::default() };
    let visit = |message: &wire::Message<'_>| {
        let flow = Flow::decode(scope.family, message.attributes());
        if flow.is_some_and(|flow| scope.holds(&flow) && is_stale(&flow)) {
            deletions.push(scope.family, message.attributes());
        }
    };
    listing
        .ask(header, |request| scope.encode(request), visit)
        .map_err(Error::during("list conntrack entries"))?;
    deletions.send();
    deletions.deleted.map_err(Error::during("delete conntrack entries"))
}

struct Deletions {
    socket: Socket,
    queued: Writer,
    count: usize,
    deleted: Result<u64, Errno>,
}

impl Deletions {
    fn push(&mut self, family: Family, entry: Attributes<'_>) {
        // A deletion that names no tuple empties the whole table.
        let Some(tuple) = entry.raw(ORIGINAL) else { return };
        self.queued.message(
            Header { kind: DELETE, family: family.number(), ..Header::default() },
            |request| {
                request.raw(ORIGINAL | NESTED, tuple);
                // The id spares a newer flow that has taken over the tuple.
                for (kind, value) in entry.iter().filter(|(kind, _)| matches!(*kind, ID | ZONE)) {
                    request.raw(kind, value);
                }
            },
        );
        self.count += 1;
        if self.count == DELETIONS_PER_SEND {
            self.send();
        }
    }

    fn send(&mut self) {
        let (queued, count) = (std::mem::take(&mut self.queued), std::mem::take(&mut self.count));
        if count == 0 {
            return;
        }
        self.deleted = self.deleted.and_then(|earlier| {
            self.socket.send(queued.bytes())?;
            let mut total = Ok(earlier + count as u64);
            self.socket.drain(|reply| match reply.error() {
                Some(Errno::NOENT) => total = total.map(|total| total - 1), // It expired meanwhile.
                Some(other) => total = Err(other),
                None => {}
            })?;
            total
        });
    }
}
