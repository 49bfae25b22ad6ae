//! Hears of the changes that others make to nftables.

use std::collections::HashSet;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{RecvFlags, sockopt};
use socket2::{SockFilter, SockRef};

use super::code::{self, generation, rule};
use super::{BRIDGE, Connection, Table};
use crate::socket::{Socket, errno};
use crate::wire::Message;
use crate::{Error, Family};

const NFTABLES_GROUP: u32 = 7;
/// Room for a burst from a firewall or a CNI. The kernel uses it only while events wait.
const QUEUE_LEN: usize = 2 << 20;

/// A connection, as the author of changes.
#[derive(Clone, Copy, Debug)]
pub struct Author(pub(super) u32);

/// What a [`Monitor`] heard.
#[derive(Debug)]
pub enum Change {
    /// Someone committed a transaction.
    Committed {
        /// The IPv4 and IPv6 tables that it touched.
        tables: HashSet<Table>,
        /// The names of the bridge tables that it touched.
        bridge_tables: HashSet<String>,
        /// The chains in the former whose rules it changed.
        chains: HashSet<String>,
        /// The name and id of the process, the latter as the host sees it.
        process: String,
    },
    /// Events came faster than they were read, so anything may have changed.
    Overflow,
}

/// A subscription to the kernel's nftables events.
pub struct Monitor {
    socket: Socket,
}

impl Monitor {
    /// Subscribes to the changes of everyone but `ignored`.
    pub fn open(ignored: &[Author]) -> Result<Self, Error> {
        let open = || {
            let socket = Socket::open()?;
            SockRef::from(socket.inner()).attach_filter(&filter_out(ignored)).map_err(errno)?;
            sockopt::set_socket_recv_buffer_size_force(socket.inner(), QUEUE_LEN)
                .or_else(|_| sockopt::set_socket_recv_buffer_size(socket.inner(), QUEUE_LEN))?;
            socket.inner().add_membership(NFTABLES_GROUP).map_err(errno)?;
            Ok(Self { socket })
        };
        open().map_err(Error::during("subscribe to nftables events"))
    }

    /// A way for another thread to suspend it.
    pub fn mute(&self) -> Mute {
        Mute(Arc::clone(self.socket.inner()))
    }

    /// Waits for the next change.
    pub fn wait(&mut self) -> Result<Change, Error> {
        let mut pending = Pending::default();
        let outcome = loop {
            match self.socket.receive(RecvFlags::empty()) {
                Ok(messages) => messages.for_each(|message| pending.note(&message)),
                Err(errno) => break errno,
            }
            if let Pending { tables, bridge_tables, chains, process: Some(process) } = pending {
                return Ok(Change::Committed { tables, bridge_tables, chains, process });
            }
        };
        // The kernel reports no further overflow until the queue has been emptied.
        if outcome == Errno::NOBUFS && matches!(self.socket.drain(|_| {}), Ok(()) | Err(Errno::NOBUFS)) {
            return Ok(Change::Overflow);
        }
        Err(Error::during("read nftables events")(outcome))
    }
}

/// Suspends a [`Monitor`]. While anyone listens, the kernel builds an event for each element before a filter can
/// discard it, and that takes longer than adding the element.
pub struct Mute(Arc<netlink_sys::Socket>);

impl Mute {
    /// Does `work` with the monitor suspended. Also returns whether anyone else committed meanwhile, unheard.
    pub fn during<T>(
        &self,
        connection: &mut Connection,
        work: impl FnOnce(&mut Connection) -> Result<T, Error>,
    ) -> Result<(T, bool), Error> {
        let before = connection.foreign_generation()?;
        self.0
            .drop_membership(NFTABLES_GROUP)
            .map_err(errno)
            .map_err(Error::during("suspend nftables events"))?;
        let outcome = work(connection);
        self.0
            .add_membership(NFTABLES_GROUP)
            .map_err(errno)
            .map_err(Error::during("resume nftables events"))?;
        Ok((outcome?, connection.foreign_generation()? != before))
    }
}

/// A transaction whose events are arriving. The last one names the process.
#[derive(Default)]
pub(super) struct Pending {
    tables: HashSet<Table>,
    bridge_tables: HashSet<String>,
    chains: HashSet<String>,
    process: Option<String>,
}

impl Pending {
    pub fn note(&mut self, event: &Message<'_>) {
        let attributes = event.attributes();
        if event.kind == generation::NEW {
            let name = attributes.text(generation::PROCESS_NAME).unwrap_or("unknown");
            self.process =
                Some(format!("{name} (pid {})", attributes.number(generation::PROCESS_ID).unwrap_or(0)));
        } else if event.family() == BRIDGE {
            self.bridge_tables.extend(attributes.text(code::TABLE).map(str::to_owned));
        } else if let (Some(family), Some(name)) =
            (Family::from_number(event.family()), attributes.text(code::TABLE))
        {
            self.tables.insert(Table { family, name: name.to_owned().into(), is_for_bridges: false });
            if matches!(event.kind, rule::NEW | rule::DELETE) {
                self.chains.extend(attributes.text(rule::CHAIN).map(str::to_owned));
            }
        }
    }
}

/// A socket filter that discards these authors' events in the kernel, so they neither wake us nor fill the queue.
fn filter_out(authors: &[Author]) -> Vec<SockFilter> {
    let (load_word, jump_if_equal, finish) = (0x20, 0x15, 0x06);
    let author_offset = 12;
    let mut program = vec![SockFilter::new(load_word, 0, 0, author_offset)];
    for Author(port) in authors {
        // The filter loads in network order what the header holds in the machine's.
        program
            .extend([SockFilter::new(jump_if_equal, 0, 1, port.to_be()), SockFilter::new(finish, 0, 0, 0)]);
    }
    program.push(SockFilter::new(finish, 0, 0, u32::MAX));
    program
}
