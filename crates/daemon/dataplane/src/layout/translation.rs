//! The chains that claim and translate the first packet of a connection.

use std::net::SocketAddr;

use netfilter::iptables::BackEnd;
use netfilter::nft::Side::{Destination, Source};
use netfilter::nft::Statement::{
    self, Accept, AddrIn, Dport, FibTypeLocal, Lookup, MetaMarkSet, NumgenOneIn, Return,
};
use netfilter::nft::{Chain, ChainKind, Field, HookPoint, Rule};
use netfilter::{Family, Protocol};
use routing::traffic::Outcome;

use super::build::{base_chain, chain, goto, jump, of_family};
use super::filter::{REFUSE_CHAIN, REFUSE_HERE_CHAIN};
use super::{Claim, Layout, PodTraffic, Sharing, priority};
use crate::pick;
use crate::sets::{ADDRESS, ALLOWED_SOURCES, CLUSTER_IPS, FrontendSets, NODE_PORT, Pool, RESTRICTED};

/// The chain that dispatches on the destination. Every table that has ever carried Services has it.
pub const SERVICES_CHAIN: &str = "services";
pub const API_SERVERS_CHAIN: &str = "api-servers";
const CLAIM_CHAIN: &str = "claim";

/// The chain that lets half of the node's own connections to `servers` skip DNAT, used while no API server answers.
///
/// A Service on an API server's address may point only at servers that are gone, and then the proxy would never
/// learn of new ones. But the address may also work only through DNAT. Trying both ways covers both cases.
pub fn api_server_bypass(family: Family, servers: &[SocketAddr]) -> Chain {
    let rule = |server: &SocketAddr| {
        let (address, tcp) = (AddrIn(Destination, server.ip().into()), Statement::L4proto(Protocol::Tcp));
        [address, tcp, Dport(server.port()), FibTypeLocal(Source), NumgenOneIn(2), Accept].into()
    };
    chain(API_SERVERS_CHAIN, servers.iter().filter(|it| Family::of(it.ip()) == family).map(rule).collect())
}

impl Layout {
    pub(super) fn translation(&self, family: Family) -> Vec<Chain> {
        // Each priority has its own chain names, because changing a chain's priority means deleting it, and packets
        // would miss it for a moment.
        let (prefix, priority) = match self.sharing {
            Sharing::Nftables => ("early", priority::BEFORE_DESTINATION_NAT),
            Sharing::Nothing | Sharing::Iptables { .. } => ("nat", priority::AFTER_DESTINATION_NAT),
        };
        let mut chains = vec![self.services(family), source_ranges(family)];
        if !self.unreachable_servers.is_empty() {
            chains[0].rules.insert(0, [jump(API_SERVERS_CHAIN)].into());
            chains.push(api_server_bypass(family, &self.unreachable_servers));
        }
        let unconfirmed = (self.sharing != Sharing::Nothing).then(|| [Claim::IS_UNCONFIRMED, Accept].into());
        let first: Vec<_> = unconfirmed.into_iter().chain([[jump(SERVICES_CHAIN)].into()]).collect();
        chains.extend(self.nat_base_chains(family, (prefix, priority), first, &[goto(NODE_PORT.name)]));
        chains.extend(self.claims(family));
        chains.extend([&ADDRESS, &NODE_PORT].into_iter().flat_map(|sets| self.frontends(family, sets)));
        chains
    }

    /// The base chains on the two DNAT hooks. Only the output chain handles NodePorts on localhost, since only the
    /// node itself may reach those.
    fn nat_base_chains(
        &self,
        family: Family,
        (prefix, priority): (&str, i32),
        rules: Vec<Rule>,
        on_localhost: &[Statement],
    ) -> [Chain; 2] {
        let is_node_port = Lookup(NODE_PORT.frontend(), &NODE_PORT.served);
        let localhost = self.on_localhost(family, &[&[is_node_port], on_localhost].concat());
        let output = rules.iter().cloned().chain(localhost).collect();
        [
            base_chain(&format!("{prefix}-output"), ChainKind::Nat, HookPoint::Output, priority, output),
            base_chain(
                &format!("{prefix}-prerouting"),
                ChainKind::Nat,
                HookPoint::Prerouting,
                priority,
                rules,
            ),
        ]
    }

