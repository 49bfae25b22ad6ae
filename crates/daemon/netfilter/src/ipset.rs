//! Lists, edits and destroys ipsets.

use std::net::IpAddr;

use netlink::Socket;
use netlink::wire::{Attributes, DUMP, Header, NESTED, Writer, address_bytes, read_address};
use rustix::io::Errno;

use crate::{Error, Family};

const DESTROY: u16 = 6 << 8 | 3;
const LIST: u16 = 6 << 8 | 7;
const DELETE: u16 = 6 << 8 | 10;
const NAME: u16 = 2;
const ADDRESS: u16 = 1;
const NETWORK_ORDER: u16 = 0x4000;

/// The first address and the port of an entry, as far as its set has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Entry {
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
}

fn request(
    (kind, flags): (u16, u16),
    select: impl FnOnce(&mut Writer),
    mut visit: impl FnMut(Attributes<'_>),
) -> Result<(), Errno> {
    let (protocol, oldest_version) = (1, 6);
    Socket::netfilter()?.request(
        Header::new(kind, flags, &[Family::Ipv4.number(), 0, 0, 0]),
        |request| select(request.raw(protocol, &[oldest_version])),
        |reply| visit(reply.attributes()),
    )
}

/// The names of all sets. A kernel without ipset has none.
pub fn names() -> Result<Vec<String>, Error> {
    let (flags, only_names, mut names) = (6 | NETWORK_ORDER, 2, Vec::new());
    let select = |request: &mut Writer| _ = request.number(flags, only_names);
    match request((LIST, DUMP), select, |set| names.extend(set.text(NAME).map(str::to_owned))) {
        Ok(()) | Err(Errno::INVAL) => Ok(names),
        Err(errno) => Err(Error::during("list the ipsets")(errno)),
    }
}

/// The entries of a set.
pub fn entries(name: &str) -> Result<Vec<Entry>, Error> {
    let (list, port, mut entries) = (8, 4, Vec::new());
    let decode = |entry: Attributes<'_>| Entry {
        address: entry.nested(ADDRESS).iter().next().and_then(|(_, bytes)| read_address(bytes)),
        port: entry.array(port).map(u16::from_be_bytes),
    };
    let read = |set: Attributes<'_>| entries.extend(set.nested(list).members().map(decode));
    let outcome = request((LIST, DUMP), |request| _ = request.text(NAME, name), read);
    outcome.map(|()| entries).map_err(Error::during(format_args!("list the ipset {name}")))
}

/// Deletes `address` from a set of addresses, if it is there.
pub fn delete_address(name: &str, address: IpAddr) -> Result<(), Error> {
    let (data, kind) = (7, Family::of(address).choose(1, 2) | NETWORK_ORDER);
    let select = |request: &mut Writer| {
        request.text(NAME, name).nested(data | NESTED, |entry| {
            entry.nested(ADDRESS | NESTED, |it| _ = it.raw(kind, &address_bytes(address)));
        });
    };
    request((DELETE, 0), select, |_| {}).map_err(Error::during(format_args!("edit the ipset {name}")))
}

/// Destroys a set, unless a rule uses it. ipset's code for that is no error number, so only [`names`] tells.
pub fn destroy_if_unused(name: &str) -> Result<(), Error> {
    match request((DESTROY, 0), |request| _ = request.text(NAME, name), |_| {}) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(errno) => Err(Error { action: format!("destroy the ipset {name}"), errno }),
    }
}
