//! Lists and destroys ipsets.

use std::net::IpAddr;

use netlink::Socket;
use netlink::wire::{Attributes, DUMP, Header, Writer, read_address};
use rustix::io::Errno;

use crate::{Error, Family};

const DESTROY: u16 = 6 << 8 | 3;
const LIST: u16 = 6 << 8 | 7;
const NAME: u16 = 2;

/// An entry that has a port, and perhaps an address.
pub type PortEntry = (Option<IpAddr>, u16);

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
    let (flags_in_network_order, only_names, mut names) = (6 | 0x4000, 2, Vec::new());
    let select = |request: &mut Writer| _ = request.number(flags_in_network_order, only_names);
    match request((LIST, DUMP), select, |set| names.extend(set.text(NAME).map(str::to_owned))) {
        Ok(()) | Err(Errno::INVAL) => Ok(names),
        Err(errno) => Err(Error::during("list the ipsets")(errno)),
    }
}

/// The entries of a set that have a port.
pub fn port_entries(name: &str) -> Result<Vec<PortEntry>, Error> {
    let (list, address, port, mut entries) = (8, 1, 4, Vec::new());
    let decode = |entry: Attributes<'_>| {
        let ip = entry.nested(address).iter().next().and_then(|(_, bytes)| read_address(bytes));
        Some((ip, u16::from_be_bytes(entry.array(port)?)))
    };
    let read = |set: Attributes<'_>| entries.extend(set.nested(list).members().filter_map(decode));
    let outcome = request((LIST, DUMP), |request| _ = request.text(NAME, name), read);
    outcome.map(|()| entries).map_err(Error::during(format_args!("list the ipset {name}")))
}

/// Destroys a set, unless a rule uses it. ipset's code for that is no error number, so only [`names`] tells.
pub fn destroy_if_unused(name: &str) -> Result<(), Error> {
    match request((DESTROY, 0), |request| _ = request.text(NAME, name), |_| {}) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(errno) => Err(Error { action: format!("destroy the ipset {name}"), errno }),
    }
}
