//! Links, addresses and routes.

use std::net::IpAddr;
use std::os::fd::AsRawFd;

use ipnet::IpNet;
use rustix::net::AddressFamily;

use crate::error::{Context, Error};
use crate::namespace::Namespace;
use crate::rtnetlink::Body;

const RTM_NEWLINK: u16 = 16;
const RTM_GETLINK: u16 = 18;
const RTM_SETLINK: u16 = 19;
const RTM_NEWADDR: u16 = 20;
const RTM_NEWROUTE: u16 = 24;

const IFF_UP: u32 = 1;
const IFLA_ADDRESS: u16 = 1;
const IFLA_IFNAME: u16 = 3;
const IFLA_MASTER: u16 = 10;
const IFLA_LINKINFO: u16 = 18;
const IFLA_NET_NS_FD: u16 = 28;
const IFLA_INFO_KIND: u16 = 1;
const IFLA_INFO_DATA: u16 = 2;
const IFLA_BR_MCAST_SNOOPING: u16 = 23;
const VETH_INFO_PEER: u16 = 1;

const IFA_LOCAL: u16 = 2;
const IFA_F_NODAD: u8 = 2;

const RTA_DST: u16 = 1;
const RTA_OIF: u16 = 4;
const RTA_GATEWAY: u16 = 5;
const RT_TABLE_MAIN: u8 = 254;
const RTPROT_STATIC: u8 = 4;
const RT_SCOPE_UNIVERSE: u8 = 0;
const RT_SCOPE_LINK: u8 = 253;
const RTN_UNICAST: u8 = 1;

impl Namespace {
    /// Joins this namespace to `peer` with a veth pair, and brings both ends up.
    pub fn add_veth(&self, name: &str, peer: &Namespace, peer_name: &str) -> Result<(), Error> {
        self.add_veth_at(0, name, peer, peer_name)
    }

    /// Likewise, and gives this end the `index`, unless that is 0.
    pub fn add_veth_at(
        &self,
        index: u32,
        name: &str,
        peer: &Namespace,
        peer_name: &str,
    ) -> Result<(), Error> {
        let far_end = link(peer_name, 0).number(IFLA_NET_NS_FD, peer.descriptor.as_raw_fd().cast_unsigned());
        self.add_link(index, name, "veth", Body::default().nested(VETH_INFO_PEER, far_end))?;
        peer.set_up(peer_name)?;
        // The kernel may put off noticing a carrier for a second, but catches up when asked about the link.
        self.index_of(name).and(peer.index_of(peer_name)).map(drop)
    }

    /// Creates a bridge and brings it up.
    pub fn add_bridge(&self, name: &str) -> Result<(), Error> {
        // Without snooping, neighbour discovery does not wait for multicast membership reports.
        self.add_link(0, name, "bridge", Body::default().bytes(IFLA_BR_MCAST_SNOOPING, &[0]))?;
        // Left alone, it takes its lowest port's address, and a new port would make it deaf to its neighbours.
        self.rtnetlink
            .change(RTM_SETLINK, link(name, 0).bytes(IFLA_ADDRESS, &[2, 0, 0, 0, 0, 1]))
            .while_trying_to(format_args!("give {name} a hardware address"))
    }

    /// Makes the link `name` a port of `bridge`.
    pub fn attach(&self, name: &str, bridge: &str) -> Result<(), Error> {
        self.rtnetlink
            .change(RTM_SETLINK, link(name, 0).number(IFLA_MASTER, self.index_of(bridge)?))
            .while_trying_to(format_args!("attach {name} to {bridge}"))?;
        // As in `add_veth`: the first port gives the bridge its carrier.
        self.index_of(bridge).map(drop)
    }

    /// Gives the link `name` an address, and with it a route to the rest of the address's network.
    pub fn add_address(&self, name: &str, address: IpNet) -> Result<(), Error> {
        let header = [family(address.addr()), address.prefix_len(), IFA_F_NODAD, RT_SCOPE_UNIVERSE];
        let body = Body::new(&[&header, &self.index_of(name)?.to_ne_bytes()])
            .bytes(IFA_LOCAL, &octets(address.addr()));
        self.rtnetlink.create(RTM_NEWADDR, body).while_trying_to(format_args!("add {address} to {name}"))
    }

    /// Routes `destination` out of the link `name`: through `gateway`, or directly when there is none.
    pub fn add_route(&self, name: &str, destination: IpNet, gateway: Option<IpAddr>) -> Result<(), Error> {
        let scope = if gateway.is_some() { RT_SCOPE_UNIVERSE } else { RT_SCOPE_LINK };
        let selector = [family(destination.addr()), destination.prefix_len(), 0, 0];
        let mut body = Body::new(&[&selector, &[RT_TABLE_MAIN, RTPROT_STATIC, scope, RTN_UNICAST], &[0; 4]])
            .bytes(RTA_DST, &octets(destination.network()))
            .number(RTA_OIF, self.index_of(name)?);
        if let Some(gateway) = gateway {
            body = body.bytes(RTA_GATEWAY, &octets(gateway));
        }
        self.rtnetlink
            .create(RTM_NEWROUTE, body)
            .while_trying_to(format_args!("route {destination} out of {name}"))
    }

    pub(crate) fn set_up(&self, name: &str) -> Result<(), Error> {
        self.rtnetlink
            .change(RTM_SETLINK, link(name, IFF_UP))
            .while_trying_to(format_args!("bring {name} up"))
    }

    fn add_link(&self, index: u32, name: &str, kind: &str, settings: Body) -> Result<(), Error> {
        let info = Body::default().text(IFLA_INFO_KIND, kind).nested(IFLA_INFO_DATA, settings);
        self.rtnetlink
            .create(RTM_NEWLINK, link_at(index, name, IFF_UP).nested(IFLA_LINKINFO, info))
            .while_trying_to(format_args!("create {kind} {name}"))
    }

    fn index_of(&self, name: &str) -> Result<u32, Error> {
        let reply = self
            .rtnetlink
            .get(RTM_GETLINK, link(name, 0))
            .while_trying_to(format_args!("find link {name}"))?;
        Ok(u32::from_ne_bytes([reply[4], reply[5], reply[6], reply[7]]))
    }
}

/// An `ifinfomsg` that picks a link by name, raises `flags` and leaves its other flags alone.
fn link(name: &str, flags: u32) -> Body {
    link_at(0, name, flags)
}

fn link_at(index: u32, name: &str, flags: u32) -> Body {
    Body::new(&[&[0; 4], &index.to_ne_bytes(), &flags.to_ne_bytes(), &flags.to_ne_bytes()])
        .text(IFLA_IFNAME, name)
}

fn family(address: IpAddr) -> u8 {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    family.as_raw() as u8
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
