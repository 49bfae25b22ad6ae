//! The outcome of a request.

use std::io::{self, ErrorKind};
use std::net::IpAddr;

/// What an echo server said.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// The name of the host that answered.
    pub backend: String,
    /// The port that the server listens on.
    pub port: u16,
    /// The source address that the server saw.
    pub source: IpAddr,
    /// The source port that the server saw.
    pub source_port: u16,
}

/// Why there was no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// A reset or an ICMP port-unreachable came back.
    Refused,
    /// The request or its reply was dropped: every packet has been processed, and nothing came back. Only
    /// [`Host::probe_once`](crate::Host::probe_once) and [`Flow::ask_once`](crate::Flow::ask_once) report this.
    Dropped,
    /// Nothing came back in time. This is no proof of a drop, because the server may be slow.
    TimedOut,
    /// Something else, such as a broken connection or a missing route.
    Other(ErrorKind),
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
