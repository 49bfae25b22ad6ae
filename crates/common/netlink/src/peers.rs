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

/// Keeps one of this process's sockets out of [`list`] until it is dropped.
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

/// A netfilter socket of another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// The socket's inode, which identifies it.
    pub inode: u64,
    /// Whether the socket is in the middle of a dump.
    pub is_listing: bool,
}

/// The other processes' netfilter sockets in the calling thread's network namespace, except those that subscribe to
/// events.
pub fn list() -> std::io::Result<Vec<Peer>> {
    Ok(parse(&std::fs::read_to_string("/proc/thread-self/net/netlink")?, &own()))
}

fn parse(table: &str, own: &BTreeSet<u64>) -> Vec<Peer> {
    let peer = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [_, NETFILTER, port, "00000000", _, _, dump, _, _, inode] = fields[..] else { return None };
        // Port 0 is the kernel's own end.
        let inode = inode.parse().ok().filter(|inode| port != "0" && !own.contains(inode))?;
        Some(Peer { inode, is_listing: dump != "0" })
    };
    table.lines().filter_map(peer).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_subscribers_other_protocols_and_our_own_sockets_are_no_peers() {
        let table = "sk Eth Pid Groups Rmem Wmem Dump Locks Drops Inode
            00 12 0 00000000 0 0 0 2 0 1
            00 12 70 00000040 0 0 0 2 0 2
            00 0 71 00000000 0 0 0 2 0 3
            00 12 72 00000000 0 0 0 2 0 4
            00 12 73 00000000 0 0 1 2 0 5";
        assert_eq!(parse(table, &[4].into()), [Peer { inode: 5, is_listing: true }]);
    }
}