    fn claims(&self, family: Family) -> Vec<Chain> {
        let claim = match self.sharing {
            Sharing::Nothing => return Vec::new(),
            // The claim starts as confirmed, and a rule in iptables makes it unconfirmed. If iptables is flushed,
            // that rule is gone too, and Services keep working.
            Sharing::Iptables { .. } => [Claim::Confirmed.set(), Accept],
            Sharing::Nftables => [Claim::Unconfirmed(BackEnd::Nft).set(), Accept],
        };
        let when = |condition| Rule([&[condition], &claim[..]].concat());
        let on_node_ports = |set| {
            let conditions = [Lookup(NODE_PORT.frontend(), set), FibTypeLocal(Destination)];
            self.on_node_ports(family, &[&conditions[..], &claim].concat())
        };
        let mut rules = vec![when(Lookup(ADDRESS.frontend(), &ADDRESS.served))];
        rules.extend(on_node_ports(&NODE_PORT.served));
        rules.push(when(Lookup(ADDRESS.frontend(), &RESTRICTED)));
        // Claim the connections to refuse only if nodegate rejects them itself. Where iptables rejects them, other
        // programs' appended `nat` rules may translate them first, as with kube-proxy.
        if self.rejects_directly() {
            rules.push(when(Lookup(ADDRESS.frontend(), &ADDRESS.refused)));
            rules.extend(on_node_ports(&NODE_PORT.refused));
            rules.push(when(Lookup(vec![Field::Address(Destination)], &CLUSTER_IPS)));
            rules.extend(of_family(&self.service_networks, family).map(|it| when(AddrIn(Destination, it))));
        }
        let nat_base_chains = self.nat_base_chains(
            family,
            (CLAIM_CHAIN, priority::CLAIM),
            vec![[jump(CLAIM_CHAIN)].into()],
            &claim,
        );
        [nat_base_chains.into(), vec![chain(CLAIM_CHAIN, rules)]].concat()
    }

    fn services(&self, family: Family) -> Chain {
        let mut rules = vec![
            [Lookup(ADDRESS.frontend(), &RESTRICTED), jump("source-ranges")].into(),
            [Lookup(ADDRESS.frontend(), &ADDRESS.served), goto(ADDRESS.name)].into(),
        ];
        let is_node_port = Lookup(NODE_PORT.frontend(), &NODE_PORT.served);
        rules.extend(
            self.on_node_ports(family, &[is_node_port, FibTypeLocal(Destination), goto(NODE_PORT.name)]),
        );
        if self.has_ipvs_leftovers {
            // Refuse here already, since IPVS would take these connections before a filter chain saw them.
            rules.push([FibTypeLocal(Destination), jump(REFUSE_HERE_CHAIN)].into());
            rules.push([goto(REFUSE_CHAIN)].into());
        }
        chain(SERVICES_CHAIN, rules)
    }

    /// The chains that decide whether a connection to a served frontend is masqueraded, and which pool it goes to.
    ///
    /// Only one rule leads to each pool, because most kernels validate the frontends' own chains once for every path
    /// to them.
    fn frontends(&self, family: Family, sets: &'static FrontendSets) -> Vec<Chain> {
        let [policy, local] = ["policy", "local"].map(|role| format!("{}-{role}", sets.name));
        let mark = MetaMarkSet(self.masquerade_mark);
        let from_pods: Vec<Rule> = match &self.pods {
            PodTraffic::Networks(networks) => {
                of_family(networks, family).map(|network| [AddrIn(Source, network), Return].into()).collect()
            }
            PodTraffic::Interface(interface) => vec![[Statement::Iifname(interface.clone()), Return].into()],
        };

        let mut marking = vec![
            [Lookup(sets.frontend(), &sets.external_local), goto(&local)].into(),
            [Lookup(sets.frontend(), &sets.external), mark.clone(), Return].into(),
        ];
        if self.masquerades_all || !from_pods.is_empty() {
            marking.extend(from_pods.iter().filter(|_| !self.masquerades_all).cloned());
            marking.push([mark.clone()].into());
        } else if self.has_ipvs_leftovers {
            // IPVS leaves the ClusterIPs on an interface, so the node picks them as source addresses. Masquerade
            // those.
            marking.push([Lookup(vec![Field::Address(Source)], &CLUSTER_IPS), mark.clone()].into());
        }

        let to = |pool: &Pool| self.count_forwarded(pool).into_iter().chain([[goto(pool.pick_chain)].into()]);
        let from_node = [FibTypeLocal(Source), mark, Return].into();
        let own = [
            chain(sets.name, [[jump(&policy)].into()].into_iter().chain(to(&sets.any)).collect()),
            chain(&policy, marking),
            chain(&local, from_pods.into_iter().chain([from_node]).chain(to(&sets.local)).collect()),
        ];
        [own.into(), pick::chains(sets, &sets.any), pick::chains(sets, &sets.local)].concat()
    }
}

/// The chain that enforces `loadBalancerSourceRanges`, with one look-up for each prefix length.
fn source_ranges(family: Family) -> Chain {
    let mut prefix_lens: Vec<u8> = (1..=8 * family.address_len() as u8).rev().collect();
    // Try multiples of 8 first, as they are by far the most common lengths.
    prefix_lens.sort_by_key(|len| len % 8 != 0);
    let allow = |len| {
        let key =
            [ADDRESS.frontend(), vec![Field::SourceNetworkStart(len), Field::SourceNetworkEnd(len)]].concat();
        Rule::from([Lookup(key, &ALLOWED_SOURCES), Return])
    };
    let otherwise = [goto(&ADDRESS.failure_chain(Outcome::SourceNotAllowed))].into();
    chain("source-ranges", prefix_lens.into_iter().map(allow).chain([otherwise]).collect())
}
