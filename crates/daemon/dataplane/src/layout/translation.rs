//! The chains that claim and translate the first packet of a connection.

use std::net::SocketAddr;

use netfilter::iptables::BackEnd;
use netfilter::nft::Side::{Destination, Source};
use netfilter::nft::Statement::{self, Accept, Drop, In, IsLocal, Mark, OneIn, Return, ToPort, Within};
use netfilter::nft::{Chain, ChainKind, Field, HookPoint, Rule};
use netfilter::{Family, Protocol};

use super::filter::{REFUSE_CHAIN, REFUSE_HERE_CHAIN};
use super::{Claim, Layout, PodTraffic, Sharing, chain, goto, hooked, jump, of_family, priority};
use crate::ladder;
use crate::sets::{ADDRESS, ALLOWED_SOURCES, CLUSTER_IPS, FrontendSets, GUARDED, NODE_PORT};

/// Exists in every table that has ever carried Services.
pub const SERVICES_CHAIN: &str = "services";
pub const API_SERVERS_CHAIN: &str = "api-servers";
const CLAIM_CHAIN: &str = "claim";

/// A Service on an API server's address may lead only to servers that are gone, and the proxy would never hear of
/// others. Or that address may work only through our rules. So half of the node's own connections try each way.
pub fn api_server_bypass(family: Family, servers: &[SocketAddr]) -> Chain {
    let rule = |server: &SocketAddr| {
        let (address, tcp) = (Within(Destination, server.ip().into()), Statement::Protocol(Protocol::Tcp));
        [address, tcp, ToPort(server.port()), IsLocal(Source), OneIn(2), Accept].into()
    };
    chain(API_SERVERS_CHAIN, servers.iter().filter(|it| Family::of(it.ip()) == family).map(rule).collect())
}

impl Layout {
    pub(super) fn translation(&self, family: Family) -> Vec<Chain> {
        // Each priority has its own chains. A chain cannot be moved without a moment in which packets miss it.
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
        chains.extend(self.entrances(family, (prefix, priority), first, &[goto(NODE_PORT.name)]));
        chains.extend(self.claims(family));
        chains.extend([&ADDRESS, &NODE_PORT].into_iter().flat_map(|sets| self.frontends(family, sets)));
        chains
    }

    /// A chain on each hook at which destinations are translated. Only this machine reaches NodePorts on localhost.
    fn entrances(
        &self,
        family: Family,
        (prefix, priority): (&str, i32),
        rules: Vec<Rule>,
        on_localhost: &[Statement],
    ) -> [Chain; 2] {
        let is_node_port = In(NODE_PORT.frontend(), &NODE_PORT.served);
        let localhost = self.on_localhost(family, &[&[is_node_port], on_localhost].concat());
        let output = rules.iter().cloned().chain(localhost).collect();
        [
            hooked(&format!("{prefix}-output"), ChainKind::Nat, HookPoint::Output, priority, output),
            hooked(&format!("{prefix}-prerouting"), ChainKind::Nat, HookPoint::Prerouting, priority, rules),
        ]
    }

    fn claims(&self, family: Family) -> Vec<Chain> {
        let claim = match self.sharing {
            Sharing::Nothing => return Vec::new(),
            // It is our rule in iptables that makes it unconfirmed, so Services outlast a flush of iptables.
            Sharing::Iptables { .. } => [Claim::Confirmed.set(), Accept],
            Sharing::Nftables => [Claim::Unconfirmed(BackEnd::Nft).set(), Accept],
        };
        let when = |condition| Rule([&[condition], &claim[..]].concat());
        let on_node_ports = |set| {
            let conditions = [In(NODE_PORT.frontend(), set), IsLocal(Destination)];
            self.on_node_ports(family, &[&conditions[..], &claim].concat())
        };
        let mut rules = vec![when(In(ADDRESS.frontend(), &ADDRESS.served))];
        rules.extend(on_node_ports(&NODE_PORT.served));
        rules.push(when(In(ADDRESS.frontend(), &GUARDED)));
        // Otherwise iptables does the refusing, and rules that others append may first take such a connection.
        if self.rejects_directly() {
            rules.push(when(In(ADDRESS.frontend(), &ADDRESS.refused)));
            rules.extend(on_node_ports(&NODE_PORT.refused));
            rules.push(when(In(vec![Field::Address(Destination)], &CLUSTER_IPS)));
            rules.extend(of_family(&self.service_networks, family).map(|it| when(Within(Destination, it))));
        }
        let entrances =
            self.entrances(family, (CLAIM_CHAIN, priority::CLAIM), vec![[jump(CLAIM_CHAIN)].into()], &claim);
        [entrances.into(), vec![chain(CLAIM_CHAIN, rules)]].concat()
    }

