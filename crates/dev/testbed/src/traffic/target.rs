//! The protocol, address and port that a request is sent to.

use std::fmt::{self, Display};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, socket_with};

use crate::Family;

/// A buffer of this size holds any datagram.
pub(super) const LARGEST_MESSAGE: usize = 65_536;

/// A transport protocol. It prints as Kubernetes spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
    /// SCTP, which needs a kernel with SCTP sockets.
    Sctp,
}

/// The destination of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The transport protocol.
    pub protocol: Protocol,
    /// The IP address and port.
    pub address: SocketAddr,
}

impl Target {
    /// A TCP port.
    pub fn tcp(ip: IpAddr, port: u16) -> Self {
        Self { protocol: Protocol::Tcp, address: SocketAddr::new(ip, port) }
    }

    /// A UDP port.
    pub fn udp(ip: IpAddr, port: u16) -> Self {
        Self { protocol: Protocol::Udp, address: SocketAddr::new(ip, port) }
    }

    /// An SCTP port.
    pub fn sctp(ip: IpAddr, port: u16) -> Self {
        Self { protocol: Protocol::Sctp, address: SocketAddr::new(ip, port) }
    }

    /// The IP family of the address.
    pub fn family(self) -> Family {
        Family::of(self.address.ip())
    }

    /// A new socket of the target's family and protocol. An SCTP socket is one-to-one, and is used like a TCP socket.
    pub(super) fn socket(self, flags: SocketFlags) -> io::Result<OwnedFd> {
        let family = if self.family() == Family::V4 { AddressFamily::INET } else { AddressFamily::INET6 };
        let (kind, protocol) = match self.protocol {
            Protocol::Tcp => (SocketType::STREAM, ipproto::TCP),
            Protocol::Udp => (SocketType::DGRAM, ipproto::UDP),
            Protocol::Sctp => (SocketType::STREAM, ipproto::SCTP),
        };
        Ok(socket_with(family, kind, flags | SocketFlags::CLOEXEC, Some(protocol))?)
    }
}

impl Display for Protocol {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        })
    }
}

impl Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.protocol, self.address)
    }
}
