//! Links, addresses and routes.

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::{MutexGuard, PoisonError};

use ipnet::IpNet;
use libc::{
    AF_INET, AF_INET6, IFA_F_NODAD, IFA_LOCAL, IFF_UP, IFLA_ADDRESS, IFLA_IFNAME, IFLA_INFO_DATA,
    IFLA_INFO_KIND, IFLA_LINKINFO, IFLA_MASTER, IFLA_NET_NS_FD, RT_SCOPE_LINK, RT_SCOPE_UNIVERSE,
    RT_TABLE_MAIN, RTA_DST, RTA_GATEWAY, RTA_OIF, RTM_GETLINK, RTM_NEWADDR, RTM_NEWLINK, RTM_NEWROUTE,
    RTM_SETLINK, RTN_UNICAST, RTPROT_STATIC,
};
use netlink::wire::{CREATE, EXCLUSIVE, Header, Message, Writer, address_bytes};
use rustix::io::Errno;

use crate::error::{Context, Error};
use crate::namespace::Namespace;

const IFLA_BR_MCAST_SNOOPING: u16 = 23;
const VETH_INFO_PEER: u16 = 1;

impl Namespace {
    /// Joins this namespace to `peer` with a veth pair, and brings both ends up.
    pub fn add_veth(&self, name: &str, peer: &Namespace, peer_name: &str) -> Result<(), Error> {
        self.add_veth_at(0, name, peer, peer_name)
    }

    /// Like [`Self::add_veth`], and gives this end the interface index `index`, unless that is 0.
    pub fn add_veth_at(
        &self,
        index: u32,
        name: &str,
        peer: &Namespace,
        peer_name: &str,
    ) -> Result<(), Error> {
        self.add_link(index, name, "veth", |settings| {
            settings.nested(VETH_INFO_PEER, |far_end| {
                far_end.extend(&ifinfomsg(0, 0)).text(IFLA_IFNAME, peer_name);
                far_end.raw(IFLA_NET_NS_FD, &peer.descriptor.as_raw_fd().to_ne_bytes());
            });
        })?;
        peer.set_up(peer_name)?;
        // The kernel may take a second to notice the carrier, but does so at once when it is asked about the link.
        self.index_of(name).and(peer.index_of(peer_name)).map(drop)
    }

    /// Creates a bridge and brings it up.
    pub fn add_bridge(&self, name: &str) -> Result<(), Error> {
        // Without snooping, neighbour discovery does not wait for multicast membership reports.
        self.add_link(0, name, "bridge", |settings| _ = settings.raw(IFLA_BR_MCAST_SNOOPING, &[0]))?;
        // Fix the MAC address. By default a bridge takes the lowest of its ports' addresses, so adding a port could
        // invalidate its neighbours' ARP entries.
        self.set_link(name, 0, |it| _ = it.raw(IFLA_ADDRESS, &[2, 0, 0, 0, 0, 1]))
            .while_trying_to(format_args!("give {name} a hardware address"))
    }

    /// Makes the link `name` a port of `bridge`.
    pub fn attach(&self, name: &str, bridge: &str) -> Result<(), Error> {
        let master = self.index_of(bridge)?.to_ne_bytes();
        self.set_link(name, 0, |it| _ = it.raw(IFLA_MASTER, &master))
            .while_trying_to(format_args!("attach {name} to {bridge}"))?;
        // The first port gives the bridge its carrier. As in `add_veth_at`, asking makes the kernel notice that.
        self.index_of(bridge).map(drop)
    }

    /// Gives the link `name` an address, and with it a route to the rest of the address's network.
    pub fn add_address(&self, name: &str, address: IpNet) -> Result<(), Error> {
        let header = [family(address.addr()), address.prefix_len(), IFA_F_NODAD as u8, RT_SCOPE_UNIVERSE];
        let ifaddrmsg = [header, self.index_of(name)?.to_ne_bytes()];
        self.create(RTM_NEWADDR, ifaddrmsg.as_flattened(), |it| {
            _ = it.raw(IFA_LOCAL, &address_bytes(address.addr()))
        })
        .while_trying_to(format_args!("add {address} to {name}"))
    }

    /// Routes `destination` out of the link `name`: through `gateway`, or directly when there is none.
    pub fn add_route(&self, name: &str, destination: IpNet, gateway: Option<IpAddr>) -> Result<(), Error> {
        let scope = if gateway.is_some() { RT_SCOPE_UNIVERSE } else { RT_SCOPE_LINK };
        let selector = [family(destination.addr()), destination.prefix_len(), 0, 0];
        let rtmsg = [selector, [RT_TABLE_MAIN, RTPROT_STATIC, scope, RTN_UNICAST], [0; 4]];
        let index = self.index_of(name)?.to_ne_bytes();
        self.create(RTM_NEWROUTE, rtmsg.as_flattened(), |route| {
            route.raw(RTA_DST, &address_bytes(destination.network())).raw(RTA_OIF, &index);
            if let Some(gateway) = gateway {
                route.raw(RTA_GATEWAY, &address_bytes(gateway));
            }
        })
        .while_trying_to(format_args!("route {destination} out of {name}"))
    }

    pub(crate) fn set_up(&self, name: &str) -> Result<(), Error> {
        self.set_link(name, IFF_UP, |_| {}).while_trying_to(format_args!("bring {name} up"))
    }

    fn add_link(
        &self,
        index: u32,
        name: &str,
        kind: &str,
        settings: impl FnOnce(&mut Writer),
    ) -> Result<(), Error> {
        let info = |it: &mut Writer| _ = it.text(IFLA_INFO_KIND, kind).nested(IFLA_INFO_DATA, settings);
        let link = |it: &mut Writer| _ = it.text(IFLA_IFNAME, name).nested(IFLA_LINKINFO, info);
        self.create(RTM_NEWLINK, &ifinfomsg(index, IFF_UP), link)
            .while_trying_to(format_args!("create {kind} {name}"))
    }

    fn set_link(&self, name: &str, flags: i32, changes: impl FnOnce(&mut Writer)) -> Result<(), Errno> {
        let link = |it: &mut Writer| changes(it.text(IFLA_IFNAME, name));
        self.socket().request(Header::new(RTM_SETLINK, 0, &ifinfomsg(0, flags)), link, |_| {})
    }

    fn index_of(&self, name: &str) -> Result<u32, Error> {
        let mut index = None;
        let read = |reply: &Message<'_>| index = reply.split::<8>().and_then(|it| it.0.last_chunk().copied());
        self.socket()
            .request(Header::new(RTM_GETLINK, 0, &ifinfomsg(0, 0)), |it| _ = it.text(IFLA_IFNAME, name), read)
            .and_then(|()| index.map(u32::from_ne_bytes).ok_or(Errno::NODEV))
            .while_trying_to(format_args!("find link {name}"))
    }

    /// Creates an object that must not exist yet.
    fn create(&self, kind: u16, fixed: &[u8], attributes: impl FnOnce(&mut Writer)) -> Result<(), Errno> {
        self.socket().request(Header::new(kind, CREATE | EXCLUSIVE, fixed), attributes, |_| {})
    }

    fn socket(&self) -> MutexGuard<'_, netlink::Socket> {
        self.rtnetlink.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The fixed header of a link message that raises `flags` and leaves the link's other flags alone.
fn ifinfomsg(index: u32, flags: i32) -> Vec<u8> {
    [[0; 4], index.to_ne_bytes(), flags.to_ne_bytes(), flags.to_ne_bytes()].concat()
}

fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() { AF_INET } else { AF_INET6 }) as u8
}
