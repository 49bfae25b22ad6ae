//! Receives conntrack's events about the connections to some destinations, like `conntrack -E`.
//!
//! The subscription ends with its socket. From Linux 5.19 the kernel builds no events while nobody subscribes.

use std::net::{IpAddr, SocketAddr};

use netlink::wire::{self, Message};
use netlink::{Socket, errno};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use socket2::{SockFilter, SockRef};

use crate::bpf::*;
use crate::conntrack::{DELETE, DESTINATION_PORT, Flow, ORIGINAL, TUPLE_ADDRESSES, TUPLE_TRANSPORT};
use crate::{Error, Family};

/// The size of the receive buffer, which holds some thousands of events.
const QUEUE_LEN: usize = 2 << 20;
/// The offset of a message's attributes.
const ATTRIBUTES: u32 = 20;
/// Loading from these offsets finds the attribute of type X: among those that start at A, or inside the one at A.
const FIND_ATTRIBUTE: u32 = (-0x1000 + 12_i32).cast_unsigned();
const FIND_NESTED: u32 = (-0x1000 + 16_i32).cast_unsigned();

/// What happened to an entry. The numbers are those of the multicast groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Change {
    Created = 1,
    Updated = 2,
    Deleted = 3,
}

/// The state of the queue after [`Events::take`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// Every event so far was visited.
    Empty,
    /// More are waiting.
    Backlogged,
    /// Some were lost.
    Overflowed,
}

/// A subscription.
pub struct Events(Socket);

impl Events {
    /// Subscribes to these changes of the connections whose original destination is among `destinations`, in which the
    /// unspecified address stands for any. The kernel's filter is not exact, so others may arrive too.
    pub fn subscribe(changes: &[Change], destinations: &[SocketAddr]) -> Result<Self, Error> {
        let open = || {
            let socket = Socket::netfilter()?;
            SockRef::from(socket.inner()).attach_filter(&filter(destinations)).map_err(errno)?;
            socket.set_queue_len(QUEUE_LEN)?;
            changes.iter().try_for_each(|it| socket.inner().add_membership(*it as u32)).map_err(errno)?;
            Ok(Self(socket))
        };
        open().map_err(Error::during("subscribe to conntrack events"))
    }

    /// Visits up to `limit` queued events, without waiting.
    pub fn take(&mut self, limit: usize, mut visit: impl FnMut(Change, Flow)) -> Result<Queue, Error> {
        for _ in 0..limit {
            match self
                .0
                .receive(RecvFlags::DONTWAIT)
                .map(|messages| Vec::from_iter(messages.filter_map(decode)))
            {
                Ok(events) => events.into_iter().for_each(|(change, flow)| visit(change, flow)),
                Err(Errno::AGAIN) => return Ok(Queue::Empty),
                // The kernel drops events, and reports no further overflow, until the queue has been emptied.
                Err(Errno::NOBUFS) if matches!(self.0.drain(|_| {}), Ok(()) | Err(Errno::NOBUFS)) => {
                    return Ok(Queue::Overflowed);
                }
                Err(errno) => return Err(Error::during("read conntrack events")(errno)),
            }
        }
        Ok(Queue::Backlogged)
    }
}

fn decode(message: Message<'_>) -> Option<(Change, Flow)> {
    let change = match message.kind {
        DELETE => Change::Deleted,
        _ if message.flags & wire::CREATE != 0 => Change::Created,
        _ => Change::Updated,
    };
    Some((change, Flow::decode(Family::from_number(message.family())?, message.attributes())?))
}

/// Keeps an event if it has a destination's port and the last four bytes of its address.
fn filter(destinations: &[SocketAddr]) -> Vec<SockFilter> {
    let (tuple, port, address) = (0, 1, 2);
    let (ipv4_destination, ipv6_destination) = (2, 4);
    let find = |how, kind: u16| [op(LOAD_NUMBER_TO_X, kind.into()), op(LOAD_WORD, how)];
    let in_tuple = |part, kind| {
        [op(LOAD_CELL, tuple)].into_iter().chain(find(FIND_NESTED, part)).chain(find(FIND_NESTED, kind))
    };
    let value = |load, offset: u32| [op(COPY_TO_X, 0), op(load, 4 + offset)];
    let ipv6 =
        Vec::from_iter(in_tuple(TUPLE_ADDRESSES, ipv6_destination).chain(value(LOAD_WORD_AFTER_X, 12)));
    let ipv4 = Vec::from_iter(value(LOAD_WORD_AFTER_X, 0).into_iter().chain([op(JUMP, ipv6.len() as u32)]));
    let mut program = vec![op(LOAD_NUMBER, ATTRIBUTES)];
    program.extend(find(FIND_ATTRIBUTE, ORIGINAL));
    program.push(op(STORE_CELL, tuple));
    program.extend(in_tuple(TUPLE_TRANSPORT, DESTINATION_PORT).chain(value(LOAD_HALF_AFTER_X, 0)));
    program.push(op(STORE_CELL, port));
    program.extend(in_tuple(TUPLE_ADDRESSES, ipv4_destination));
    program.push(SockFilter::new(IF_EQUAL, ipv4.len() as u8, 0, 0));
    program.extend(ipv4.into_iter().chain(ipv6));
    program.push(op(STORE_CELL, address));
    for destination in destinations {
        let last_word = match destination.ip() {
            ip if ip.is_unspecified() => None,
            IpAddr::V4(ip) => Some(ip.to_bits()),
            IpAddr::V6(ip) => Some(ip.to_bits() as u32),
        };
        let has_address =
            last_word.map(|word| [op(LOAD_CELL, address), SockFilter::new(IF_EQUAL, 0, 1, word)]);
        let rest = Vec::from_iter(has_address.into_iter().flatten().chain([KEEP]));
        program.extend([
            op(LOAD_CELL, port),
            SockFilter::new(IF_EQUAL, 0, rest.len() as u8, destination.port().into()),
        ]);
        program.extend(rest);
    }
    program.push(DISCARD);
    program
}
