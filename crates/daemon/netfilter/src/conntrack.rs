//! Lists conntrack entries, and deletes chosen ones. The table is read as a stream, so memory does not grow with its size.

use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;

use crate::{Error, Family, Protocol};
use netlink::Socket;
use netlink::wire::{self, Attributes, Header, NESTED, Writer};

const GET: u16 = 1 << 8 | 1;
pub(crate) const DELETE: u16 = 1 << 8 | 2;

pub(crate) const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_STATE: u16 = 4;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const STATUS_MASK: u16 = 26;
const FILTER_ON_ORIGINAL: u16 = 1;
const FILTER_BY_PROTOCOL: u32 = 1 << 3;
const FILTER_BY_DESTINATION_PORT: u32 = 1 << 5;

const SEEN_REPLY: u32 = 0x2;
const DESTINATION_NAT: u32 = 0x20;

pub(crate) const TUPLE_ADDRESSES: u16 = 1;
pub(crate) const TUPLE_TRANSPORT: u16 = 2;
const PROTOCOL_NUMBER: u16 = 1;
const SOURCE_PORT: u16 = 2;
pub(crate) const DESTINATION_PORT: u16 = 3;

/// Deletions are sent in groups this small, so that an error for each still fits the default receive buffer.
const DELETIONS_PER_SEND: usize = 128;

/// A conntrack entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    /// The transport protocol.
    pub protocol: Protocol,
    /// The client's address, before any SNAT.
    pub client: IpAddr,
    /// The client's port, before any SNAT.
    pub client_port: u16,
    /// Where the client sent its first packet.
    pub destination: SocketAddr,
    /// Where that packet went after DNAT. It equals `destination` if there was no DNAT.
    pub server: SocketAddr,
    /// Tells it from another entry with the same addresses and ports, before or after it.
    pub id: u32,
    /// Whether any packet has come back.
    pub is_answered: bool,
    /// Whether either side has closed the connection. The entry stays for up to two minutes after that.
    pub is_closed: bool,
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
        // In the kernel's lists of states, those after ESTABLISHED are for closing.
        let (tcp, sctp, current, states) = (1, 3, 1, entry.nested(PROTOCOL_STATE));
        let is_past =
            |kind, established| states.nested(kind).array(current).is_some_and(|[it]| it > established);
        let client = end(ORIGINAL, source_address, SOURCE_PORT)?;
        Some(Self {
            id: entry.number(ID).unwrap_or(0),
            is_answered: entry.number(STATUS).is_some_and(|status| status & SEEN_REPLY != 0),
            is_closed: is_past(tcp, 3) || is_past(sctp, 4),
            protocol: Protocol::from_number(protocol)?,
            client: client.ip(),
            client_port: client.port(),
            destination: end(ORIGINAL, destination_address, DESTINATION_PORT)?,
            server: end(REPLY, source_address, SOURCE_PORT)?,
        })
    }
}

/// Which entries to list. The kernel walks its whole table, but applies this filter, so other entries cost little.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    /// The UDP flows of one IP version, with this original destination port or with any.
    Udp(Family, Option<u16>),
    /// The flows whose destination was translated.
    Translated,
    /// The TCP connections and SCTP associations that have had no answer.
    Unanswered,
}

impl Scope {
    fn encode(self, request: &mut Writer) {
        let port = match self {
            Self::Udp(_, port) => port,
            Self::Translated | Self::Unanswered => {
                let (value, mask) = if matches!(self, Self::Translated) {
                    (DESTINATION_NAT, DESTINATION_NAT)
                } else {
                    (0, SEEN_REPLY)
                };
                request.number(STATUS, value).number(STATUS_MASK, mask);
                return;
            }
        };
        request.nested(ORIGINAL | NESTED, |tuple| {
            tuple.nested(TUPLE_TRANSPORT | NESTED, |transport| {
                transport.raw(PROTOCOL_NUMBER, &[Protocol::Udp as u8]);
                if let Some(port) = port {
                    transport.raw(DESTINATION_PORT, &port.to_be_bytes());
                }
            });
        });
        let criteria = FILTER_BY_PROTOCOL | port.map_or(0, |_| FILTER_BY_DESTINATION_PORT);
        request.nested(FILTER | NESTED, |filter| {
            filter.raw(FILTER_ON_ORIGINAL, &criteria.to_ne_bytes());
        });
    }

    /// Older kernels ignore parts of the filter.
    fn contains(self, flow: &Flow) -> bool {
        match self {
            Self::Udp(_, port) => {
                flow.protocol == Protocol::Udp && port.is_none_or(|port| port == flow.destination.port())
            }
            Self::Translated => flow.server != flow.destination,
            Self::Unanswered => flow.protocol != Protocol::Udp && !flow.is_answered,
        }
    }

