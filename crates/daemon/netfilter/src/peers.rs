//! The netfilter sockets of other processes, which show who may be reading nftables.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::io::Errno;

/// `NETLINK_NETFILTER`, as the kernel prints it.
const NETFILTER: &str = "12";

/// The inodes of this process's own sockets.
static OWN: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

fn own() -> MutexGuard<'static, BTreeSet<u64>> {
    OWN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Counts a socket as ours until it is dropped.
pub(crate) struct Registration(u64);

impl Registration {
    pub fn new(socket: impl AsFd) -> Result<Self, Errno> {
        let inode = rustix::fs::fstat(socket)?.st_ino;
        own().insert(inode);
        Ok(Self(inode))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        own().remove(&self.0);
    }
}

/// Another process's socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// Tells it from every other socket.
    pub inode: u64,
    /// Whether it is in the middle of a listing.
    pub is_listing: bool,
}

/// Those in the calling thread's network namespace, apart from subscribers to events.
pub fn list() -> std::io::Result<Vec<Peer>> {
    let table = std::fs::read_to_string("/proc/thread-self/net/netlink")?;
    let own = own();
    let peer = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [_, NETFILTER, port, "00000000", _, _, dump, _, _, inode] = fields[..] else { return None };
        // Port 0 is the kernel's own end.
        let inode = inode.parse().ok().filter(|inode| port != "0" && !own.contains(inode))?;
        Some(Peer { inode, is_listing: dump != "0" })
    };
    Ok(table.lines().filter_map(peer).collect())
}
