//! Allocates addresses and NodePorts that the file does not use.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};
use netfilter::Family;
use service_model::{Service, Slice};

/// What an address is for. Each purpose has a range that is reserved for documentation or benchmarks.
#[derive(Clone, Copy)]
pub enum Purpose {
    Pod,
    ClusterIp,
    Balancer,
    Machine,
}

pub struct Allocator {
    addresses: HashSet<IpAddr>,
    node_ports: HashSet<i32>,
}

impl Allocator {
    pub fn avoiding(services: &[Service]) -> Self {
        let endpoints = services.iter().flat_map(Service::endpoints).filter_map(Slice::address);
        Self {
            addresses: services.iter().flat_map(Service::addresses).chain(endpoints).collect(),
            node_ports: services.iter().flat_map(Service::ports).filter_map(|port| port.node_port).collect(),
        }
    }

    pub fn address(&mut self, purpose: Purpose, family: Family) -> Result<IpAddr> {
        let (ipv4, size, ipv6) = match purpose {
            Purpose::Pod => (Ipv4Addr::new(198, 18, 0, 0), u16::MAX, 2),
            Purpose::ClusterIp => (Ipv4Addr::new(198, 19, 0, 0), u16::MAX, 3),
            Purpose::Balancer => (Ipv4Addr::new(198, 51, 100, 0), 255, 4),
            Purpose::Machine => (Ipv4Addr::new(203, 0, 113, 0), 255, 1),
        };
        let nth = |n: u16| match family {
            Family::Ipv4 => IpAddr::from(Ipv4Addr::from_bits(ipv4.to_bits() + u32::from(n))),
            Family::Ipv6 => IpAddr::from(Ipv6Addr::new(0x2001, 0xdb8, ipv6, 0, 0, 0, 0, n)),
        };
        let free = (1..size).map(nth).find(|address| self.addresses.insert(*address));
        free.with_context(|| format!("leaves the demo no free address after {}; use fewer Services", nth(0)))
    }

    pub fn node_port(&mut self) -> Result<i32> {
        let free = (30_000..=32_767).find(|port| self.node_ports.insert(*port));
        free.context("leaves the demo no free NodePort; use fewer ports")
    }
}
