//! A node, its pods and a machine outside, each in a namespace of its own.

mod client;
mod servers;

use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use ipnet::IpNet;
use netfilter::Family;
use netns::Namespace;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use client::socket_error;
pub use client::{Client, Outcome, of_family};
use servers::Servers;

use crate::plan::Plan;

/// The prefix of the names of the node's links to its pods.
pub const POD_LINK_PREFIX: &str = "pod";
const OUTSIDE_LINK: &str = "outside";
const UPLINK: &str = "eth0";

pub struct Network {
    pub node: Namespace,
    pub client: Client,
    pub external_client: Client,
    /// The families that the kernel has.
    pub families: Vec<Family>,
}

impl Network {
    pub fn build(plan: &Plan) -> Result<Self> {
        // Each port of each pod needs file descriptors. If the limit cannot be raised, opening a socket reports it.
        let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

        let has_ipv6 = Path::new("/proc/sys/net/ipv6").exists();
        let families: Vec<_> = Family::ALL.into_iter().filter(|it| it.choose(true, has_ipv6)).collect();
        let node = Namespace::new()?;
        for family in &families {
            node.set_sysctl(family.choose("ipv4/ip_forward", "ipv6/conf/all/forwarding"), "1")?;
            // Turn off the ICMP rate limit, under which a rejected connection could look like a dropped one.
            let (name, no_types) = family.choose(("ipv4/icmp_ratemask", "0"), ("ipv6/icmp/ratemask", ""));
            node.set_sysctl(name, no_types)?;
        }
        let is_usable = |address: &&IpAddr| families.contains(&Family::of(**address));
        let attach = |link: &str, addresses: &[IpAddr]| -> Result<Namespace> {
            let host = Namespace::new()?;
            node.add_veth(link, &host, UPLINK)?;
            for address in addresses.iter().filter(is_usable) {
                let router = of_family(plan.node, Family::of(*address));
                node.add_address(link, router.into())?;
                node.add_route(link, (*address).into(), None)?;
                host.add_address(UPLINK, (*address).into())?;
                host.add_route(UPLINK, router.into(), None)?;
                host.add_route(UPLINK, default_route(router), Some(router))?;
            }
            Ok(host)
        };

        let client = Client::new(attach(POD_LINK_PREFIX, &plan.client)?, plan.client);
        let external_client = Client::new(attach(OUTSIDE_LINK, &plan.external_client)?, plan.external_client);
        // Without a default route, the kernel would discard a packet before the rules could reject it.
        for gateway in plan.external_client.iter().filter(is_usable) {
            node.add_route(OUTSIDE_LINK, default_route(*gateway), Some(*gateway))?;
        }
        let mut servers = Servers::default();
        for (number, (address, pod)) in plan.pods.iter().filter(|(address, _)| is_usable(address)).enumerate()
        {
            // Once `host` is dropped, the pod's sockets keep its namespace alive.
            let host = attach(&format!("{POD_LINK_PREFIX}{number}"), &[*address])?;
            host.run(|| pod.ports.iter().try_for_each(|port| servers.listen((*address, *port).into())))?
                .map_err(socket_error)?;
        }
        servers.start().map_err(socket_error)?;
        Ok(Self { node, client, external_client, families })
    }
}

/// The destination of a default route in the family of `address`.
fn default_route(address: IpAddr) -> IpNet {
    IpNet::new_assert(address, 0).trunc()
}
