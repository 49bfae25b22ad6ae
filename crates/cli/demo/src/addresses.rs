//! Hands out addresses and NodePorts that the file does not use.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use netfilter::Family;

use crate::manifest::Manifest;

/// What an address is for. Each has a range reserved for documentation or benchmarks.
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
    pub fn avoiding(manifest: &Manifest) -> Self {
        let services = manifest.services.iter().map(|service| &service.object);
        let endpoints = manifest.slices.iter().flat_map(|slice| &slice.endpoints);
        let addresses =
            services.clone().flat_map(addresses_of).chain(endpoints.flat_map(|endpoint| &endpoint.addresses));
        Self {
            addresses: addresses.filter_map(|text| api::parse_address(text)).collect(),
            node_ports: services.flat_map(|service| &service.spec.ports).map(|port| port.node_port).collect(),
        }
    }

    pub fn address(&mut self, purpose: Purpose, family: Family) -> Result<IpAddr, String> {
        let (ipv4, size, ipv6) = match purpose {
            Purpose::Pod => (Ipv4Addr::new(198, 18, 0, 0), 1 << 16, 2),
            Purpose::ClusterIp => (Ipv4Addr::new(198, 19, 0, 0), 1 << 16, 3),
            Purpose::Balancer => (Ipv4Addr::new(198, 51, 100, 0), 1 << 8, 4),
            Purpose::Machine => (Ipv4Addr::new(203, 0, 113, 0), 1 << 8, 1),
        };
        let nth = |n: u32| {
            family.choose(
                IpAddr::from(Ipv4Addr::from_bits(ipv4.to_bits() + n)),
                IpAddr::from(Ipv6Addr::new(0x2001, 0xdb8, ipv6, 0, 0, 0, 0, n as u16)),
            )
        };
        let free = (1..size - 1).map(nth).find(|address| self.addresses.insert(*address));
        free.ok_or_else(|| format!("leaves the demo no free address after {}; use fewer Services", nth(0)))
    }

    pub fn node_port(&mut self) -> Result<i32, String> {
        let free = (30_000..=32_767).find(|port| self.node_ports.insert(*port));
        free.ok_or_else(|| "leaves the demo no free NodePort; use fewer ports".to_owned())
    }
}

/// Every address that a Service names.
pub fn addresses_of(service: &api::Service) -> impl Iterator<Item = &String> {
    let (spec, balancers) = (&service.spec, &service.status.load_balancer.ingress);
    let all = spec.cluster_ips.iter().chain(&spec.external_ips).chain(balancers.iter().map(|it| &it.ip));
    all.filter(|text| !["", "None"].contains(&text.as_str()))
}
