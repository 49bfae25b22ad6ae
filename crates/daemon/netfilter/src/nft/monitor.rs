//! Receives events about other processes' changes to nftables, like `nft monitor`.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::RecvFlags;
use socket2::SockRef;

use super::code::{self, BRIDGE, generation, rule};
use super::event_memory::EventMemory;
use super::{Connection, PortId, Table, Touched, event_filter};
use crate::{Error, Family};
use netlink::wire::Message;
use netlink::{Socket, errno};

const NFTABLES_GROUP: u32 = 7;
/// The size of the receive buffer, which must hold a burst from a firewall or a CNI. It takes memory only while
/// events are queued.
const QUEUE_LEN: usize = 2 << 20;
/// The most events of one transaction whose details are kept.
const MAX_DETAILS: usize = 20_000;
/// For how long to unsubscribe when events take too much memory. Without them, even a huge transaction soon ends.
const SUSPENSION: Duration = Duration::from_millis(250);

/// What a [`Monitor`] reports.
#[derive(Debug)]
pub enum Change {
    /// Someone committed a transaction.
    Committed {
        /// The IPv4 and IPv6 tables that it touched. One that is not watched may be left out if only its elements were.
        tables: HashSet<Table>,
        /// The names of the bridge tables that it touched.
        bridge_tables: HashSet<String>,
        /// The chains in `tables` whose rules it changed.
        chains: HashSet<String>,
        /// What it touched in the watched tables. `None` if that was too much to keep.
        details: Option<HashMap<Table, Touched>>,
        /// The process's name and its id in the host's PID namespace.
        process: String,
    },
    /// Events were lost for this reason, so anything may have changed.
    Overflow(&'static str),
}

/// A subscription to the kernel's nftables events.
pub struct Monitor {
    socket: Socket,
    watched: Vec<String>,
    memory: EventMemory,
}

impl Monitor {
    /// Subscribes to all changes except those made through the `ignored` connections. `watched` names the tables whose
    /// elements matter.
    pub fn open(ignored: &[PortId], watched: &[&str]) -> Result<Self, Error> {
        let open = || {
            let socket = Socket::netfilter()?;
            let attach =
                |program: Vec<_>| SockRef::from(socket.inner()).attach_filter(&program).map_err(errno);
            // A kernel that hardens BPF may find the longer program too large.
            attach(event_filter::by_author_and_table(ignored, watched))
                .or_else(|_| attach(event_filter::by_author(ignored)))?;
            socket.set_queue_len(QUEUE_LEN)?;
            socket.inner().add_membership(NFTABLES_GROUP).map_err(errno)?;
            let watched = watched.iter().map(ToString::to_string).collect();
            Ok(Self { socket, watched, memory: EventMemory::new() })
        };
        open().map_err(Error::during("subscribe to nftables events"))
    }

    /// Returns a handle with which another thread can suspend this monitor. It calls `on_missed_events` whenever
    /// another process may have committed during a suspension.
    pub fn mute(&self, on_missed_events: impl Fn() + Send + 'static) -> Mute {
        Mute { socket: Arc::clone(self.socket.inner()), on_missed_events: Box::new(on_missed_events) }
    }

    /// Waits for the next change.
    pub fn wait(&mut self) -> Result<Change, Error> {
        let mut pending = Pending::default();
        let mut cause = "nftables changed faster than its events could be read";
        let outcome = loop {
            if self.memory.is_running_out() {
                cause = "the events of a large nftables transaction took half of the available memory";
                break self.suspend().err().unwrap_or(Errno::NOBUFS);
            }
            // A timeout of zero would mean none.
            let timeout =
                self.memory.next_check.saturating_duration_since(Instant::now()) + Duration::from_millis(1);
            let timed = SockRef::from(self.socket.inner()).set_read_timeout(Some(timeout)).map_err(errno);
            match timed.and_then(|()| self.socket.receive(RecvFlags::empty())) {
                Ok(messages) => messages.for_each(|message| pending.note(&message, &self.watched)),
                Err(Errno::AGAIN) => continue,
                Err(errno) => break errno,
            }
            if let Pending { tables, bridge_tables, chains, details, detail_count, process: Some(process) } =
                pending
            {
                let details = (detail_count <= MAX_DETAILS).then_some(details);
                return Ok(Change::Committed { tables, bridge_tables, chains, details, process });
            }
        };
        // The kernel reports no further overflow until the queue has been emptied.
        if outcome == Errno::NOBUFS && matches!(self.socket.drain(|_| {}), Ok(()) | Err(Errno::NOBUFS)) {
            return Ok(Change::Overflow(cause));
        }
        Err(Error::during("read nftables events")(outcome))
    }

    /// Lets the kernel finish a transaction without building more events.
    fn suspend(&self) -> Result<(), Errno> {
        self.socket.inner().drop_membership(NFTABLES_GROUP).map_err(errno)?;
        std::thread::sleep(SUSPENSION);
        self.socket.inner().add_membership(NFTABLES_GROUP).map_err(errno)
    }
}

/// Suspends a [`Monitor`] during a large load. While anyone is subscribed, the kernel builds an event for each
/// added element before a socket filter can discard it, which takes longer than adding the element.
pub struct Mute {
    socket: Arc<netlink_sys::Socket>,
    on_missed_events: Box<dyn Fn() + Send>,
}

impl Mute {
    /// Runs `work` with the monitor suspended. Also returns whether another process committed meanwhile, since the
    /// monitor has missed that.
    pub fn during<T>(
        &self,
        connection: &mut Connection,
        work: impl FnOnce(&mut Connection) -> Result<T, Error>,
    ) -> Result<(T, bool), Error> {
        let before = connection.foreign_generation()?;
        let suspended = self.socket.drop_membership(NFTABLES_GROUP).map_err(errno);
        suspended.map_err(Error::during("suspend nftables events"))?;
        let outcome = work(connection);
        let resumed = self.socket.add_membership(NFTABLES_GROUP).map_err(errno);
        resumed.map_err(Error::during("resume nftables events"))?;
        let has_missed_events = connection.foreign_generation().ok() != Some(before);
        if has_missed_events {
            (self.on_missed_events)();
        }
        Ok((outcome?, has_missed_events))
    }
}

/// A transaction whose events are arriving. The last one names the process.
#[derive(Default)]
pub(crate) struct Pending {
    tables: HashSet<Table>,
    bridge_tables: HashSet<String>,
    chains: HashSet<String>,
    details: HashMap<Table, Touched>,
    detail_count: usize,
    process: Option<String>,
}

impl Pending {
    pub fn note(&mut self, event: &Message<'_>, watched: &[String]) {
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
            let table = Table { family, name: name.to_owned().into(), is_for_bridges: false };
            if watched.iter().any(|watched| watched == name) {
                self.detail_count += 1;
                if self.detail_count <= MAX_DETAILS {
                    self.details.entry(table.clone()).or_default().note(event);
                }
            }
            self.tables.insert(table);
            if matches!(event.kind, rule::NEW | rule::DELETE) {
                self.chains.extend(attributes.text(rule::CHAIN).map(str::to_owned));
            }
        }
    }
}
