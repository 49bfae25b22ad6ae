//! The chains that refuse and drop. They see a packet after every translation, so another proxy can serve what
//! we do not.

use std::time::Duration;

use netfilter::nft::Side::{Destination, Source};
use netfilter::nft::Statement::{
    self, Drop, Flow, In, IsLocal, Mark, NotFromLoopback, Remember, Return, TcpFlags, Within,
};
use netfilter::nft::{Chain, ChainKind, Field, FlowState, HookPoint, Rule};
use netfilter::{Family, Protocol};

use super::masquerade::is_hairpin;
use super::{Claim, Layout, Sharing, chain, goto, hooked, loopback, of_family, priority};
use crate::sets::{ADDRESS, CLUSTER_IPS, INVALID_SEGMENTS, NODE_PORT};

pub const UNALLOCATED_CHAIN: &str = "unallocated";
pub const LOOPBACK_GUARD_CHAIN: &str = "loopback-guard";
/// For packets that pass through this machine or leave it, and for those that end here.
pub const REFUSE_CHAIN: &str = "refuse";
pub const REFUSE_HERE_CHAIN: &str = "refuse-here";
const FORWARDED_CHAIN: &str = "forwarded";
const TRANSLATED_CHAIN: &str = "translated";
const REFUSAL_CHAIN: &str = "refusal";
const INVALID_CHAIN: &str = "fits-no-flow";

const TCP: Statement = Statement::Protocol(Protocol::Tcp);
/// Longer than any round trip.
const RESET_WAIT: Duration = Duration::from_secs(5);

/// With `route_localnet` on, the kernel would let a neighbour reach whatever listens on loopback, or pose as it.
pub fn loopback_guard() -> Chain {
    let from_outside = |side| [Within(side, loopback(Family::Ipv4)), NotFromLoopback, Drop].into();
    let rules = vec![
        [Flow(FlowState::Known), Return].into(),
        from_outside(Source),
        [Flow(FlowState::Translated), Return].into(),
        from_outside(Destination),
    ];
    hooked(LOOPBACK_GUARD_CHAIN, ChainKind::Filter, HookPoint::Input, priority::AFTER_FILTER, rules)
}

impl Layout {
    pub(super) fn filtering(&self, family: Family) -> Vec<Chain> {
        // Before the host's firewall, which would turn a refusal into a timeout.
        let filter = |name, point, for_new| {
            let rules = vec![
                [Flow(FlowState::New), goto(for_new)].into(),
                [Flow(FlowState::Invalid), goto(INVALID_CHAIN)].into(),
            ];
            hooked(name, ChainKind::Filter, point, priority::BEFORE_FILTER, rules)
        };
        // KUBE-FORWARD accepts by the mark.
        let hairpin = matches!(self.sharing, Sharing::Iptables { .. })
            .then(|| Rule(is_hairpin(family).chain([Mark(self.masquerade_mark)]).collect()));
        let claimed = self
            .keeps_claims()
            .then(|| [Flow(FlowState::Translated), Claim::Confirmed.test(), Return].into());
        let mut chains = vec![
            filter("check-input", HookPoint::Input, REFUSE_HERE_CHAIN),
            filter("check-forward", HookPoint::Forward, FORWARDED_CHAIN),
            filter("check-output", HookPoint::Output, REFUSE_CHAIN),
            chain(
                FORWARDED_CHAIN,
                hairpin.into_iter().chain(claimed).chain([[goto(REFUSE_CHAIN)].into()]).collect(),
            ),
            self.invalid(family),
        ];
        chains.extend(self.refusals(family));
        chains.extend((self.guards_loopback && family == Family::Ipv4).then(loopback_guard));
        chains
    }

    fn refusals(&self, family: Family) -> [Chain; 5] {
        let mut first = vec![Rule::from([Flow(FlowState::Translated), goto(TRANSLATED_CHAIN)])];
        let mut translated = Vec::new();
        if self.sharing != Sharing::Nothing {
            let [confirmed, unconfirmed] =
                [Claim::IS_CONFIRMED_OR_REFUSED, Claim::IS_UNCONFIRMED].map(|it| [it, Claim::CLEAR].into());
            first.extend([[Claim::IS_UNCONFIRMED, Return].into(), Rule::clone(&confirmed)]);
            translated.extend([confirmed, unconfirmed]);
        }
        let spared = self.spared.iter().filter(|address| Family::of(**address) == family);
        first.push([In(ADDRESS.frontend(), &ADDRESS.refused), goto(REFUSAL_CHAIN)].into());

        let node_port = [In(NODE_PORT.frontend(), &NODE_PORT.refused), goto(REFUSAL_CHAIN)];
        let mut here = first.clone();
        here.extend(self.on_node_ports(family, &node_port));
        here.extend(self.on_localhost(family, &node_port));

        let mut elsewhere = first;
        elsewhere.extend(spared.map(|address| [Within(Destination, (*address).into()), Return].into()));
        if self.refuses_other_ports {
            elsewhere.push([In(vec![Field::Address(Destination)], &CLUSTER_IPS), goto(REFUSAL_CHAIN)].into());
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
            (true, _) => Some([Within(Destination, network), Drop].into()),
            // IPVS mode makes each ClusterIP an address of this machine, so these are its deleted Services.
            (false, true) => Some([Within(Destination, network), IsLocal(Destination), Drop].into()),
            (false, false) => None,
        };
        chain(UNALLOCATED_CHAIN, of_family(&self.service_networks, family).filter_map(rule).collect())
    }

    fn refusal(&self) -> Chain {
        let rules = match (self.rejects_directly(), self.can_reject) {
            (false, _) => vec![[Claim::Refused.set()].into()],
            // The kernel limits how often it sends an ICMP error to one client, but not a reset.
            (true, true) => vec![[TCP, Statement::ResetTcp].into(), [Statement::Reject].into()],
            (true, false) => vec![[Drop].into()],
        };
        chain(REFUSAL_CHAIN, rules)
    }

    /// A segment that conntrack finds invalid, such as one far outside the window, is not translated. It reaches a
    /// host that knows no such connection, whose reset would end the real one.
    ///
    /// One that is addressed to a Service is dropped. One on its way back cannot be told from other traffic, in which
    /// NOTRACK or an asymmetric route makes every packet invalid. So it passes, and only a reset that answers it and
    /// fits no flow either is dropped.
    fn invalid(&self, family: Family) -> Chain {
        let (reset, acknowledgement) = (0x04, 0x10);
        let reversed =
            vec![Field::Address(Destination), Field::Address(Source), Field::Port, Field::SourcePort];
        let mut rules = vec![Rule::from([In(ADDRESS.frontend(), &ADDRESS.served), Drop])];
        let is_node_port = In(NODE_PORT.frontend(), &NODE_PORT.served);
        rules.extend(self.on_node_ports(family, &[is_node_port, IsLocal(Destination), Drop]));
        let remember = Remember(INVALID_SEGMENTS.key.into(), &INVALID_SEGMENTS, RESET_WAIT);
        rules.push([TCP, TcpFlags { value: 0, mask: reset }, remember].into());
        let is_bare_reset = TcpFlags { value: reset, mask: reset | acknowledgement };
        rules.push([TCP, is_bare_reset, In(reversed, &INVALID_SEGMENTS), Drop].into());
        chain(INVALID_CHAIN, rules)
    }
}
