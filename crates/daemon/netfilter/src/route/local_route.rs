//! Routes of the type `local`, which make the machine accept packets for an address that none of its links has.

use std::net::IpAddr;

use netlink::wire::{CREATE, DUMP, Header, Message, Writer, address_bytes, read_address};
use rustix::io::Errno;

use super::Routing;
use super::connection::GET_ROUTE;
use crate::{Error, Family};

const NEW_ROUTE: u16 = 24;
const DELETE_ROUTE: u16 = 25;
const DESTINATION: u16 = 1;
const LOCAL_TABLE: u8 = 255;
const LOCAL_TYPE: u8 = 2;

/// The local routes of one owner, whom `ip route` shows as `proto` with this number.
#[derive(Clone, Copy, Debug)]
pub struct LocalRoutes(pub u8);

impl LocalRoutes {
    /// The addresses that have such a route.
    pub fn list(self, routing: &mut Routing) -> Result<Vec<IpAddr>, Error> {
        let mut addresses = Vec::new();
        for family in Family::ALL {
            let read = |reply: &Message<'_>| {
                // A kernel without IPv6 answers with the routes of every family.
                let own = reply.split::<12>().filter(|(it, _)| [it[0], it[5]] == [family.number(), self.0]);
                addresses.extend(own.and_then(|(_, attributes)| read_address(attributes.raw(DESTINATION)?)));
            };
            let filter = [family.number(), 0, 0, 0, LOCAL_TABLE, self.0, 0, LOCAL_TYPE, 0, 0, 0, 0];
            match routing.socket.request(Header::new(GET_ROUTE, DUMP, &filter), |_| {}, read) {
                // There is no local table until the first address is added.
                Ok(()) | Err(Errno::NOENT) => {}
                Err(errno) => return Err(Error::during("list the local routes")(errno)),
            }
        }
        Ok(addresses)
    }

    /// Adds a route, unless it exists. The machine's own connections to `address` then come from `source`.
    pub fn add(self, routing: &mut Routing, address: IpAddr, source: Option<IpAddr>) -> Result<(), Error> {
        match self.change(routing, (NEW_ROUTE, CREATE), address, source) {
            Ok(()) | Err(Errno::EXIST) => Ok(()),
            Err(errno) => Err(Error { action: format!("add a local route for {address}"), errno }),
        }
    }

    /// Deletes a route, if it exists.
    pub fn delete(self, routing: &mut Routing, address: IpAddr) -> Result<(), Error> {
        match self.change(routing, (DELETE_ROUTE, 0), address, None) {
            Ok(()) | Err(Errno::SRCH) => Ok(()),
            Err(errno) => Err(Error { action: format!("delete the local route for {address}"), errno }),
        }
    }

    fn change(
        self,
        routing: &mut Routing,
        (kind, flags): (u16, u16),
        address: IpAddr,
        source: Option<IpAddr>,
    ) -> Result<(), Errno> {
        let (output, preferred_source, loopback, host_scope) = (4, 7, 1u32, 254);
        let (family, bytes) = (Family::of(address).number(), address_bytes(address));
        let fixed =
            [family, 8 * bytes.len() as u8, 0, 0, LOCAL_TABLE, self.0, host_scope, LOCAL_TYPE, 0, 0, 0, 0];
        let describe = |request: &mut Writer| {
            request.raw(DESTINATION, &bytes).raw(output, &loopback.to_ne_bytes());
            if let Some(source) = source {
                request.raw(preferred_source, &address_bytes(source));
            }
        };
        routing.socket.request(Header::new(kind, flags, &fixed), describe, |_| {})
    }
}
