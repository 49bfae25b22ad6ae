//! Makes real connections, and says what became of each.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::anyhow;
use netfilter::Family;
use netns::Namespace;
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use crate::plan::Addresses;

/// Over a veth an ICMP error can arrive without waking the socket, so the client polls for it.
const ERROR_CHECK_INTERVAL: Duration = Duration::from_millis(5);
const FIRST_SOURCE_PORT: u16 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Answered { endpoint: SocketAddr, seen_source: IpAddr },
    Refused,
    Dropped,
}

pub struct Client {
    namespace: Namespace,
    addresses: Addresses,
    /// Each flow gets a new source port. A reused port would follow the earlier flow's conntrack entry instead of the rules.
    next_port: u16,
}

impl Client {
    pub(super) fn new(namespace: Namespace, addresses: Addresses) -> Self {
        Self { namespace, addresses, next_port: FIRST_SOURCE_PORT }
    }

    pub fn address(&self, family: Family) -> IpAddr {
        of_family(self.addresses, family)
    }

    /// Opens up to `count` flows to `target`, and stops after the first that gets no answer.
    pub fn send(
        &mut self,
        kind: Type,
        target: SocketAddr,
        count: usize,
        timeout: Duration,
    ) -> anyhow::Result<Vec<Outcome>> {
        let source = self.address(Family::of(target.ip()));
        let work = || {
            let mut outcomes = Vec::new();
            while outcomes.len() < count && matches!(outcomes.last(), None | Some(Outcome::Answered { .. })) {
                self.next_port = self.next_port.checked_add(1).unwrap_or(FIRST_SOURCE_PORT);
                outcomes.push(match connect(kind, (source, self.next_port).into(), target, timeout) {
                    Err(error) if error.kind() == ErrorKind::ConnectionRefused => Outcome::Refused,
                    other => other?,
                });
            }
            Ok(outcomes)
        };
        self.namespace.run(work)?.map_err(socket_error)
    }
}

fn connect(kind: Type, source: SocketAddr, target: SocketAddr, timeout: Duration) -> io::Result<Outcome> {
    let socket = Socket::new(Domain::for_address(target), kind.nonblocking(), None)?;
    socket.bind(&source.into())?;
    match socket.connect(&target.into()) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::INPROGRESS) => {}
        other => other?,
    }
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(ERROR_CHECK_INTERVAL))?;
    // Closing with a reset leaves nothing in TIME_WAIT.
    socket.set_linger(Some(Duration::ZERO))?;
    if kind == Type::DGRAM {
        socket.send(b"?")?;
    }
    let (start, mut reply) = (Instant::now(), [0; 128]);
    loop {
        let has_expired = start.elapsed() > timeout;
        match (&socket).read(&mut reply) {
            Ok(len) => return parse(&reply[..len]).ok_or_else(|| ErrorKind::InvalidData.into()),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error),
        }
        socket.take_error()?.map_or(Ok(()), Err)?;
        if has_expired {
            return Ok(Outcome::Dropped);
        }
    }
}

pub fn of_family([ipv4, ipv6]: Addresses, family: Family) -> IpAddr {
    family.choose(ipv4, ipv6)
}

pub fn socket_error(error: io::Error) -> anyhow::Error {
    anyhow!(
        "cannot use a socket in the demo's namespaces: {error}; check the limit on open files (ulimit -Hn)"
    )
}

fn parse(reply: &[u8]) -> Option<Outcome> {
    let (endpoint, source) = str::from_utf8(reply).ok()?.split_once(' ')?;
    Some(Outcome::Answered { endpoint: endpoint.parse().ok()?, seen_source: source.parse().ok()? })
}
