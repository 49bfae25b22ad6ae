//! Links, addresses, routes and routing rules, over rtnetlink.
//!
//! The numbers in these modules are the kernel's: `RTM_*` for messages, and `IFLA_*`, `IFA_*`, `RTA_*` and `FRA_*`
//! for attributes.

mod link;
mod monitor;
mod rule;

use std::net::IpAddr;

use rustix::io::Errno;

pub use link::{Address, Link, NamespaceId};
pub use monitor::{Monitor, Topic};
pub use rule::{Action, Rule};

use crate::socket::{Socket, errno};
use crate::wire::{Header, Message, Writer, address_bytes};
use crate::{Error, Family};

const GET_ROUTE: u16 = 26;
/// Asks for the route as it was added, and not for the outcome for one address.
const MATCHED_ROUTE: u32 = 0x2000;
const UNICAST: u8 = 1;

/// A connection to the routing of the namespace in which it was opened.
pub struct Routing {
    socket: Socket,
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
            let socket = Socket::open_for(netlink_sys::protocols::NETLINK_ROUTE)?;
            // Otherwise a listing ignores the namespace that it is asked about.
            socket.inner().set_netlink_get_strict_chk(true).map_err(errno)?;
            Ok(Self { socket })
        };
        open().map_err(Error::during("open a routing socket"))
    }

    /// The route to `address`, if one leads out of a link.
    pub fn route(&mut self, address: IpAddr) -> Result<Option<Route>, Error> {
        let (destination, output, gateway, gateway_of_another_family) = (1, 4, 5, 18);
        let ((bytes, len), mut found) = (address_bytes(address), None);
        let whole = 8 * len as u8;
        let fixed =
            [&[Family::of(address).number(), whole, 0, 0, 0, 0, 0, 0], &MATCHED_ROUTE.to_ne_bytes()[..]];
        let read = |reply: &Message<'_>| {
            let (fixed, attributes) = reply.split::<12>().filter(|(fixed, _)| fixed[7] == UNICAST)?;
            let has_gateway = attributes.raw(gateway).or(attributes.raw(gateway_of_another_family)).is_some();
            Some(Route { link: attributes.native(output)?, is_host_route: fixed[1] == whole, has_gateway })
        };
        let select = |request: &mut Writer| _ = request.raw(destination, &bytes[..len]);
        match self.ask((GET_ROUTE, 0), &fixed.concat(), select, |reply| found = read(reply)) {
            // A black hole, a prohibition, or no route at all.
            Ok(()) | Err(Errno::INVAL | Errno::ACCESS | Errno::HOSTUNREACH | Errno::NETUNREACH) => Ok(found),
            Err(errno) => Err(Error { action: format!("find the route to {address}"), errno }),
        }
    }

    fn ask(
        &mut self,
        (kind, flags): (u16, u16),
        fixed: &[u8],
        attributes: impl FnOnce(&mut Writer),
        visit: impl FnMut(&Message<'_>),
    ) -> Result<(), Errno> {
        let write = |request: &mut Writer, header| request.message_with(header, fixed, attributes);
        self.socket.exchange(Header { kind, flags, ..Header::default() }, write, visit)
    }
}

pub(crate) fn read_arbitrary(message: &Message<'_>) {
    drop((Link::decode(message), Address::decode(message), Rule::decode(message)));
}