    fn visit(self, mut visit: impl FnMut(Flow, Attributes<'_>)) -> Result<(), Error> {
        let any_family = 0;
        let nfgenmsg = [if let Self::Udp(family, _) = self { family.number() } else { any_family }, 0, 0, 0];
        let read = |message: &wire::Message<'_>| {
            let flow =
                Family::from_number(message.family()).and_then(|it| Flow::decode(it, message.attributes()));
            flow.filter(|flow| self.contains(flow))
                .into_iter()
                .for_each(|it| visit(it, message.attributes()));
        };
        let outcome =
            open()?.request(Header::new(GET, wire::DUMP, &nfgenmsg), |request| self.encode(request), read);
        outcome.map_err(Error::during("list conntrack entries"))
    }
}

fn open() -> Result<Socket, Error> {
    Socket::netfilter().map_err(Error::during("open a netlink socket"))
}

/// Visits the flows in `scope`.
pub fn list_flows(scope: Scope, mut visit: impl FnMut(Flow)) -> Result<(), Error> {
    scope.visit(|flow, _| visit(flow))
}

/// Deletes the flows in `scope` that `is_stale` picks, and returns how many.
pub fn delete_flows(scope: Scope, mut is_stale: impl FnMut(&Flow) -> bool) -> Result<u64, Error> {
    let mut deletions = Deletions { socket: open()?, queued: Writer::default(), count: 0, deleted: Ok(0) };
    scope.visit(|flow, entry| {
        if is_stale(&flow) {
            deletions.push(Family::of(flow.destination.ip()), entry);
            // An answer may come at any moment, and the entry must not be deleted after that.
            if matches!(scope, Scope::Unanswered) {
                deletions.send();
            }
        }
    })?;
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
        // A deletion without a tuple would flush the whole table.
        let Some(tuple) = entry.raw(ORIGINAL) else { return };
        self.queued.message(Header::new(DELETE, 0, &[family.number(), 0, 0, 0]), |request| {
            request.raw(ORIGINAL | NESTED, tuple);
            // With the id, the kernel does not delete a newer entry that has reused the tuple.
            for (kind, value) in entry.iter().filter(|(kind, _)| matches!(*kind, ID | ZONE)) {
                request.raw(kind, value);
            }
        });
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

#[cfg(test)]
mod tests {
    use super::*;

    const CLIENT: &str = "198.18.0.1:4000";

    /// The attributes of an IPv4 entry with these tuples, each a direction, a source and a destination.
    fn entry(protocol: u8, tuples: &[(u16, &str, &str)]) -> Writer {
        let mut entry = Writer::default();
        for (direction, source, destination) in tuples {
            let [source, destination]: [SocketAddr; 2] = [source, destination].map(|it| it.parse().unwrap());
            entry.nested(direction | NESTED, |tuple| {
                tuple.nested(TUPLE_ADDRESSES | NESTED, |it| {
                    it.raw(1, &wire::address_bytes(source.ip()))
                        .raw(2, &wire::address_bytes(destination.ip()));
                });
                tuple.nested(TUPLE_TRANSPORT | NESTED, |it| {
                    it.raw(1, &[protocol]).raw(2, &source.port().to_be_bytes());
                    it.raw(3, &destination.port().to_be_bytes());
                });
            });
        }
        entry
    }

    fn decode(protocol: u8, tuples: &[(u16, &str, &str)]) -> Option<Flow> {
        Flow::decode(Family::Ipv4, Attributes(entry(protocol, tuples).bytes()))
    }

    const TRANSLATED: [(u16, &str, &str); 2] =
        [(ORIGINAL, CLIENT, "198.19.0.10:53"), (REPLY, "198.18.0.2:5353", CLIENT)];

    #[test]
    fn the_server_is_the_source_of_the_reply_tuple() {
        let (destination, server) = ("198.19.0.10:53".parse().unwrap(), "198.18.0.2:5353".parse().unwrap());
        let flow = decode(17, &TRANSLATED).unwrap();
        assert_eq!((flow.protocol, flow.destination, flow.server), (Protocol::Udp, destination, server));
    }

    #[test]
    fn an_entry_of_a_protocol_without_ports_is_skipped() {
        assert_eq!(decode(1, &TRANSLATED), None);
    }

    #[test]
    fn an_entry_without_a_reply_tuple_is_skipped() {
        assert_eq!(decode(17, &TRANSLATED[..1]), None);
    }

    #[test]
    fn a_scope_with_a_port_goes_by_the_original_destination() {
        let flow = decode(17, &TRANSLATED).unwrap();
        let contains = |port| Scope::Udp(Family::Ipv4, port).contains(&flow);
        assert_eq!([None, Some(53), Some(5353)].map(contains), [true, true, false]);
    }
}
