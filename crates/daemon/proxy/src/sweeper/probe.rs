//! Tries TCP endpoints from the node itself, without completing the handshake.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, connect, socket_with, sockopt};

/// How long one call of [`Probes::send`] waits.
const WAIT: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Accepted,
    Refused,
}

#[derive(Default)]
pub struct Probes {
    pending: Vec<(SocketAddr, OwnedFd)>,
    replies: HashMap<SocketAddr, Reply>,
}

impl Probes {
    /// Sends a SYN to each of `targets` that has not replied yet, and waits for all that were sent so far.
    ///
    /// Fails if the proxy cannot open a socket, since silence would then prove nothing.
    pub fn send(&mut self, targets: impl IntoIterator<Item = SocketAddr>) -> Result<(), Errno> {
        for target in targets {
            if self.reply(target).is_none() {
                let socket = open(target)?;
                // Any other error, such as a missing route, counts as silence.
                if matches!(connect(&socket, &target), Ok(()) | Err(Errno::INPROGRESS)) {
                    self.pending.push((target, socket));
                }
            }
        }
        let deadline = Instant::now() + WAIT;
        while !self.pending.is_empty() {
            let left = deadline.saturating_duration_since(Instant::now());
            self.collect(left)?;
            if left.is_zero() {
                break;
            }
        }
        Ok(())
    }

    /// `None` for silence.
    pub fn reply(&self, target: SocketAddr) -> Option<Reply> {
        self.replies.get(&target).copied()
    }

    /// Waits for a reply, and closes the sockets that have one.
    fn collect(&mut self, timeout: Duration) -> Result<(), Errno> {
        let mut sockets =
            Vec::from_iter(self.pending.iter().map(|(_, socket)| PollFd::new(socket, PollFlags::OUT)));
        let timeout = Timespec::try_from(timeout).unwrap_or_default();
        rustix::io::retry_on_intr(|| poll(&mut sockets, Some(&timeout)))?;
        let mut is_done = Vec::from_iter(sockets.iter().map(|it| !it.revents().is_empty())).into_iter();
        for (target, socket) in self.pending.extract_if(.., |_| is_done.next() == Some(true)) {
            match sockopt::socket_error(&socket)? {
                Ok(()) => _ = self.replies.insert(target, Reply::Accepted),
                Err(Errno::CONNREFUSED) => _ = self.replies.entry(target).or_insert(Reply::Refused),
                Err(_) => {}
            }
        }
        Ok(())
    }
}

/// The socket delays the last ACK of the handshake, and closes with a reset before that is due. So the application never
/// sees a connection: some log each empty one, or ban its source.
fn open(target: SocketAddr) -> Result<OwnedFd, Errno> {
    let family = if target.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket = socket_with(family, SocketType::STREAM, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC, None)?;
    sockopt::set_tcp_quickack(&socket, false)?;
    sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
    Ok(socket)
}
