//! Sending packets and saying what became of them.
//!
//! A request is one line. An echo server answers it with one line that holds its host's name, its port,
//! the source address that it saw, and the request.

mod echo;
mod generator;
mod probe;

use std::fmt::{self, Display};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, socket_with};

pub use echo::Echo;
pub use generator::{Report, Traffic};
pub use probe::Flow;

use crate::Family;

/// Enough for any datagram.
const LARGEST_MESSAGE: usize = 65_536;

/// A transport protocol. It prints as Kubernetes spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
    /// SCTP, which needs a kernel with such sockets.
    Sctp,
}

/// Somewhere to send a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// How to send it.
    pub protocol: Protocol,
    /// Where to send it.
    pub address: SocketAddr,
}

/// What an echo server said.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// The name of the host that answered.
    pub backend: String,
    /// The port that it listens on.
    pub port: u16,
    /// The address that the request seemed to come from.
    pub source: IpAddr,
    /// The port that it seemed to come from.
    pub source_port: u16,
}

/// Why there was no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// A reset or an ICMP port-unreachable came back instead.
    Refused,
    /// Nothing came back.
    TimedOut,
    /// Something else, such as a broken connection or a missing route.
    Other(ErrorKind),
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

    /// The family of its address.
    pub fn family(self) -> Family {
        Family::of(self.address.ip())
    }

    /// A new socket of its family and protocol. One for SCTP holds one association, and is used like one for TCP.
    fn socket(self, flags: SocketFlags) -> io::Result<OwnedFd> {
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

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionRefused => Self::Refused,
            ErrorKind::TimedOut | ErrorKind::WouldBlock => Self::TimedOut,
            kind => Self::Other(kind),
        }
    }
}
