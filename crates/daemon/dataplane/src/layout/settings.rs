//! The node settings from which the fixed chains are built.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use netfilter::Family;
use netfilter::nft::Side::Destination;
use netfilter::nft::Statement::{self, AddrIn, AddrNotIn};
use netfilter::nft::{Interface, Rule};

use super::build::{all_addresses, loopback, of_family};

/// Which rules nodegate keeps in tables that it shares with other programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// No shared rules. nodegate translates whatever iptables has not.
    Nothing,
    /// Rules in kube-proxy's iptables chains, which make Service traffic skip the later rules of the `nat` table.
    Iptables {
        /// Whether a connection keeps its [`Claim`](super::Claim) through `FORWARD`, where a shared rule accepts it
        /// by that.
        keeps_claims: bool,
        /// False if the rules could not be written, and may be missing.
        is_written: bool,
    },
    /// Rules in kube-proxy's nftables table. nodegate translates before iptables does.
    Nftables,
}

/// How to tell that a packet comes from a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PodTraffic {
    /// By its source address. In a family with no network listed, no packet is classed as a pod's or as external.
    Networks(Vec<IpNet>),
    /// By the interface that it came in through.
    Interface(Interface),
}

/// The settings from which the fixed chains are built.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The bit of the packet mark that asks for masquerading.
    pub masquerade_mark: u32,
    /// Whether connections to ClusterIPs are masqueraded whatever their source.
    pub masquerades_all: bool,
    /// How pods are recognised.
    pub pods: PodTraffic,
    /// NodePorts answer on the node's addresses within these networks, except loopback.
    pub node_port_networks: Vec<IpNet>,
    /// Whether NodePorts also answer the node itself on IPv4 loopback.
    pub localhost_node_ports: bool,
    /// Whether to drop other hosts' packets to and from 127.0.0.0/8, which `route_localnet` would let in.
    pub guards_loopback: bool,
    /// nodegate's rules in shared tables.
    pub sharing: Sharing,
    /// Whether a ClusterIP refuses the ports that its Service does not define.
    pub refuses_other_ports: bool,
    /// Whether to drop what is sent to an address in `service_networks` that no Service has.
    pub drops_unallocated: bool,
    /// The ServiceCIDRs.
    pub service_networks: Vec<IpNet>,
    /// Addresses within `service_networks` that are never refused or dropped: the node's own and the API servers'.
    pub exempt_addresses: Vec<IpAddr>,
    /// The API servers' addresses while none of them can be reached, and otherwise empty.
    pub unreachable_servers: Vec<SocketAddr>,
    /// Whether kube-proxy's IPVS mode has left its virtual servers, which must get no new connections.
    pub has_ipvs_leftovers: bool,
    /// Whether the kernel has the `reject` statement. If not, `drop` is used instead.
    pub can_reject: bool,
    /// Whether to note the resets and ICMP errors that answer a connection's first packet, for endpoint health.
    pub watches_replies: bool,
    /// Whether to count the connections to each frontend.
    pub counts_connections: bool,
}

impl Default for Layout {
    fn default() -> Self {
        Self {
            masquerade_mark: 1 << 14,
            masquerades_all: false,
            pods: PodTraffic::Networks(Vec::new()),
            node_port_networks: Family::ALL.map(all_addresses).into(),
            localhost_node_ports: false,
            guards_loopback: false,
            sharing: Sharing::Nothing,
            refuses_other_ports: true,
            drops_unallocated: false,
            service_networks: Vec::new(),
            exempt_addresses: Vec::new(),
            unreachable_servers: Vec::new(),
            has_ipvs_leftovers: false,
            can_reject: true,
            watches_replies: false,
            counts_connections: false,
        }
    }
}

impl Layout {
    /// Whether NodePorts answer other hosts on this address of the node.
    pub fn has_node_ports_on(&self, address: IpAddr) -> bool {
        !address.is_loopback() && self.node_port_networks.iter().any(|network| network.contains(&address))
    }

    /// Whether they answer anyone there, including the node itself.
    pub fn answers_node_ports_on(&self, address: IpAddr) -> bool {
        self.has_node_ports_on(address) || self.localhost_node_ports && address.is_loopback()
    }

    /// For each network on which NodePorts answer, a rule that matches it and continues with `rest`.
    pub(super) fn on_node_ports(&self, family: Family, rest: &[Statement]) -> Vec<Rule> {
        let rule = |network: IpNet| {
            let within = (network.prefix_len() > 0).then_some(AddrIn(Destination, network));
            let conditions = within.into_iter().chain([AddrNotIn(Destination, loopback(family))]);
            Rule(conditions.chain(rest.iter().cloned()).collect())
        };
        of_family(&self.node_port_networks, family).map(rule).collect()
    }

    /// The same for IPv4 loopback, if NodePorts answer there.
    pub(super) fn on_localhost(&self, family: Family, rest: &[Statement]) -> Option<Rule> {
        let is_on = self.localhost_node_ports && family == Family::Ipv4;
        is_on.then(|| Rule([&[AddrIn(Destination, loopback(family))], rest].concat()))
    }

    pub(super) fn keeps_claims(&self) -> bool {
        matches!(self.sharing, Sharing::Iptables { keeps_claims: true, .. })
    }

    /// Whether nodegate's own chains reject connections, instead of marking them for its rule in iptables to
    /// reject.
    pub(super) fn rejects_directly(&self) -> bool {
        !matches!(self.sharing, Sharing::Iptables { is_written: true, .. })
            || self.has_ipvs_leftovers
            || !self.can_reject
    }
}
