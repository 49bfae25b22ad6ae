//! The rtnetlink connection, and route look-ups.

use std::net::IpAddr;

use ipnet::IpNet;
use rustix::io::Errno;

use crate::{Error, Family};
use netlink::wire::{DUMP, Header, Message, Writer, address_bytes, read_address};
use netlink::{Socket, errno};

pub(super) const GET_ROUTE: u16 = 26;
/// `RTM_F_FIB_MATCH`: return the matching route as it was added, with its own prefix length.
const MATCHED_ROUTE: u32 = 0x2000;
const UNICAST: u8 = 1;

/// An rtnetlink connection to the network namespace in which it was opened.
pub struct Routing {
    pub(super) socket: Socket,
}

/// How this machine reaches an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The index of the link that it leaves by.
    pub link: u32,
    /// Whether the route is for that address alone.
    pub is_host_route: bool,
    /// Whether the address is behind a router.
    pub has_gateway: bool,
}

impl Routing {
    /// Connects.
    pub fn open() -> Result<Self, Error> {
        let open = || {
            let socket = Socket::route()?;
            // Without strict checking, the kernel ignores the target namespace of a dump.
            socket.inner().set_netlink_get_strict_chk(true).map_err(errno)?;
            Ok(Self { socket })
        };
        open().map_err(Error::during("open a routing socket"))
    }

    /// The destinations of all routes that lead out of a link, in any table.
    pub fn destinations(&mut self) -> Result<Vec<IpNet>, Error> {
        let (destination, mut networks) = (1, Vec::new());
        let decode = |reply: &Message<'_>| {
            let (fixed, attributes) = reply.split::<12>().filter(|(fixed, _)| fixed[7] == UNICAST)?;
            let any = Family::from_number(fixed[0])?.choose([0u8; 4].into(), [0u8; 16].into());
            IpNet::new(attributes.raw(destination).and_then(read_address).unwrap_or(any), fixed[1]).ok()
        };
        let read = |reply: &Message<'_>| networks.extend(decode(reply));
        let outcome = self.socket.request(Header::new(GET_ROUTE, DUMP, &[0; 12]), |_| {}, read);
        outcome.map(|()| networks).map_err(Error::during("list the routes"))
    }

    /// The route to `address`, if one leads out of a link.
    pub fn route(&mut self, address: IpAddr) -> Result<Option<Route>, Error> {
        let (destination, output, gateway, gateway_of_another_family) = (1, 4, 5, 18);
        let (bytes, mut found) = (address_bytes(address), None);
        let whole = 8 * bytes.len() as u8;
        let fixed =
            [&[Family::of(address).number(), whole, 0, 0, 0, 0, 0, 0], &MATCHED_ROUTE.to_ne_bytes()[..]];
        let read = |reply: &Message<'_>| {
            let (fixed, attributes) = reply.split::<12>().filter(|(fixed, _)| fixed[7] == UNICAST)?;
            let has_gateway = attributes.raw(gateway).or(attributes.raw(gateway_of_another_family)).is_some();
            Some(Route { link: attributes.native(output)?, is_host_route: fixed[1] == whole, has_gateway })
        };
        let select = |request: &mut Writer| _ = request.raw(destination, &bytes);
        match self
            .socket
            .request(Header::new(GET_ROUTE, 0, &fixed.concat()), select, |reply| found = read(reply))
        {
            // These errors mean a `blackhole`, `prohibit` or `unreachable` route, or no route at all.
            Ok(()) | Err(Errno::INVAL | Errno::ACCESS | Errno::HOSTUNREACH | Errno::NETUNREACH) => Ok(found),
            Err(errno) => Err(Error { action: format!("find the route to {address}"), errno }),
        }
    }
}
