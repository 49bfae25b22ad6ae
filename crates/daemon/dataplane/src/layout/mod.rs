//! The fixed chains, which follow from the node's settings and never from a Service.

mod claim;
mod filter;
mod masquerade;
mod translation;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::{IpNet, Ipv4Net};
use netfilter::Family;
use netfilter::nft::Side::Destination;
use netfilter::nft::Statement::{self, Outside, Within};
use netfilter::nft::{Chain, ChainKind, Hook, HookPoint, Interface, Rule};

pub use claim::Claim;
pub use filter::{LOOPBACK_GUARD_CHAIN, UNALLOCATED_CHAIN, loopback_guard};
pub use translation::{API_SERVERS_CHAIN, SERVICES_CHAIN, api_server_bypass};

/// Where our chains hook. iptables and kube-proxy translate at -100, filter at 0 and masquerade at 100.
pub mod priority {
    pub const CLAIM: i32 = -104;
    /// The chains that confirm a claim in nftables mode, and those that stand in for them during a takeover.
    pub const CONFIRM: i32 = -102;
    pub const BEFORE_CONFIRM: i32 = -103;
    pub const BEFORE_DESTINATION_NAT: i32 = -101;
    pub const AFTER_DESTINATION_NAT: i32 = -99;
    pub const BEFORE_FILTER: i32 = -1;
    pub const AFTER_FILTER: i32 = 1;
    pub const BEFORE_SOURCE_NAT: i32 = 99;
    pub const AFTER_SOURCE_NAT: i32 = 101;
}

/// Which rules we have in tables that are not ours alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// None. We translate whatever iptables has not.
    Nothing,
    /// Some in kube-proxy's chains in iptables, which make Service traffic skip the `nat` rules that follow them.
    Iptables {
        /// Whether a packet keeps its claim through `FORWARD`, to be accepted by it.
        keeps_claims: bool,
        /// False if the rules could not be written, and may be missing.
        is_written: bool,
    },
    /// Some in kube-proxy's nftables table. We translate before iptables.
    Nftables,
}

/// How to tell that a packet comes from a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PodTraffic {
    /// By its source. In a family with no network here, nothing is known to be or not to be a pod.
    Networks(Vec<IpNet>),
    /// By the interface that it came in through.
    Interface(Interface),
}

/// The settings that the fixed chains follow from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The bit of the packet mark that asks for masquerading.
    pub masquerade_mark: u32,
    /// Whether connections to ClusterIPs are masqueraded whatever their source.
    pub masquerades_all: bool,
    /// How pods are recognised.
    pub pods: PodTraffic,
    /// NodePorts answer on this machine's addresses within these, apart from loopback.
    pub node_port_networks: Vec<IpNet>,
    /// Whether they also answer this machine on IPv4 loopback.
    pub localhost_node_ports: bool,
    /// Whether neighbours must be kept from loopback, because `route_localnet` is on.
    pub guards_loopback: bool,
    /// Our rules in shared tables.
    pub sharing: Sharing,
    /// Whether a ClusterIP refuses the ports that its Service does not define.
    pub refuses_other_ports: bool,
    /// Whether to drop what is sent to an address in `service_networks` that no Service has.
    pub drops_unallocated: bool,
    /// The ServiceCIDRs.
    pub service_networks: Vec<IpNet>,
    /// Addresses in them that the node cannot do without, and that are never refused or dropped.
    pub spared: Vec<IpAddr>,
    /// The API servers, while none can be reached.
    pub unreachable_servers: Vec<SocketAddr>,
    /// Whether kube-proxy's IPVS mode has left its virtual servers, which must get no new connections.
    pub has_ipvs_leftovers: bool,
    /// Whether the kernel can reject. If not, what would be rejected is dropped.
    pub can_reject: bool,
}

impl Default for Layout {
    fn default() -> Self {
        Self {
            masquerade_mark: 1 << 14,
            masquerades_all: false,
            pods: PodTraffic::Networks(Vec::new()),
            node_port_networks: Family::ALL.map(everywhere).into(),
            localhost_node_ports: false,
            guards_loopback: false,
            sharing: Sharing::Nothing,
            refuses_other_ports: true,
            drops_unallocated: false,
            service_networks: Vec::new(),
            spared: Vec::new(),
            unreachable_servers: Vec::new(),
            has_ipvs_leftovers: false,
            can_reject: true,
        }
    }
}

/// The network that holds every address of a family.
pub fn everywhere(family: Family) -> IpNet {
    family.choose(IpNet::V4(Default::default()), IpNet::V6(Default::default()))
}

fn loopback(family: Family) -> IpNet {
    family.choose(
        Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8).into(),
        IpAddr::from(Ipv6Addr::LOCALHOST).into(),
    )
}

fn of_family(networks: &[IpNet], family: Family) -> impl Iterator<Item = IpNet> {
    networks.iter().copied().filter(move |network| Family::of(network.addr()) == family)
}

fn jump(chain: &str) -> Statement {
    Statement::Jump(chain.to_owned())
}

fn goto(chain: &str) -> Statement {
    Statement::Goto(chain.to_owned())
}

fn chain(name: &str, rules: Vec<Rule>) -> Chain {
    Chain { name: name.to_owned(), hook: None, rules }
}

fn hooked(name: &str, kind: ChainKind, point: HookPoint, priority: i32, rules: Vec<Rule>) -> Chain {
    Chain { hook: Some(Hook { kind, point, priority }), ..chain(name, rules) }
}

impl Layout {
    /// Whether NodePorts answer other machines on this address of ours.
    pub fn has_node_ports_on(&self, address: IpAddr) -> bool {
        !address.is_loopback() && self.node_port_networks.iter().any(|network| network.contains(&address))
    }

    /// Every fixed chain of one family's table.
    pub fn chains(&self, family: Family) -> Vec<Chain> {
        [self.translation(family), self.masquerading(family), self.filtering(family)].concat()
    }

    /// One rule for each network on which NodePorts answer.
    fn on_node_ports(&self, family: Family, rest: &[Statement]) -> Vec<Rule> {
        let rule = |network: IpNet| {
            let within = (network.prefix_len() > 0).then_some(Within(Destination, network));
            let conditions = within.into_iter().chain([Outside(Destination, loopback(family))]);
            Rule(conditions.chain(rest.iter().cloned()).collect())
        };
        of_family(&self.node_port_networks, family).map(rule).collect()
    }

    fn on_localhost(&self, family: Family, rest: &[Statement]) -> Option<Rule> {
        let is_on = self.localhost_node_ports && family == Family::Ipv4;
        is_on.then(|| Rule([&[Within(Destination, loopback(family))], rest].concat()))
    }

    fn keeps_claims(&self) -> bool {
        matches!(self.sharing, Sharing::Iptables { keeps_claims: true, .. })
    }

    /// Whether our own chains send the refusal, rather than asking iptables to.
    fn rejects_directly(&self) -> bool {
        !matches!(self.sharing, Sharing::Iptables { is_written: true, .. })
            || self.has_ipvs_leftovers
            || !self.can_reject
    }
}
