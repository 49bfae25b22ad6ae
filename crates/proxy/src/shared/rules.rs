//! The rules that we keep in iptables. Together they are format 1 of the shared rules.
//!
//! They are in kube-proxy's chains, behind the very jumps that it would write. So a swap in either direction keeps
//! their place among the rules of others, and a kube-proxy that comes after us replaces them.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use netfilter::iptables::Match::{Comment, Established, Marked, New, NotMarked, TcpPorts};
use netfilter::iptables::Target::{Accept, Jump};
use netfilter::iptables::{Match, Rule, TableId, TableName, Target};
use proxy_config::Mode;

use super::Settings;
use super::names::{
    FORWARD, MARK_MASQUERADE, NODE_PORTS, OUR_CLAIMS, OUR_FORWARD, POSTROUTING, PROXY_FIREWALL, SERVICES,
};
use crate::dataplane::layout::Claim;

macro_rules! comment {
    ($text:literal) => {
        Comment(concat!("nodegate format 1: ", $text))
    };
}

/// Where a jump goes in a built-in chain.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Position {
    /// At the head if it is missing, as kube-proxy puts it. One that exists stays where it is.
    Head,
    /// Likewise at the end.
    End,
    /// Before the jump to `KUBE-SERVICES`, and before any rule that could keep a packet from reaching that.
    BeforeServices,
}

/// A chain that we want, with the jumps that lead to it.
pub struct Wanted {
    pub name: &'static str,
    /// `None` while they are not known. The chain is then left as it is.
    pub rules: Option<Vec<Rule>>,
    pub from: &'static [&'static str],
    /// The matches of each jump.
    pub when: Vec<Match>,
    pub position: Position,
}

impl Wanted {
    fn new(name: &'static str, from: &'static [&'static str], when: &[Match], rules: &[Rule]) -> Self {
        Self { name, rules: Some(rules.into()), from, when: when.into(), position: Position::Head }
    }

    pub fn jump(&self) -> Rule {
        Rule::new(self.when.clone(), Jump(self.name))
    }
}

/// Later chains' jumps go before earlier ones'.
pub fn wanted(table: TableId, settings: &Settings) -> Vec<Wanted> {
    match table.name {
        TableName::Nat => nat(table, settings.masquerade_mark),
        TableName::Filter => filter(table, settings),
        TableName::Mangle => Vec::new(),
    }
}

fn nat(table: TableId, mark: u32) -> Vec<Wanted> {
    let (confirmed, unconfirmed) = (Claim::Confirmed, Claim::Unconfirmed(table.back_end));
    let services = [
        Rule::new(
            [unconfirmed.test_in_iptables(), comment!("confirm the claim to a Service connection")],
            confirmed.set_in_iptables(),
        ),
        Rule::new([confirmed.test_in_iptables(), comment!("table nodegate translates it")], Accept),
    ];
    let claims = [Rule::new(
        [confirmed.test_in_iptables(), comment!("a claim counts only if KUBE-SERVICES confirms it")],
        unconfirmed.set_in_iptables(),
    )];
    // These have no comment of ours: a kubelet before 1.27 looks for exactly these rules, and would add its own.
    let postrouting = [
        Rule::new([NotMarked(mark)], Target::Return),
        Rule::new([], Target::FlipMark(mark)),
        Rule::new([Comment("kubernetes service traffic requiring SNAT")], Target::Masquerade),
    ];
    let translating = &["PREROUTING", "OUTPUT"];
    vec![
        Wanted::new(MARK_MASQUERADE, &[], &[], &[Rule::new([], Target::SetMark(mark))]),
        Wanted::new(POSTROUTING, &["POSTROUTING"], &[Comment("kubernetes postrouting rules")], &postrouting),
        Wanted::new(SERVICES, translating, &[Comment("kubernetes service portals")], &services),
        Wanted {
            position: Position::BeforeServices,
            ..Wanted::new(OUR_CLAIMS, translating, &[comment!("claims")], &claims)
        },
    ]
}

fn filter(table: TableId, settings: &Settings) -> Vec<Wanted> {
    let forward = [
        Rule::new([Established, comment!("replies and later packets")], Accept),
        Rule::new([Marked(settings.masquerade_mark), comment!("masqueraded Service traffic")], Accept),
    ];
    let accept = |ports| Rule::new([TcpPorts(ports), comment!("health-check port")], Accept);
    let health_ports = settings.health_ports.as_ref().map(|ports| &ports[table.family.choose(0, 1)]);
    let mut chains = vec![
        Wanted::new(FORWARD, &["FORWARD"], &[Comment("kubernetes forwarding rules")], &forward),
        Wanted {
            rules: health_ports.map(|ports| ranges(ports).into_iter().map(accept).collect()),
            ..Wanted::new(NODE_PORTS, &["INPUT"], &[Comment("kubernetes health check service ports")], &[])
        },
    ];
    if settings.can_reject {
        let refused = [Claim::Refused.test_in_iptables(), New, comment!("no endpoint")];
        chains.push(Wanted::new(
            PROXY_FIREWALL,
            &["INPUT", "FORWARD", "OUTPUT"],
            &[New, Comment("kubernetes load balancer firewall")],
            &[Target::ResetTcp, Target::Reject].map(|target| Rule::new(refused.clone(), target)),
        ));
    }
    if settings.mode == Mode::Ipvs {
        // Under IPVS no Service connection passed FORWARD. At the end this overrides only the chain's policy, and
        // no network policy.
        let accept = Rule::new([Claim::Confirmed.test_in_iptables(), comment!("Service traffic")], Accept);
        let chain = Wanted::new(OUR_FORWARD, &["FORWARD"], &[comment!("in place of IPVS")], &[accept]);
        chains.push(Wanted { position: Position::End, ..chain });
    }
    chains
}

fn ranges(ports: &BTreeSet<u16>) -> Vec<RangeInclusive<u16>> {
    let ports = Vec::from_iter(ports.iter().copied());
    ports.chunk_by(|port, next| next - port == 1).map(|run| run[0]..=run[run.len() - 1]).collect()
}