    fn services(&self, family: Family) -> Chain {
        let mut rules = vec![
            [In(ADDRESS.frontend(), &GUARDED), jump("source-ranges")].into(),
            [In(ADDRESS.frontend(), &ADDRESS.served), goto(ADDRESS.name)].into(),
        ];
        let is_node_port = In(NODE_PORT.frontend(), &NODE_PORT.served);
        rules.extend(self.on_node_ports(family, &[is_node_port, IsLocal(Destination), goto(NODE_PORT.name)]));
        if self.has_ipvs_leftovers {
            // IPVS would take what we mean to refuse before a filter chain saw it.
            rules.push([IsLocal(Destination), jump(REFUSE_HERE_CHAIN)].into());
            rules.push([goto(REFUSE_CHAIN)].into());
        }
        chain(SERVICES_CHAIN, rules)
    }

    /// The chains that decide on masquerading, and on which pool, for a frontend that is served.
    ///
    /// Only one rule leads to each pool, since most kernels check its affinity chains once for every way there.
    fn frontends(&self, family: Family, sets: &'static FrontendSets) -> Vec<Chain> {
        let [policy, local, pick, pick_local] =
            ["policy", "local", "pick", "pick-local"].map(|role| format!("{}-{role}", sets.name));
        let mark = Mark(self.masquerade_mark);
        let from_pods: Vec<Rule> = match &self.pods {
            PodTraffic::Networks(networks) => {
                of_family(networks, family).map(|network| [Within(Source, network), Return].into()).collect()
            }
            PodTraffic::Interface(interface) => vec![[Statement::From(interface.clone()), Return].into()],
        };

        let mut marking = vec![
            [In(sets.frontend(), &sets.external_local), goto(&local)].into(),
            [In(sets.frontend(), &sets.external), mark.clone(), Return].into(),
        ];
        if self.masquerades_all || !from_pods.is_empty() {
            marking.extend(from_pods.iter().filter(|_| !self.masquerades_all).cloned());
            marking.push([mark.clone()].into());
        } else if self.has_ipvs_leftovers {
            // IPVS leaves ClusterIPs on an interface, and the node then uses them as its source.
            marking.push([In(vec![Field::Address(Source)], &CLUSTER_IPS), mark.clone()].into());
        }

        let from_elsewhere = [[IsLocal(Source), mark, Return].into(), [goto(&pick_local)].into()];
        let own = [
            chain(sets.name, vec![[jump(&policy)].into(), [goto(&pick)].into()]),
            chain(&policy, marking),
            chain(&local, from_pods.into_iter().chain(from_elsewhere).collect()),
        ];
        [own.into(), ladder::chains(&pick, sets, &sets.any), ladder::chains(&pick_local, sets, &sets.local)]
            .concat()
    }
}

fn source_ranges(family: Family) -> Chain {
    let mut prefix_lens: Vec<u8> = (1..=8 * family.address_len() as u8).rev().collect();
    // Whole bytes are by far the most common.
    prefix_lens.sort_by_key(|len| len % 8 != 0);
    let allow = |len| {
        let key =
            [ADDRESS.frontend(), vec![Field::SourceNetworkStart(len), Field::SourceNetworkEnd(len)]].concat();
        Rule::from([In(key, &ALLOWED_SOURCES), Return])
    };
    chain("source-ranges", prefix_lens.into_iter().map(allow).chain([[Drop].into()]).collect())
}
