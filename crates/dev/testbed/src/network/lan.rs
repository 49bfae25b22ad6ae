//! The bridge that joins a cluster's machines.

use std::sync::Mutex;

use ipnet::IpNet;

use super::ranges::{self, LAN};
use crate::{DualStack, Family, Host, Node};

/// The name of every host's link to the LAN. On the gateway it is the bridge itself.
const UPLINK: &str = "eth0";

/// Hosts on one bridge. A [`Cluster`](crate::Cluster) has one; a test that needs no API server can make its own.
#[derive(Debug)]
pub struct Lan {
    gateway: Host,
    members: Mutex<Members>,
}

#[derive(Debug)]
struct Members {
    last_address: u32,
    /// The hosts that have routes to every node's pods.
    routed_hosts: Vec<Host>,
    pod_networks: Vec<(DualStack<IpNet>, Host)>,
}

impl Lan {
    /// A LAN that holds only its gateway.
    #[expect(clippy::new_without_default, reason = "it creates a network namespace")]
    pub fn new() -> Self {
        let gateway = Host::new("gateway", LAN.nth(1));
        gateway.namespace().add_bridge(UPLINK).expect("create the LAN");
        address(&gateway);
        let members =
            Members { last_address: 1, routed_hosts: vec![gateway.clone()], pod_networks: Vec::new() };
        Self { gateway, members: Mutex::new(members) }
    }

    /// The host that holds the bridge. It forwards nothing.
    pub fn gateway(&self) -> &Host {
        &self.gateway
    }

    /// Adds a host whose default route is through `router`.
    pub fn add_external_client(&self, name: &str, router: &Host) -> Host {
        let mut members = self.members.lock().expect("no earlier panic");
        members.last_address += 1;
        let host = Host::new(name, LAN.nth(members.last_address));
        let port = format!("port{}", members.last_address);
        let switch = self.gateway.namespace();
        switch.add_veth(&port, host.namespace(), UPLINK).expect("plug a host in");
        switch.attach(&port, UPLINK).expect("plug a host in");
        address(&host);
        for family in Family::BOTH {
            host.add_route(UPLINK, family.everywhere(), Some(router.ip(family)));
        }
        host
    }

    /// Adds a host with routes to the pods of all nodes, including nodes that are added later.
    pub fn add_host(&self, name: &str) -> Host {
        let host = self.add_external_client(name, &self.gateway);
        let mut members = self.members.lock().expect("no earlier panic");
        for (pods, node) in &members.pod_networks {
            route(&host, *pods, node);
        }
        members.routed_hosts.push(host.clone());
        host
    }

    /// Gives `host`, which [`add_host`](Self::add_host) made, a pod CIDR.
    pub fn make_node(&self, host: &Host) -> Node {
        let mut members = self.members.lock().expect("no earlier panic");
        let number = u8::try_from(members.pod_networks.len() + 1).expect("the LAN holds fewer hosts");
        let pods = ranges::pods_of_node(number);
        for other in members.routed_hosts.iter().filter(|other| other.ips() != host.ips()) {
            route(other, pods, host);
        }
        members.pod_networks.push((pods, host.clone()));
        Node::new(host.clone(), pods, format!("zone-{number}"))
    }
}

fn address(host: &Host) {
    for family in Family::BOTH {
        host.add_address(UPLINK, IpNet::new_assert(host.ip(family), LAN[family].prefix_len()));
    }
}

fn route(from: &Host, pods: DualStack<IpNet>, node: &Host) {
    for family in Family::BOTH {
        from.add_route(UPLINK, pods[family], Some(node.ip(family)));
    }
}
