//! Links and their addresses, in this network namespace or in one that a link leads to.

use std::net::IpAddr;
use std::time::Duration;

use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::Routing;
use crate::{Error, Family};
use netlink::wire::{DUMP, Header, Message, Writer, address_bytes, read_address};

const DELETE_LINK: u16 = 17;
const GET_LINK: u16 = 18;
const DELETE_ADDRESS: u16 = 21;
pub(super) const GET_ADDRESS: u16 = 22;
const LINK_NAME: u16 = 3;
const ETHERNET: u16 = 1;
const GLOBAL_SCOPE: u8 = 0;

/// The id (nsid) that this network namespace has for another. The kernel reuses it once that namespace is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NamespaceId(u32);

/// A network interface.
#[derive(Clone, Debug)]
pub struct Link {
    /// The interface index, which is unique in its namespace at any one time.
    pub index: u32,
    /// Its name.
    pub name: String,
    /// The link type, such as `veth` or `bridge`. Hardware and loopback have none.
    pub kind: Option<String>,
    /// Whether it carries Ethernet frames.
    pub is_ethernet: bool,
    /// The index of the bridge or bond that it is a port of.
    pub master: Option<u32>,
    /// The namespace and index of the veth peer or parent link, if that is in another namespace.
    pub peer: Option<(NamespaceId, u32)>,
}

impl Link {
    pub(crate) fn decode(message: &Message<'_>) -> Option<Self> {
        let (peer, master, info, info_kind, peer_namespace) = (5, 10, 18, 1, 37);
        let (fixed, attributes) = message.split::<16>()?;
        let namespace = attributes.native(peer_namespace).filter(|id| id.cast_signed() >= 0);
        Some(Self {
            index: u32::from_ne_bytes(*fixed[4..].first_chunk()?),
            name: netlink::wire::c_string(attributes.raw(LINK_NAME)?),
            kind: attributes.nested(info).text(info_kind).map(str::to_owned),
            is_ethernet: u16::from_ne_bytes([fixed[2], fixed[3]]) == ETHERNET,
            master: attributes.native(master),
            peer: namespace.map(NamespaceId).zip(attributes.native(peer)),
        })
    }
}

/// An address of a link.
#[derive(Clone, Copy, Debug)]
pub struct Address {
    /// The link's index.
    pub link: u32,
    /// The address itself.
    pub ip: IpAddr,
    /// The length of its network's prefix.
    pub prefix_len: u8,
    /// Whether the address has global scope.
    pub is_global: bool,
    /// When it was added, in hundredths of a second since the machine started. It wraps after 497 days.
    pub added: u32,
}

impl Address {
    pub(crate) fn decode(message: &Message<'_>) -> Option<Self> {
        let (address, local, times) = (1, 2, 6);
        let (fixed, attributes) = message.split::<8>()?;
        Some(Self {
            link: u32::from_ne_bytes(*fixed[4..].first_chunk()?),
            ip: read_address(attributes.raw(local).or(attributes.raw(address))?)?,
            prefix_len: fixed[1],
            is_global: fixed[3] == GLOBAL_SCOPE,
            added: u32::from_ne_bytes(*attributes.raw(times)?.get(8..)?.first_chunk()?),
        })
    }

    /// How long ago the address was added. This may be up to a second too high, because the kernel's tick count
    /// starts a little after the monotonic clock.
    pub fn age(&self) -> Duration {
        let now = clock_gettime(ClockId::Monotonic);
        let hundredths = (now.tv_sec * 100 + now.tv_nsec / 10_000_000) as u32;
        // A timestamp that is slightly ahead of the clock must not wrap around to an age of 497 days.
        let slack = 100;
        let age = hundredths.wrapping_add(slack).wrapping_sub(self.added).saturating_sub(slack);
        Duration::from_millis(10 * u64::from(age))
    }
}

impl Routing {
    /// One link of this namespace, if it exists.
    pub fn link(&mut self, index: u32) -> Result<Option<Link>, Error> {
        Ok(self.list_links(Some(index), None)?.pop())
    }

