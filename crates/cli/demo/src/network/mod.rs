//! A node, its pods and a machine outside, each in a namespace of its own.

mod client;
mod servers;

use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;
use netfilter::Family;
use netns::Namespace;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use client::{Client, Outcome};
use servers::Servers;

use crate::Error;
use crate::plan::{Addresses, Plan};

/// How the names of the node's links to its pods begin.
pub const POD_LINK_PREFIX: &str = "pod";
const OUTSIDE_LINK: &str = "outside";
const UPLINK: &str = "eth0";

pub struct Network {
    pub node: Namespace,
    pub client: Client,
    pub outsider: Client,
    /// The families that the kernel has.
    pub families: Vec<Family>,
}

pub fn of_family([ipv4, ipv6]: Addresses, family: Family) -> IpAddr {
    family.choose(ipv4, ipv6)
}

impl Network {
    pub fn build(plan: &Plan) -> Result<Self, Error> {
        // Each pod's port takes descriptors. If this fails, running out of them says so.
        let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

        let has_ipv6 = Path::new("/proc/sys/net/ipv6").exists();
        let families: Vec<_> = Family::ALL.into_iter().filter(|it| it.choose(true, has_ipv6)).collect();
        let node = Namespace::new()?;
        for family in &families {
            node.set_sysctl(family.choose("ipv4/ip_forward", "ipv6/conf/all/forwarding"), "1")?;
            // Otherwise a refusal could pass for a drop.
            node.set_sysctl(
                family.choose("ipv4/icmp_ratemask", "ipv6/icmp/ratemask"),
                family.choose("0", ""),
            )?;
        }
        let is_usable = |address: &&IpAddr| families.contains(&Family::of(**address));
        let attach = |link: &str, addresses: &[IpAddr]| -> Result<Namespace, Error> {
            let host = Namespace::new()?;
            node.add_veth(link, &host, UPLINK)?;
            for address in addresses.iter().filter(is_usable) {
                let router = of_family(plan.node, Family::of(*address));
                node.add_address(link, router.into())?;
                node.add_route(link, (*address).into(), None)?;
                host.add_address(UPLINK, (*address).into())?;
                host.add_route(UPLINK, router.into(), None)?;
                host.add_route(UPLINK, everywhere(router), Some(router))?;
            }
            Ok(host)
        };

        let client = Client::new(attach(POD_LINK_PREFIX, &plan.client)?, plan.client);
        let outsider = Client::new(attach(OUTSIDE_LINK, &plan.outsider)?, plan.outsider);
        // A packet needs a route before the rules can refuse it.
        for gateway in plan.outsider.iter().filter(is_usable) {
            node.add_route(OUTSIDE_LINK, everywhere(*gateway), Some(*gateway))?;
        }
        let mut servers = Servers::default();
        for (number, (address, pod)) in plan.pods.iter().filter(|(address, _)| is_usable(address)).enumerate()
        {
            // From here on its sockets keep the namespace alive.
            let host = attach(&format!("{POD_LINK_PREFIX}{number}"), &[*address])?;
            host.run(|| pod.ports.iter().try_for_each(|port| servers.listen((*address, *port).into())))?
                .map_err(Error::Socket)?;
        }
        servers.start().map_err(Error::Socket)?;
        Ok(Self { node, client, outsider, families })
    }
}

/// The network that holds every address of the family of `address`.
fn everywhere(address: IpAddr) -> IpNet {
    IpNet::new_assert(address, 0).trunc()
}
