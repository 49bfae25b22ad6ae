//! Lists and deletes IPVS's virtual servers, over generic netlink.

use std::fmt;
use std::net::SocketAddr;

use netlink::Socket;
use netlink::wire::{Attributes, DUMP, Header, Message, NESTED, Writer, address_bytes, read_address};
use rustix::io::Errno;

use crate::{Error, Family, Protocol};

const DELETE_SERVICE: u8 = 3;
const GET_SERVICE: u8 = 4;
const GET_DESTINATION: u8 = 8;
const VERSION: u8 = 1;

const SERVICE: u16 = 1;
const FAMILY: u16 = 1;
const PROTOCOL: u16 = 2;
const ADDRESS: u16 = 3;
const PORT: u16 = 4;

/// A virtual server on an address and port. Those that match a firewall mark are never listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct VirtualServer {
    pub protocol: Protocol,
    pub address: SocketAddr,
}

impl VirtualServer {
    fn decode(service: Attributes<'_>) -> Option<Self> {
        let number = |kind| u8::try_from(u16::from_ne_bytes(service.array(kind)?)).ok();
        let len = Family::from_number(number(FAMILY)?)?.address_len();
        let ip = read_address(service.raw(ADDRESS)?.get(..len)?)?;
        Some(Self {
            protocol: Protocol::from_number(number(PROTOCOL)?)?,
            address: SocketAddr::new(ip, u16::from_be_bytes(service.array(PORT)?)),
        })
    }

    fn encode(self, request: &mut Writer) {
        let mut address = address_bytes(self.address.ip()).to_vec();
        address.resize(Family::Ipv6.address_len(), 0);
        request.nested(SERVICE | NESTED, |service| {
            service
                .raw(FAMILY, &u16::from(Family::of(self.address.ip()).number()).to_ne_bytes())
                .raw(PROTOCOL, &(self.protocol as u16).to_ne_bytes())
                .raw(ADDRESS, &address)
                .raw(PORT, &self.address.port().to_be_bytes());
        });
    }
}

impl fmt::Display for VirtualServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.protocol)
    }
}

/// A connection to IPVS in the network namespace in which it was opened.
pub struct Ipvs {
    socket: Socket,
    /// The message type that the kernel has given IPVS.
    id: u16,
}

impl Ipvs {
    /// Connects, which loads the module `ip_vs`. `None` if the kernel has no IPVS.
    pub fn open() -> Result<Option<Self>, Error> {
        let (controller, get_family, family_id, family_name) = (0x10, 3, 1, 2);
        let (mut socket, mut id) = (Socket::generic().map_err(Error::during("open a netlink socket"))?, None);
        let outcome = socket.request(
            Header::new(controller, 0, &[get_family, VERSION, 0, 0]),
            |request| _ = request.text(family_name, "IPVS"),
            |reply| id = reply.attributes().array(family_id).map(u16::from_ne_bytes),
        );
        match outcome {
            Ok(()) | Err(Errno::NOENT) => Ok(id.map(|id| Self { socket, id })),
            Err(errno) => Err(Error::during("look for IPVS")(errno)),
        }
    }

    /// All virtual servers.
    pub fn servers(&mut self) -> Result<Vec<VirtualServer>, Error> {
        let mut servers = Vec::new();
        let read = |it: &Message<'_>| servers.extend(VirtualServer::decode(it.attributes().nested(SERVICE)));
        let outcome =
            self.socket.request(Header::new(self.id, DUMP, &[GET_SERVICE, VERSION, 0, 0]), |_| {}, read);
        outcome.map(|()| servers).map_err(Error::during("list IPVS's virtual servers"))
    }

    /// How many connections IPVS has for `server`. Half-closed ones and UDP flows count, and so do those that have just ended.
    pub fn connections(&mut self, server: VirtualServer) -> Result<u64, Error> {
        let (destination, active, inactive, mut total) = (2, 7, 8, 0);
        let read = |it: &Message<'_>| {
            let counts = [active, inactive].map(|kind| it.attributes().nested(destination).native(kind));
            total += counts.into_iter().flatten().map(u64::from).sum::<u64>();
        };
        let fixed = [GET_DESTINATION, VERSION, 0, 0];
        let outcome = self.socket.request(Header::new(self.id, DUMP, &fixed), |it| server.encode(it), read);
        outcome
            .map(|()| total)
            .map_err(Error::during(format_args!("count the connections of IPVS's {server}")))
    }

    /// Deletes `server`, if it exists. That breaks its connections.
    pub fn delete(&mut self, server: VirtualServer) -> Result<(), Error> {
        let fixed = [DELETE_SERVICE, VERSION, 0, 0];
        match self.socket.request(Header::new(self.id, 0, &fixed), |it| server.encode(it), |_| {}) {
            Ok(()) | Err(Errno::SRCH) => Ok(()),
            Err(errno) => Err(Error { action: format!("delete IPVS's {server}"), errno }),
        }
    }
}
