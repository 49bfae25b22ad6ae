//! A netlink socket.

use std::sync::Arc;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags, sockopt};

use crate::peers::Registration;
use crate::wire::{self, Header, Message, Writer};

/// Larger than any datagram that the kernel builds for a dump or an event.
const DATAGRAM_LEN: usize = 64 << 10;

/// A netlink socket. It acts on the network namespace in which it was opened.
pub struct Socket {
    inner: Arc<netlink_sys::Socket>,
    port: u32,
    datagram: Box<[u8]>,
    send_capacity: usize,
    sequence: u32,
    _registration: Registration,
}

impl std::fmt::Debug for Socket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner.fmt(f)
    }
}

/// The error number of an I/O error, or `EIO` if it has none.
pub fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

impl Socket {
    /// Opens a `NETLINK_NETFILTER` socket.
    pub fn netfilter() -> Result<Self, Errno> {
        Self::open(netlink_sys::protocols::NETLINK_NETFILTER)
    }

    /// Opens a `NETLINK_ROUTE` socket.
    pub fn route() -> Result<Self, Errno> {
        Self::open(netlink_sys::protocols::NETLINK_ROUTE)
    }

    /// Opens a `NETLINK_GENERIC` socket.
    pub fn generic() -> Result<Self, Errno> {
        Self::open(netlink_sys::protocols::NETLINK_GENERIC)
    }

    fn open(protocol: isize) -> Result<Self, Errno> {
        let mut inner = netlink_sys::Socket::new(protocol).map_err(errno)?;
        let registration = Registration::new(&inner)?;
        let port = inner.bind_auto().map_err(errno)?.port_number();
        // Otherwise each error carries a copy of its request.
        inner.set_cap_ack(true).map_err(errno)?;
        Ok(Self {
            inner: inner.into(),
            port,
            datagram: vec![0; DATAGRAM_LEN].into(),
            send_capacity: 0,
            sequence: 0,
            _registration: registration,
        })
    }

    /// The underlying socket, for options and multicast groups.
    pub fn inner(&self) -> &Arc<netlink_sys::Socket> {
        &self.inner
    }

    /// Sets how many bytes of events may be queued. In a user namespace, `net.core.rmem_max` is the limit.
    pub fn set_queue_len(&self, bytes: usize) -> Result<(), Errno> {
        sockopt::set_socket_recv_buffer_size_force(&self.inner, bytes)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&self.inner, bytes))
    }

    /// The socket's port id. The kernel puts it in the events that this socket's changes cause.
    pub fn port(&self) -> u32 {
        self.port
    }

    /// Reserves `count` sequence numbers and returns the first. They may wrap around.
    pub fn reserve_sequence(&mut self, count: u32) -> u32 {
        let first = self.sequence.wrapping_add(1);
        self.sequence = self.sequence.wrapping_add(count);
        first
    }

    /// Sends one datagram. The kernel has acted on it, and queued its answers, when this returns.
    pub fn send(&mut self, datagram: &[u8]) -> Result<(), Errno> {
        if datagram.len() > self.send_capacity {
            let capacity = datagram.len().next_power_of_two().max(DATAGRAM_LEN);
            // SO_SNDBUFFORCE is not allowed in a user namespace, where net.core.wmem_max is the limit.
            sockopt::set_socket_send_buffer_size_force(&self.inner, capacity)
                .or_else(|_| sockopt::set_socket_send_buffer_size(&self.inner, capacity))?;
            self.send_capacity = capacity;
        }
        retry_on_intr(|| rustix::net::send(&self.inner, datagram, SendFlags::empty())).map(drop)
    }

    /// Receives one datagram and returns its messages.
    pub fn receive(&mut self, flags: RecvFlags) -> Result<impl Iterator<Item = Message<'_>>, Errno> {
        let flags = flags | RecvFlags::TRUNC;
        let (_, len) = retry_on_intr(|| rustix::net::recv(&self.inner, &mut self.datagram[..], flags))?;
        self.datagram.get(..len).map(wire::messages).ok_or(Errno::MSGSIZE)
    }

    /// Visits the queued messages without waiting. `ENOBUFS` means that the queue overflowed and some were lost.
    pub fn drain(&mut self, mut visit: impl FnMut(Message<'_>)) -> Result<(), Errno> {
        let mut outcome = Ok(());
        loop {
            match self.receive(RecvFlags::DONTWAIT) {
                Ok(messages) => messages.for_each(&mut visit),
                Err(Errno::AGAIN) => return outcome,
                Err(Errno::NOBUFS) => outcome = Err(Errno::NOBUFS),
                Err(other) => return Err(other),
            }
        }
    }

    /// Sends a request, and visits each message of the reply as it arrives.
    pub fn request(
        &mut self,
        mut header: Header<'_>,
        attributes: impl FnOnce(&mut Writer),
        mut visit: impl FnMut(&Message<'_>),
    ) -> Result<(), Errno> {
        header.sequence = self.reserve_sequence(1);
        if header.flags & wire::DUMP != wire::DUMP {
            header.flags |= wire::ACKNOWLEDGE;
        }
        let mut request = Writer::default();
        request.message(header, attributes);
        self.send(request.bytes())?;
        loop {
            for message in self.receive(RecvFlags::empty())?.filter(|it| it.sequence == header.sequence) {
                if message.is_last() {
                    return message.error().map_or(Ok(()), Err);
                }
                visit(&message);
            }
        }
    }
}
