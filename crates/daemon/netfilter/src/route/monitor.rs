//! Receives events about changes to links, routes and routing rules.

use rustix::io::Errno;
use rustix::net::RecvFlags;

use crate::Error;
use netlink::{Socket, errno};

/// A kind of change.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Topic {
    Links,
    Routes,
    Rules,
}

/// A subscription to rtnetlink events. The kernel queues an event before the request that caused it returns.
pub struct Monitor(Socket);

impl Monitor {
    /// Subscribes, for both IP families.
    pub fn open(topics: &[Topic]) -> Result<Self, Error> {
        let groups = |topic: &Topic| match topic {
            Topic::Links => &[1][..],
            Topic::Routes => &[7, 11],
            Topic::Rules => &[8, 19],
        };
        let open = || {
            let socket = Socket::route()?;
            for group in topics.iter().flat_map(groups) {
                socket.inner().add_membership(*group).map_err(errno)?;
            }
            Ok(Self(socket))
        };
        open().map_err(Error::during("subscribe to routing events"))
    }

    /// Whether anything may have changed since the last call. It does not wait.
    pub fn has_events(&mut self) -> bool {
        let mut has_events = false;
        self.0.drain(|_| has_events = true).is_err() || has_events
    }

    /// Waits until something may have changed.
    pub fn wait(&mut self) -> Result<(), Error> {
        match self.0.receive(RecvFlags::empty()).map(drop) {
            Ok(()) | Err(Errno::NOBUFS | Errno::MSGSIZE) => {
                self.has_events();
                Ok(())
            }
            Err(errno) => Err(Error::during("read routing events")(errno)),
        }
    }
}
