//! The rules that nodegate keeps in iptables. Together they are format 1 of the shared rules.
//!
//! They are in kube-proxy's chains, reached by the same jumps that kube-proxy writes. So replacing one proxy with
//! the other keeps their position among other programs' rules, and a kube-proxy that starts later overwrites them.

use std::collections::BTreeSet;

use netfilter::iptables::Match::{Comment, Established, Marked, New, NotMarked, TcpPort, TranslatedEarlier};
use netfilter::iptables::Target::{Accept, Jump};
use netfilter::iptables::{Match, Rule, TableId, TableName, Target};
use proxy_config::{Config, Mode};

use super::BackEnds;
use super::names::{
    FORWARD, MARK_MASQUERADE, NODE_PORTS, OUR_CLAIMS, OUR_FORWARD, OUR_INPUT, POSTROUTING, PROXY_FIREWALL,
    SERVICES,
};
use dataplane::layout::Claim;

macro_rules! comment {
    ($text:literal) => {
        Comment(concat!("nodegate format 1: ", $text))
    };
}

/// The settings from which the shared rules are built.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The proxy mode that the configuration asks for.
    pub mode: Mode,
    /// The bit of the packet mark that asks for masquerading.
    pub masquerade_mark: u32,
    /// Whether the kernel can reject connections.
    pub can_reject: bool,
    /// The health-check ports of IPv4 and of IPv6, once they are known.
    pub health_ports: Option<[BTreeSet<u16>; 2]>,
}

impl Settings {
    /// The settings before any health-check port is known.
    pub fn new(config: &Config, can_reject: bool) -> Self {
        Self {
            mode: config.mode(),
            masquerade_mark: 1 << config.masquerade_bit(),
            can_reject,
            health_ports: None,
        }
    }
}

/// Where a jump goes in a built-in chain.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Position {
    /// First in the chain, where kube-proxy puts it. An existing jump is not moved.
    Head,
    /// After every rule that could drop a packet, so that it overrides the chain's policy but no NetworkPolicy.
    /// Unless the policy is `DROP`, neither the jump nor its chain is written.
    BeforePolicy,
    /// Before the jump to `KUBE-SERVICES`, and before any rule that could keep a packet from reaching that.
    BeforeServices,
}

/// A chain that should exist, with the jumps that lead to it.
pub struct DesiredChain {
    pub name: &'static str,
    /// The chain's rules, or `None` to keep the existing ones because the right ones are not known yet.
    pub rules: Option<Vec<Rule>>,
    /// The built-in chains that jump to this chain.
    pub from: &'static [&'static str],
    /// The matches of each jump.
    pub when: Vec<Match>,
    pub position: Position,
}

impl DesiredChain {
    fn new(name: &'static str, from: &'static [&'static str], when: &[Match], rules: &[Rule]) -> Self {
        Self { name, rules: Some(rules.into()), from, when: when.into(), position: Position::Head }
    }

    pub fn jump(&self) -> Rule {
        Rule::new(self.when.clone(), Jump(self.name))
    }
}

/// The chains that `table` should have. Jumps are inserted at the head, so those of later chains end up first.
pub fn wanted(table: TableId, back_ends: &BackEnds, settings: &Settings) -> Vec<DesiredChain> {
    match table.name {
        _ if settings.mode == Mode::Nftables || !back_ends.contains(table.back_end) => Vec::new(),
        TableName::Nat => nat(table, settings.masquerade_mark),
        TableName::Filter => filter(table, settings, back_ends.is_primary(table.back_end)),
        TableName::Mangle => Vec::new(),
    }
}

fn nat(table: TableId, mark: u32) -> Vec<DesiredChain> {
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
    // These rules have no nodegate comment: a kubelet before 1.27 looks for exactly them, and would otherwise add
    // copies.
    let postrouting = [
        Rule::new([NotMarked(mark)], Target::Return),
        Rule::new([], Target::FlipMark(mark)),
        Rule::new([Comment("kubernetes service traffic requiring SNAT")], Target::Masquerade),
    ];
    let translating = &["PREROUTING", "OUTPUT"];
    vec![
        DesiredChain::new(MARK_MASQUERADE, &[], &[], &[Rule::new([], Target::SetMark(mark))]),
        DesiredChain::new(
            POSTROUTING,
            &["POSTROUTING"],
            &[Comment("kubernetes postrouting rules")],
            &postrouting,
        ),
        DesiredChain::new(SERVICES, translating, &[Comment("kubernetes service portals")], &services),
        DesiredChain {
            position: Position::BeforeServices,
            ..DesiredChain::new(OUR_CLAIMS, translating, &[comment!("claims")], &claims)
        },
    ]
}

fn filter(table: TableId, settings: &Settings, is_primary: bool) -> Vec<DesiredChain> {
    let forward = vec![
        Rule::new([Established, comment!("replies and later packets")], Accept),
        Rule::new([Marked(settings.masquerade_mark), comment!("masqueraded Service traffic")], Accept),
    ];
    let accept = |port: &u16| Rule::new([TcpPort(*port), comment!("health-check port")], Accept);
    let health_ports = settings.health_ports.as_ref().map(|ports| &ports[table.family.choose(0, 1)]);
    let health_checks = health_ports.map(|ports| ports.iter().map(accept).collect());
    // Under IPVS, Service connections never passed FORWARD, so no rule or policy there may drop them now.
    let in_place_of_ipvs = [
        Rule::new([Claim::Confirmed.test_in_iptables(), comment!("Service traffic")], Accept),
        Rule::new([TranslatedEarlier, comment!("its later packets, until a reply")], Accept),
    ];
    let in_place_of_ipvs = if settings.mode == Mode::Ipvs { &in_place_of_ipvs[..] } else { &[] };
    let over_policy = |name, from, rules| DesiredChain {
        rules,
        position: Position::BeforePolicy,
        ..DesiredChain::new(name, from, &[comment!("despite the policy")], &[])
    };
    if !is_primary {
        // kube-proxy would have no rules in this back end, so the firewall's own rules must still decide first.
        return vec![
            over_policy(OUR_FORWARD, &["FORWARD"], Some([&forward, in_place_of_ipvs].concat())),
            over_policy(OUR_INPUT, &["INPUT"], health_checks),
        ];
    }
    let mut chains = vec![
        DesiredChain::new(FORWARD, &["FORWARD"], &[Comment("kubernetes forwarding rules")], &forward),
        DesiredChain {
            rules: health_checks,
            ..DesiredChain::new(
                NODE_PORTS,
                &["INPUT"],
                &[Comment("kubernetes health check service ports")],
                &[],
            )
        },
    ];
    if settings.can_reject {
        let refused = [Claim::Refused.test_in_iptables(), New, comment!("no endpoint")];
        chains.push(DesiredChain::new(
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
