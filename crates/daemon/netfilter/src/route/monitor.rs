//! Hears that links, routes or rules have changed.

use rustix::io::Errno;
use rustix::net::RecvFlags;

use crate::Error;
use crate::socket::{Socket, errno};

/// A kind of change.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Topic {
    Links,
    Routes,
    Rules,
}

/// A subscription. The kernel queues an event before the change that it tells of returns to its author.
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
            let socket = Socket::open_for(netlink_sys::protocols::NETLINK_ROUTE)?;
            topics
                .iter()
                .flat_map(groups)
                .try_for_each(|it| socket.inner().add_membership(*it))
                .map_err(errno)?;
            Ok(Self(socket))
        };
        open().map_err(Error::during("subscribe to routing events"))
    }

    /// Whether anything may have changed since the last call. It does not wait.
    pub fn has_news(&mut self) -> bool {
        let mut has_news = false;
        self.0.drain(|_| has_news = true).is_err() || has_news
    }

    /// Waits until something may have changed.
    pub fn wait(&mut self) -> Result<(), Error> {
        match self.0.receive(RecvFlags::empty()).map(drop) {
            Ok(()) | Err(Errno::NOBUFS | Errno::MSGSIZE) => {
                self.has_news();
                Ok(())
            }
            Err(errno) => Err(Error::during("read routing events")(errno)),
        }
    }
}
