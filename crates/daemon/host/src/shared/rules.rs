//! The rules that we keep in iptables. Together they are format 1 of the shared rules.
//!
//! They are in kube-proxy's chains, behind the very jumps that it would write. So a swap in either direction keeps
//! their place among the rules of others, and a kube-proxy that comes after us replaces them.

use netfilter::iptables::Match::{Comment, Established, Marked, New, NotMarked, TcpPort, TranslatedEarlier};
use netfilter::iptables::Target::{Accept, Jump};
use netfilter::iptables::{Match, Rule, TableId, TableName, Target};
use proxy_config::Mode;

use super::names::{
    FORWARD, MARK_MASQUERADE, NODE_PORTS, OUR_CLAIMS, OUR_FORWARD, OUR_INPUT, POSTROUTING, PROXY_FIREWALL,
    SERVICES,
};
use super::{BackEnds, Settings};
use dataplane::layout::Claim;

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
    /// Behind every rule that could drop a packet, so that it overrides the chain's policy and no network policy.
    /// Without a policy of `DROP` there is neither the jump nor its chain.
    BeforePolicy,
    /// Before the jump to `KUBE-SERVICES`, and before any rule that could keep a packet from reaching that.
    BeforeServices,
}

/// A chain that we want, with the jumps that lead to it.
pub struct Wanted {
    pub name: &'static str,
    /// `None` while they are not known. Those that the chain has then stay.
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
pub fn wanted(table: TableId, back_ends: &BackEnds, settings: &Settings) -> Vec<Wanted> {
    match table.name {
        _ if settings.mode == Mode::Nftables || !back_ends.contains(table.back_end) => Vec::new(),
        TableName::Nat => nat(table, settings.masquerade_mark),
        TableName::Filter => filter(table, settings, back_ends.is_kube_proxys(table.back_end)),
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

fn filter(table: TableId, settings: &Settings, is_kube_proxys: bool) -> Vec<Wanted> {
    let forward = vec![
        Rule::new([Established, comment!("replies and later packets")], Accept),
        Rule::new([Marked(settings.masquerade_mark), comment!("masqueraded Service traffic")], Accept),
    ];
    let accept = |port: &u16| Rule::new([TcpPort(*port), comment!("health-check port")], Accept);
    let health_ports = settings.health_ports.as_ref().map(|ports| &ports[table.family.choose(0, 1)]);
    let health_checks = health_ports.map(|ports| ports.iter().map(accept).collect());
    // Under IPVS no Service connection passed FORWARD at all.
    let in_place_of_ipvs = [
        Rule::new([Claim::Confirmed.test_in_iptables(), comment!("Service traffic")], Accept),
        Rule::new([TranslatedEarlier, comment!("its later packets, until a reply")], Accept),
    ];
    let in_place_of_ipvs = if settings.mode == Mode::Ipvs { &in_place_of_ipvs[..] } else { &[] };
    let over_policy = |name, from, rules| Wanted {
        rules,
        position: Position::BeforePolicy,
        ..Wanted::new(name, from, &[comment!("despite the policy")], &[])
    };
    if !is_kube_proxys {
        // kube-proxy had no rules here, so the firewall's own must go on deciding first.
        return vec![
            over_policy(OUR_FORWARD, &["FORWARD"], Some([&forward, in_place_of_ipvs].concat())),
            over_policy(OUR_INPUT, &["INPUT"], health_checks),
        ];
    }
    let mut chains = vec![
        Wanted::new(FORWARD, &["FORWARD"], &[Comment("kubernetes forwarding rules")], &forward),
        Wanted {
            rules: health_checks,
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
    if !in_place_of_ipvs.is_empty() {
        chains.push(over_policy(OUR_FORWARD, &["FORWARD"], Some(in_place_of_ipvs.into())));
    }
    chains
}
