//! iptables-legacy, which netlink cannot see. A table can only be read and replaced as a whole.

pub(crate) mod blob;
mod socket;

use std::fs::{File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use rustix::io::Errno;

pub use blob::TableInfo;
pub(super) use blob::fingerprint;

use super::chain::Chains;
use super::table::{BackEnd, TableId, TableName};
use crate::{Error, Family};
use blob::{Blob, RawChains};
use socket::Socket;

/// The file that every writer locks from reading a table until replacing it.
pub const LOCK_FILE: &str = "/run/xtables.lock";
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const LOCK_RETRY: Duration = Duration::from_millis(5);

/// The size and offsets of each existing table of a family. They are cheap to read and change with nearly any edit,
/// so they serve to poll for changes.
pub fn table_infos(family: Family) -> Result<Vec<TableInfo>, Error> {
    let names = socket::existing_tables(family)?;
    let existing = TableName::ALL.into_iter().filter(|name| names.lines().any(|it| it == name.text()));
    existing.map(|name| Socket::open(TableId { back_end: BackEnd::Legacy, family, name })?.info()).collect()
}

/// Reads a table and passes it to `decode`, which returns `None` if it finds the table malformed. A table that does
/// not exist gives `Ok(None)`, and is not created.
pub(crate) fn inspect<T>(
    family: Family,
    name: TableName,
    decode: impl FnOnce(&RawChains<'_>) -> Option<T>,
) -> Result<Option<T>, Error> {
    let id = TableId { back_end: BackEnd::Legacy, family, name };
    let Some(socket) = Socket::open_existing(id)? else { return Ok(None) };
    socket.read()?.parse().as_ref().and_then(decode).map(Some).ok_or_else(|| malformed(id))
}

pub(super) fn read(id: TableId) -> Result<Chains, Error> {
    Ok(inspect(id.family, id.name, |chains| Some(blob::listing(chains)))?.unwrap_or_default())
}

pub(super) fn is_in_use(id: TableId) -> Result<bool, Error> {
    let Some(socket) = Socket::open_existing(id)? else { return Ok(false) };
    let info = socket.info()?;
    // An empty table has a policy for each built-in chain, and an entry that ends it.
    Ok(info.entries > info.hooks.count_ones() + 1 || read(id)?.values().any(|chain| chain.drops_by_default))
}

/// Reads, changes and replaces a table under the lock, creating the table if need be. `None` if the kernel does not
/// support the table, in which case nobody else can use it either.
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
    socket.replace(&old.info, &new, &origins)?;
    Ok(Some(result))
}

/// Opens the lock file. A new one is readable only by root, since anyone who can open it can block every writer.
pub fn open_lock_file() -> std::io::Result<File> {
    File::open(LOCK_FILE).or_else(|_| File::options().append(true).create(true).mode(0o600).open(LOCK_FILE))
}

/// Takes the lock. Returns `None` if the file cannot be opened, as in a container that does not mount it. The
/// kernel then still refuses to replace a table whose number of rules has changed since it was read.
fn lock() -> Result<Option<File>, Error> {
    let (Ok(file), start) = (open_lock_file(), Instant::now()) else { return Ok(None) };
    loop {
        let errno = match file.try_lock() {
            Ok(()) => return Ok(Some(file)),
            Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_TIMEOUT => {
                std::thread::sleep(LOCK_RETRY);
                continue;
            }
            Err(TryLockError::WouldBlock) => Errno::AGAIN,
            Err(TryLockError::Error(error)) => netlink::errno(error),
        };
        return Err(Error { action: format!("lock {LOCK_FILE} within {LOCK_TIMEOUT:?}"), errno });
    }
}

fn malformed(id: TableId) -> Error {
    Error { action: format!("decode {id}"), errno: Errno::BADMSG }
}
