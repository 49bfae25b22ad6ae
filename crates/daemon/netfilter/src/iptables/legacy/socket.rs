//! The socket options through which a legacy table is read and replaced. Offsets are those of 64-bit kernels.

use std::io::ErrorKind;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::blob::{Blob, TableInfo};
use crate::iptables::table::TableId;
use crate::{Error, Family};
use netlink::errno;

/// Each option's buffer starts with the table's name.
const NAME_LEN: usize = 32;
/// A count of packets and one of bytes.
const COUNTERS_LEN: usize = 16;
const READ_RETRIES: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Request {
    /// `struct ipt_getinfo`.
    GetInfo,
    /// `struct ipt_get_entries`: the size, padding and the entries.
    GetEntries,
    /// `struct ipt_replace`: the table's info, where to put the old counters, and the entries.
    Replace,
    /// `struct xt_counters_info`: their number, padding and the counters.
    AddCounters,
}

/// The names of the tables in the calling thread's network namespace, one on each line.
pub fn existing_tables(family: Family) -> Result<String, Error> {
    match std::fs::read_to_string(format!("/proc/thread-self/net/{family}_tables_names")) {
        Err(error) if error.kind() == ErrorKind::NotFound && Path::new("/proc/self").exists() => {
            Ok(String::new())
        }
        other => other.map_err(errno).map_err(Error::during("list the iptables-legacy tables")),
    }
}

pub struct Socket {
    inner: OwnedFd,
    id: TableId,
}

impl Socket {
    /// Opens a socket for the table. Any request on it makes the kernel create the table.
    pub fn open(id: TableId) -> Result<Self, Error> {
        let domain = id.family.choose(AddressFamily::INET, AddressFamily::INET6);
        let inner = rustix::net::socket_with(domain, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        Ok(Self { inner: inner.map_err(Error::during("open a socket"))?, id })
    }

    pub fn open_existing(id: TableId) -> Result<Option<Self>, Error> {
        let exists = existing_tables(id.family)?.lines().any(|name| name == id.name.text());
        exists.then(|| Self::open(id)).transpose()
    }

    pub fn info(&self) -> Result<TableInfo, Error> {
        let mut buffer = self.buffer(&[0; 13]);
        self.call(Request::GetInfo, &mut buffer)?;
        let number = |index: usize| u32::from_ne_bytes(buffer[NAME_LEN..].as_chunks().0[index]);
        Ok(TableInfo {
            hooks: number(0),
            starts: std::array::from_fn(|hook| number(1 + hook)),
            policies: std::array::from_fn(|hook| number(6 + hook)),
            entries: number(11),
            size: number(12),
        })
    }

    pub fn read(&self) -> Result<Blob, Error> {
        let is_race = |outcome: &Result<_, Error>| outcome.as_ref().is_err_and(|it| it.errno == Errno::AGAIN);
        let mut attempts = std::iter::repeat_with(|| self.read_once()).take(READ_RETRIES);
        attempts.find(|outcome| !is_race(outcome)).unwrap_or_else(|| self.read_once())
    }

    /// Fails with `EAGAIN` if the table changes meanwhile.
    fn read_once(&self) -> Result<Blob, Error> {
        let info = self.info()?;
        let mut bytes = self.buffer(&[info.size, 0]);
        let header_len = bytes.len();
        bytes.resize(header_len + info.size as usize, 0);
        self.call(Request::GetEntries, &mut bytes)?;
        bytes.drain(..header_len);
        if self.info()? != info {
            return Err(Error { action: format!("read {}", self.id), errno: Errno::AGAIN });
        }
        Ok(Blob { family: self.id.family, info, bytes })
    }

    /// `origins` gives each new entry's index in the old table, so that it keeps its counters.
    pub fn replace(&self, old: &TableInfo, new: &Blob, origins: &[Option<usize>]) -> Result<(), Error> {
        let TableInfo { hooks, starts, policies, entries, size } = new.info;
        let mut old_counters = vec![[0u8; COUNTERS_LEN]; old.entries as usize];
        let mut request =
            self.buffer(&[&[hooks, entries, size][..], &starts, &policies, &[old.entries]].concat());
        request.extend(old_counters.as_mut_ptr().expose_provenance().to_ne_bytes());
        request.extend(&new.bytes);
        self.call(Request::Replace, &mut request)?;

        let mut request = self.buffer(&[entries, 0]);
        let counters = |origin: &Option<usize>| origin.and_then(|index| old_counters.get(index).copied());
        request.extend(origins.iter().flat_map(|origin| counters(origin).unwrap_or_default()));
        // The rules are in place by now. Restoring the counters fails only if someone has replaced the table again.
        let _ = self.call(Request::AddCounters, &mut request);
        Ok(())
    }

    fn buffer(&self, numbers: &[u32]) -> Vec<u8> {
        let mut buffer = self.id.name.text().as_bytes().to_vec();
        buffer.resize(NAME_LEN, 0);
        buffer.extend(numbers.iter().flat_map(|number| number.to_ne_bytes()));
        buffer
    }

    #[allow(unsafe_code, reason = "no library wraps these socket options")]
    fn call(&self, request: Request, buffer: &mut [u8]) -> Result<(), Error> {
        let (socket, level) =
            (self.inner.as_raw_fd(), self.id.family.choose(libc::IPPROTO_IP, libc::IPPROTO_IPV6));
        let (pointer, mut len) = (buffer.as_mut_ptr().cast(), buffer.len() as libc::socklen_t);
        let option = if matches!(request, Request::GetInfo | Request::Replace) { 64 } else { 65 };
        let is_read = matches!(request, Request::GetInfo | Request::GetEntries);
        // SAFETY: the socket is open, and the kernel reads and writes at most `len` bytes, all within `buffer`.
        // For `Replace` it also writes to the address in the request, where `replace` keeps room for as many
        // counters as the request announces; the kernel refuses a request that announces another number.
        let status = unsafe {
            match is_read {
                true => libc::getsockopt(socket, level, option, pointer, &mut len),
                false => libc::setsockopt(socket, level, option, pointer, len),
            }
        };
        if status == 0 {
            return Ok(());
        }
        let errno = errno(std::io::Error::last_os_error());
        Err(Error { action: format!("{} {}", if is_read { "read" } else { "replace" }, self.id), errno })
    }
}
