//! iptables' legacy back end, which netlink cannot see. A table can only be read and replaced as a whole.

mod blob;
mod forward;
mod redirect;
mod socket;

use std::fs::{File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use rustix::io::Errno;

pub(super) use blob::fingerprint;
pub use socket::Summary;

use super::{BUILT_IN, BackEnd, Chains, TableId, TableName};
use crate::forward::Filter;
use crate::redirect::Redirection;
use crate::{Error, Family};
use blob::Blob;
use socket::Socket;

/// The file on which iptables, and so every other writer, holds a lock from reading a table until replacing it.
pub const LOCK_FILE: &str = "/run/xtables.lock";
const LOCK_PATIENCE: Duration = Duration::from_secs(5);
const LOCK_RETRY: Duration = Duration::from_millis(5);

/// The sizes of those tables of a family that exist. They are cheap to ask for, and change with nearly any edit.
pub fn summaries(family: Family) -> Result<Vec<Summary>, Error> {
    let names = socket::existing_tables(family)?;
    let existing = TableName::ALL.into_iter().filter(|name| names.lines().any(|it| it == name.text()));
    existing
        .map(|name| Socket::open(TableId { back_end: BackEnd::Legacy, family, name })?.summary())
        .collect()
}

/// The `FORWARD` chain, if there is a filter table.
pub fn forward_filter(family: Family) -> Result<Option<Filter>, Error> {
    let id = TableId { back_end: BackEnd::Legacy, family, name: TableName::Filter };
    let Some(socket) = Socket::open_existing(id)? else { return Ok(None) };
    let blob = socket.read()?;
    blob.parse().and_then(|chains| forward::filter(family, &chains)).map(Some).ok_or_else(|| malformed(id))
}

pub(crate) fn redirections(family: Family) -> Result<Vec<Redirection>, Error> {
    let id = TableId { back_end: BackEnd::Legacy, family, name: TableName::Nat };
    let Some(socket) = Socket::open_existing(id)? else { return Ok(Vec::new()) };
    let blob = socket.read()?;
    let chains = blob.parse().ok_or_else(|| malformed(id))?;
    let rules = chains.get("PREROUTING").into_iter().flat_map(|chain| &chain.rules);
    Ok(rules.filter_map(|entry| redirect::decode(family, entry)).collect())
}

pub(super) fn read(id: TableId) -> Result<Chains, Error> {
    let Some(socket) = Socket::open_existing(id)? else { return Ok(Chains::new()) };
    Ok(blob::listing(&socket.read()?.parse().ok_or_else(|| malformed(id))?))
}

pub(super) fn is_in_use(id: TableId) -> Result<bool, Error> {
    let Some(socket) = Socket::open_existing(id)? else { return Ok(false) };
    let summary = socket.summary()?;
    // An empty table has a policy for each built-in chain, and an entry that ends it.
    Ok(summary.entries > summary.hooks.count_ones() + 1
        || read(id)?.values().any(|chain| chain.drops_by_default))
}

/// Creates the table if it does not exist. `None` if the kernel has no such table, so that nobody can use it.
pub(super) fn edit<T>(id: TableId, change: impl Fn(&mut Chains) -> T) -> Result<Option<T>, Error> {
    let _lock = lock()?;
    let socket = Socket::open(id)?;
    let old = match socket.read() {
        Err(error) if [Errno::NOENT, Errno::NOPROTOOPT].contains(&error.errno) => return Ok(None),
        other => other?,
    };
    let parsed = old.parse().ok_or_else(|| malformed(id))?;
    let mut chains = blob::listing(&parsed);
    let result = change(&mut chains);
    let (new, origins) = Blob::assemble(&old, &parsed, &chains).ok_or_else(|| malformed(id))?;
    socket.replace(&old.summary, &new, &origins)?;
    Ok(Some(result))
}

/// Opens the lock file. Anyone who can read it can hold up every writer, so a new one is for root alone.
pub fn open_lock_file() -> std::io::Result<File> {
    File::open(LOCK_FILE).or_else(|_| File::options().append(true).create(true).mode(0o600).open(LOCK_FILE))
}

/// Where the file cannot be opened, as in a container without it, the kernel still refuses to replace a table
/// whose number of rules has changed since it was read.
fn lock() -> Result<Option<File>, Error> {
    let (Ok(file), start) = (open_lock_file(), Instant::now()) else { return Ok(None) };
    loop {
        let errno = match file.try_lock() {
            Ok(()) => return Ok(Some(file)),
            Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_PATIENCE => {
                std::thread::sleep(LOCK_RETRY);
                continue;
            }
            Err(TryLockError::WouldBlock) => Errno::AGAIN,
            Err(TryLockError::Error(error)) => crate::socket::errno(error),
        };
        return Err(Error { action: format!("lock {LOCK_FILE} within {LOCK_PATIENCE:?}"), errno });
    }
}

fn malformed(id: TableId) -> Error {
    Error { action: format!("decode {id}"), errno: Errno::BADMSG }
}

pub(crate) fn read_arbitrary(bytes: &[u8]) {
    for family in Family::ALL {
        let summary = Summary { hooks: 1 << 2, ..Summary::default() };
        let blob = Blob { family, summary, bytes: bytes.to_vec() };
        if let Some(chains) = blob.parse() {
            chains
                .values()
                .flat_map(|chain| &chain.rules)
                .for_each(|entry| drop(redirect::decode(family, entry)));
            drop((forward::filter(family, &chains), Blob::assemble(&blob, &chains, &blob::listing(&chains))));
        }
    }
}
