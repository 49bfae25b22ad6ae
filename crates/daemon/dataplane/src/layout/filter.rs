//! The chains that reject and drop. They run after all DNAT, so another proxy can still serve what nodegate does
//! not.

use std::time::Duration;

use netfilter::nft::Side::{Destination, Source};
use netfilter::nft::Statement::{
    self, AddrIn, Ct, Drop, FibTypeLocal, IiftypeNotLoopback, Lookup, MetaMarkSet, Return, TcpFlags,
    UpdateSet,
};
use netfilter::nft::{Chain, ChainKind, CtState, Field, HookPoint, Rule};
use netfilter::{Family, Protocol};
use routing::traffic::Outcome;

use super::build::{base_chain, chain, goto, loopback, of_family};
use super::masquerade::is_hairpin;
use super::{Claim, Layout, Sharing, handshake, priority};
use crate::sets::{ADDRESS, CLUSTER_IPS, FrontendSets, INVALID_SEGMENTS, NODE_PORT};

/// Drops traffic to addresses in a ServiceCIDR that no Service has.
pub const UNALLOCATED_CHAIN: &str = "unallocated";
/// The name of [`loopback_guard`].
pub const LOOPBACK_GUARD_CHAIN: &str = "loopback-guard";
/// Rejects forwarded and outgoing connections that nothing serves.
pub const REFUSE_CHAIN: &str = "refuse";
/// Does the same for connections to the node itself.
pub const REFUSE_HERE_CHAIN: &str = "refuse-here";
const FORWARDED_CHAIN: &str = "forwarded";
const TRANSLATED_CHAIN: &str = "translated";
/// Sends the reset or the ICMP error, for the two `refuse` chains.
const REFUSAL_CHAIN: &str = "refusal";
/// Decides on packets that are `ct state invalid`.
const INVALID_CHAIN: &str = "fits-no-flow";

const TCP: Statement = Statement::L4proto(Protocol::Tcp);
/// How long after an invalid segment a reset that answers it is dropped. Longer than any round trip.
const RESET_TIMEOUT: Duration = Duration::from_secs(5);

/// The chain that protects 127.0.0.0/8. With `route_localnet` on, the kernel would otherwise let hosts on the local
/// network reach services that listen on loopback, or send packets with a loopback source.
pub fn loopback_guard() -> Chain {
    let from_outside = |side| [AddrIn(side, loopback(Family::Ipv4)), IiftypeNotLoopback, Drop].into();
    let rules = vec![
        [Ct(CtState::EstablishedOrRelated), Return].into(),
        from_outside(Source),
        [Ct(CtState::Dnat), Return].into(),
        from_outside(Destination),
    ];
    base_chain(LOOPBACK_GUARD_CHAIN, ChainKind::Filter, HookPoint::Input, priority::AFTER_FILTER, rules)
}

impl Layout {
    pub(super) fn filtering(&self, family: Family) -> Vec<Chain> {
        // These run before the host's firewall, which might drop the packet and so turn a rejection into a timeout.
        let filter = |name, point, for_new| {
            let mut rules = vec![
                // Most packets leave here.
                [Ct(CtState::Assured), Return].into(),
                [Ct(CtState::New), goto(for_new)].into(),
                [Ct(CtState::Invalid), goto(INVALID_CHAIN)].into(),
            ];
            rules.extend(self.watches_replies.then(handshake::check_reply));
            base_chain(name, ChainKind::Filter, point, priority::BEFORE_FILTER, rules)
        };
        // Mark hairpin connections here, because the rule in KUBE-FORWARD accepts by the masquerade mark.
        let hairpin = matches!(self.sharing, Sharing::Iptables { .. })
            .then(|| Rule(is_hairpin(family).chain([MetaMarkSet(self.masquerade_mark)]).collect()));
        let claimed = self.keeps_claims().then(|| {
            [handshake::check_retransmission(), [Ct(CtState::Dnat), Claim::Confirmed.test(), Return].into()]
        });
        let mut chains = vec![
            filter("check-input", HookPoint::Input, REFUSE_HERE_CHAIN),
            filter("check-forward", HookPoint::Forward, FORWARDED_CHAIN),
            filter("check-output", HookPoint::Output, REFUSE_CHAIN),
            chain(
                FORWARDED_CHAIN,
                hairpin
                    .into_iter()
                    .chain(claimed.into_iter().flatten())
                    .chain([[goto(REFUSE_CHAIN)].into()])
                    .collect(),
            ),
            self.invalid(family),
            handshake::retransmitted(),
        ];
        chains.extend(self.watches_replies.then(handshake::first_reply));
        chains.extend(self.refusals(family));
        chains.extend(self.counting(&goto(REFUSAL_CHAIN)));
        chains.extend((self.guards_loopback && family == Family::Ipv4).then(loopback_guard));
        chains
    }