    /// The index of the link of this name, if it exists. Asking by `ioctl` would make the kernel run `modprobe` for a
    /// name that it does not know.
    pub fn link_index(&mut self, name: &str) -> Result<Option<u32>, Error> {
        let (select, mut link) = (|request: &mut Writer| _ = request.text(LINK_NAME, name), None);
        match self.socket.request(Header::new(GET_LINK, 0, &[0; 16]), select, |it| link = Link::decode(it)) {
            Ok(()) | Err(Errno::NODEV) => Ok(link.map(|it| it.index)),
            Err(errno) => Err(Error { action: format!("look for the interface {name}"), errno }),
        }
    }

    /// Deletes the link of this name, if it exists.
    pub fn delete_link(&mut self, name: &str) -> Result<(), Error> {
        let select = |request: &mut Writer| _ = request.text(LINK_NAME, name);
        match self.socket.request(Header::new(DELETE_LINK, 0, &[0; 16]), select, |_| {}) {
            Ok(()) | Err(Errno::NODEV) => Ok(()),
            Err(errno) => Err(Error { action: format!("delete the interface {name}"), errno }),
        }
    }

    /// The links of this namespace, or of another. Empty if that namespace is gone.
    pub fn links(&mut self, namespace: Option<NamespaceId>) -> Result<Vec<Link>, Error> {
        self.list_links(None, namespace)
    }

    fn list_links(&mut self, index: Option<u32>, namespace: Option<NamespaceId>) -> Result<Vec<Link>, Error> {
        let (filters, without_statistics, target) = (29, 8u32, 46);
        let fixed = [[0; 4], index.unwrap_or(0).to_ne_bytes(), [0; 4], [0; 4]];
        let select = |request: &mut Writer| {
            request.raw(filters, &without_statistics.to_ne_bytes());
            if let Some(NamespaceId(id)) = namespace {
                request.raw(target, &id.to_ne_bytes());
            }
        };
        let (flags, mut links) = (if index.is_some() { 0 } else { DUMP }, Vec::new());
        let header = Header::new(GET_LINK, flags, fixed.as_flattened());
        match self.socket.request(header, select, |it| links.extend(Link::decode(it))) {
            Ok(()) | Err(Errno::NODEV) => Ok(links),
            Err(Errno::INVAL) if namespace.is_some() => Ok(links),
            Err(errno) => Err(Error { action: "list network interfaces".to_owned(), errno }),
        }
    }

    /// The addresses in this namespace.
    pub fn own_addresses(&mut self) -> Result<Vec<Address>, Error> {
        let mut addresses = Vec::new();
        let read = |it: &Message<'_>| addresses.extend(Address::decode(it));
        let outcome = self.socket.request(Header::new(GET_ADDRESS, DUMP, &[0; 8]), |_| {}, read);
        outcome.map(|()| addresses).map_err(Error::during("list this machine's addresses"))
    }

    /// Deletes an address of this namespace, if it exists.
    pub fn delete_address(&mut self, Address { link, ip, prefix_len, .. }: &Address) -> Result<(), Error> {
        let (local, fixed) = (2, [[Family::of(*ip).number(), *prefix_len, 0, 0], link.to_ne_bytes()]);
        let select = |request: &mut Writer| _ = request.raw(local, &address_bytes(*ip));
        match self.socket.request(Header::new(DELETE_ADDRESS, 0, fixed.as_flattened()), select, |_| {}) {
            Ok(()) | Err(Errno::ADDRNOTAVAIL | Errno::NODEV) => Ok(()),
            Err(errno) => Err(Error { action: format!("delete the address {ip}"), errno }),
        }
    }

    /// The addresses in another namespace. Empty if that namespace is gone.
    pub fn addresses(&mut self, NamespaceId(id): NamespaceId, family: Family) -> Result<Vec<Address>, Error> {
        let (target, mut addresses) = (10, Vec::new());
        let select = |request: &mut Writer| _ = request.raw(target, &id.to_ne_bytes());
        // A kernel without IPv6 answers with the addresses of every family.
        let read =
            |it: &Message<'_>| addresses.extend(Address::decode(it).filter(|it| Family::of(it.ip) == family));
        let ifaddrmsg = [family.number(), 0, 0, 0, 0, 0, 0, 0];
        match self.socket.request(Header::new(GET_ADDRESS, DUMP, &ifaddrmsg), select, read) {
            Ok(()) | Err(Errno::INVAL) => Ok(addresses),
            Err(errno) => Err(Error::during("list the addresses in another network namespace")(errno)),
        }
    }
}
