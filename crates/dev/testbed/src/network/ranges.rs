//! The address plan. Every range is reserved for documentation or benchmarks, so no real host has one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use crate::DualStack;

/// The LAN that joins API servers, nodes and outside clients.
pub const LAN: DualStack<IpNet> = DualStack { v4: v4([203, 0, 113], 24), v6: v6(1, 0, 64) };
/// All pods: the proxy's `clusterCIDR`.
pub const PODS: DualStack<IpNet> = DualStack { v4: v4([198, 18, 0], 16), v6: v6(2, 0, 48) };
/// ClusterIPs, with room for 65,000 Services.
pub const SERVICES: DualStack<IpNet> = DualStack { v4: v4([198, 19, 0], 16), v6: v6(3, 0, 112) };
/// Left to tests, for external IPs, load balancers and the like.
pub const EXTERNAL: DualStack<IpNet> = DualStack { v4: v4([198, 51, 100], 24), v6: v6(4, 0, 64) };

/// The part of [`PODS`] that belongs to one node.
pub(crate) fn pods_of_node(number: u8) -> DualStack<IpNet> {
    DualStack { v4: v4([198, 18, number], 24), v6: v6(2, number.into(), 64) }
}

const fn v4([a, b, c]: [u8; 3], length: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(a, b, c, 0)), length)
}

const fn v6(range: u16, subnet: u16, length: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, range, subnet, 0, 0, 0, 0)), length)
}