    fn refusals(&self, family: Family) -> [Chain; 5] {
        let mut first = vec![Rule::from([Ct(CtState::Dnat), goto(TRANSLATED_CHAIN)])];
        let mut translated = Vec::new();
        if self.sharing != Sharing::Nothing {
            let [confirmed, unconfirmed] =
                [Claim::IS_CONFIRMED_OR_REFUSED, Claim::IS_UNCONFIRMED].map(|it| [it, Claim::CLEAR].into());
            first.extend([[Claim::IS_UNCONFIRMED, Return].into(), Rule::clone(&confirmed)]);
            translated.extend([confirmed, unconfirmed]);
        }
        let no_endpoints = |sets: &FrontendSets| goto(&sets.failure_chain(Outcome::NoEndpoints));
        let exempt_addresses = self.exempt_addresses.iter().filter(|address| Family::of(**address) == family);
        first.push([Lookup(ADDRESS.frontend(), &ADDRESS.refused), no_endpoints(&ADDRESS)].into());

        let node_port = [Lookup(NODE_PORT.frontend(), &NODE_PORT.refused), no_endpoints(&NODE_PORT)];
        let mut here = [vec![handshake::check_arriving_retransmission()], first.clone()].concat();
        here.extend(self.on_node_ports(family, &node_port));
        here.extend(self.on_localhost(family, &node_port));

        let mut elsewhere = [vec![handshake::check_retransmission()], first].concat();
        elsewhere
            .extend(exempt_addresses.map(|address| [AddrIn(Destination, (*address).into()), Return].into()));
        if self.refuses_other_ports {
            elsewhere
                .push([Lookup(vec![Field::Address(Destination)], &CLUSTER_IPS), goto(REFUSAL_CHAIN)].into());
        }
        elsewhere.push([goto(UNALLOCATED_CHAIN)].into());
        [
            chain(REFUSE_HERE_CHAIN, here),
            chain(REFUSE_CHAIN, elsewhere),
            chain(TRANSLATED_CHAIN, translated),
            self.unallocated(family),
            self.refusal(),
        ]
    }

    fn unallocated(&self, family: Family) -> Chain {
        let rule = |network| match (self.drops_unallocated, self.has_ipvs_leftovers) {
            (true, _) => Some([AddrIn(Destination, network), Drop].into()),
            // IPVS mode assigns each ClusterIP to the node. One that is local and belongs to no Service is
            // therefore a deleted Service, which IPVS would go on serving.
            (false, true) => Some([AddrIn(Destination, network), FibTypeLocal(Destination), Drop].into()),
            (false, false) => None,
        };
        chain(UNALLOCATED_CHAIN, of_family(&self.service_networks, family).filter_map(rule).collect())
    }

    fn refusal(&self) -> Chain {
        let rules = match (self.rejects_directly(), self.can_reject) {
            (false, _) => vec![[Claim::Refused.set()].into()],
            // Use a reset for TCP: the kernel rate-limits ICMP errors to each client, but not resets.
            (true, true) => vec![[TCP, Statement::RejectWithTcpReset].into(), [Statement::Reject].into()],
            (true, false) => vec![[Drop].into()],
        };
        chain(REFUSAL_CHAIN, rules)
    }

    /// The chain for packets with `ct state invalid`, such as a TCP segment far outside the window. Such a segment
    /// is not translated, so it reaches a host that knows no such connection, and that host's reset would end the
    /// real connection.
    ///
    /// An invalid segment to a Service is dropped. One on the way back cannot be told from unrelated traffic, where
    /// NOTRACK or asymmetric routing makes every packet invalid. So it passes and is recorded, and only an invalid
    /// reset that answers it is dropped.
    fn invalid(&self, family: Family) -> Chain {
        let (reset, acknowledgement) = (0x04, 0x10);
        let reversed = vec![Field::Address(Destination), Field::Address(Source), Field::Dport, Field::Sport];
        let mut rules = vec![Rule::from([Lookup(ADDRESS.frontend(), &ADDRESS.served), Drop])];
        let is_node_port = Lookup(NODE_PORT.frontend(), &NODE_PORT.served);
        rules.extend(self.on_node_ports(family, &[is_node_port, FibTypeLocal(Destination), Drop]));
        let update = UpdateSet(INVALID_SEGMENTS.key.into(), &INVALID_SEGMENTS, RESET_TIMEOUT);
        rules.push([TCP, TcpFlags { value: 0, mask: reset }, update].into());
        let is_bare_reset = TcpFlags { value: reset, mask: reset | acknowledgement };
        rules.push([TCP, is_bare_reset, Lookup(reversed, &INVALID_SEGMENTS), Drop].into());
        chain(INVALID_CHAIN, rules)
    }
}
