//! Edits of one iptables table in memory. Each changes only what is wrong, and none does any I/O.

use std::collections::BTreeSet;

use netfilter::iptables::{BUILT_IN, Chains, Entry, TableId};
use netfilter::nft::Verdict;

use super::names::{self, FORWARD, NODE_PORTS, SERVICES};
use super::rules::{DesiredChain, Position};

fn jumps_to(rule: &Entry, chain: &str) -> bool {
    rule.verdict.chain() == Some(chain)
}

/// Creates or corrects the wanted chains and the jumps to them.
pub fn ensure(table: TableId, chains: &mut Chains, wanted: &[DesiredChain]) {
    for chain in wanted {
        if chain.position == Position::BeforePolicy && !chain.from.iter().any(|it| needs_override(chains, it))
        {
            remove_chain(chains, chain.name);
            continue;
        }
        let listed = &mut chains.entry(chain.name.to_owned()).or_default().rules;
        if let Some(rules) = &chain.rules
            && (listed.len() != rules.len() || !listed.iter().zip(rules).all(|(it, rule)| it.is(table, rule)))
        {
            *listed = rules.iter().cloned().map(Entry::from).collect();
        }
        for built_in in chain.from {
            if let Some(built_in) = chains.get_mut(*built_in) {
                replace_reloaded_jumps(table, &mut built_in.rules, chain);
            }
            ensure_jump(chains, built_in, chain);
        }
    }
}

/// Whether a built-in chain has a DROP policy that Service traffic needs an exception from. With Calico it does
/// not: Calico accepts its pods' traffic itself, and would keep moving its network policies behind nodegate's rule.
fn needs_override(chains: &Chains, built_in: &str) -> bool {
    let jumps_to_calico =
        |rule: &Entry| rule.verdict.chain().is_some_and(|it| it.starts_with(names::CALICO_PREFIX));
    chains
        .get(built_in)
        .is_some_and(|chain| chain.drops_by_default && !chain.rules.iter().any(jumps_to_calico))
}

/// Removes a chain and the jumps to it.
pub fn remove_chain(chains: &mut Chains, name: &str) {
    if chains.remove(name).is_some() {
        chains.values_mut().for_each(|chain| chain.rules.retain(|rule| !jumps_to(rule, name)));
    }
}

/// Removes the copies of a jump that `nft -f` made from a saved ruleset (see [`Entry::is_reloaded`]). Unless the
/// original jump still exists, it is put where the first copy was.
fn replace_reloaded_jumps(table: TableId, rules: &mut Vec<Entry>, chain: &DesiredChain) {
    let jump = chain.jump();
    let is_copy = |rule: &Entry| jumps_to(rule, chain.name) && rule.is_reloaded(table, &jump);
    let Some(first) = rules.iter().position(is_copy) else { return };
    rules.retain(|rule| !is_copy(rule));
    if !rules.iter().any(|rule| rule.is(table, &jump)) {
        rules.insert(first, jump.into());
    }
}

/// Makes `built_in` jump to `chain` from the right [`Position`].
fn ensure_jump(chains: &mut Chains, built_in: &str, chain: &DesiredChain) {
    let Some(rules) = chains.get(built_in).map(|it| &it.rules) else { return };
    let found = rules.iter().position(|rule| jumps_to(rule, chain.name));
    let (is_right, index) = match chain.position {
        Position::Head => (found.is_some(), 0),
        Position::BeforePolicy => {
            let last_drop = rules.iter().rposition(|rule| can_reach_verdict(chains, rule, &Verdict::Discard));
            (found > last_drop, rules.len())
        }
        Position::BeforeServices => {
            let must_follow = |rule: &Entry| {
                jumps_to(rule, SERVICES)
                    || matches!(rule.verdict, Verdict::Return | Verdict::Goto(_))
                    || can_reach_verdict(chains, rule, &Verdict::Accept)
            };
            let limit = rules.iter().position(must_follow).unwrap_or(rules.len());
            (found.is_some_and(|found| found < limit), limit)
        }
    };
    if let Some(rules) = chains.get_mut(built_in).map(|it| &mut it.rules).filter(|_| !is_right) {
        let earlier = rules[..index].iter().filter(|rule| jumps_to(rule, chain.name)).count();
        rules.retain(|rule| !jumps_to(rule, chain.name));
        rules.insert(index - earlier, chain.jump().into());
    }
}

/// Whether `rule`, or any rule in a chain that is reachable from it, has `verdict`.
fn can_reach_verdict(chains: &Chains, rule: &Entry, verdict: &Verdict) -> bool {
    let further = reachable(chains, Vec::from_iter(rule.verdict.chain()), |_| true);
    rule.verdict == *verdict
        || further.iter().flat_map(|name| rules_of(chains, name)).any(|it| it.verdict == *verdict)
}

fn rules_of<'a>(chains: &'a Chains, name: &str) -> impl Iterator<Item = &'a Entry> + use<'a> {
    chains.get(name).into_iter().flat_map(|chain| &chain.rules)
}

/// The chains that are reachable from `start`, passing only through chains that `follows` accepts.
fn reachable<'a>(
    chains: &'a Chains,
    mut start: Vec<&'a str>,
    follows: fn(&str) -> bool,
) -> BTreeSet<&'a str> {
    let mut seen = BTreeSet::new();
    while let Some(name) = start.pop() {
        if follows(name) && seen.insert(name) {
            start.extend(rules_of(chains, name).filter_map(|rule| rule.verdict.chain()));
        }
    }
    seen
}

/// The chains of accept rules without which the host's firewall would drop Service traffic.
pub fn needed_accepts(chains: &Chains) -> Vec<&'static str> {
    let is_needed = |(built_in, accepts): &(&str, &str)| {
        let discards = |rule: &Entry| rule.verdict == Verdict::Discard;
        chains.get(*built_in).is_some_and(|chain| {
            (chain.drops_by_default || chain.rules.iter().any(discards))
                && chain.rules.iter().any(|rule| jumps_to(rule, accepts))
        })
    };
    [("FORWARD", FORWARD), ("INPUT", NODE_PORTS)].into_iter().filter(is_needed).map(|it| it.1).collect()
}

/// Removes kube-proxy's and nodegate's chains, except those in `kept`, those that the kubelet shares, and those
/// that another program's rules jump to. Returns how many it removed.
pub fn remove_proxy_chains(chains: &mut Chains, kept: &[&str]) -> usize {
    let kept = [kept, names::kubelet_chains(chains)].concat();
    let is_unhooked = |name: &str| names::is_entry_chain(name) && !kept.contains(&name);
    for built_in in BUILT_IN {
        if let Some(chain) = chains.get_mut(built_in) {
            chain.rules.retain(|rule| !rule.verdict.chain().is_some_and(is_unhooked));
        }
    }
    // `KUBE-SERVICES` stays if another program jumps to it, so empty it, or its stale rules would go on
    // translating.
    if let Some(services) = chains.get_mut(SERVICES).filter(|_| is_unhooked(SERVICES)) {
        services.rules.clear();
    }
    let of_others = chains.iter().filter(|(name, _)| !names::is_proxy_chain(name));
    let led_to = of_others.flat_map(|(_, chain)| &chain.rules).filter_map(|rule| rule.verdict.chain());
    let needed = reachable(chains, led_to.chain(kept.iter().copied()).collect(), names::is_proxy_chain);
    let needed: BTreeSet<_> = needed.into_iter().map(str::to_owned).collect();
    let before = chains.len();
    chains.retain(|name, _| !names::is_proxy_chain(name) || needed.contains(name));
    before - chains.len()
}

/// Removes only nodegate's own chains and rules, from a table that kube-proxy is using.
pub fn remove_own_rules(chains: &mut Chains) {
    chains.retain(|name, _| !names::is_our_chain(name));
    for chain in chains.values_mut() {
        let is_ours =
            |rule: &Entry| names::is_our_rule(rule) || rule.verdict.chain().is_some_and(names::is_our_chain);
        chain.rules.retain(|rule| !is_ours(rule));
    }
}

/// Removes the rules that confirm claims and reject connections, as a sync by kube-proxy in this back end would.
/// That deactivates nodegate's tables.
pub fn remove_confirmations(chains: &mut Chains) {
    for name in [SERVICES, names::PROXY_FIREWALL] {
        if let Some(chain) = chains.get_mut(name) {
            chain.rules.retain(|rule| !names::is_our_rule(rule));
        }
    }
}

#[cfg(test)]
mod tests {
    use netfilter::Family;
    use netfilter::iptables::{BackEnd, Chain, Match, Rule, TableName, Target};

    use super::*;

    const TABLE: TableId = TableId { back_end: BackEnd::Nft, family: Family::Ipv4, name: TableName::Filter };
    const OURS: &str = names::OUR_FORWARD;

    /// A table in which each rule is a bare target.
    fn table(chains: &[(&str, &[Target])]) -> Chains {
        let chain = |targets: &[Target]| Chain {
            drops_by_default: false,
            rules: targets.iter().map(|target| Rule::new([], target.clone()).into()).collect(),
        };
        chains.iter().map(|(name, targets)| (name.to_string(), chain(targets))).collect()
    }

    /// Ensures a jump from `FORWARD` twice, and returns the chain that each rule there then jumps to.
    fn jumps_after(position: Position, drops_by_default: bool, forward: &[Target]) -> Vec<String> {
        let mut chains = table(&[("FORWARD", forward), ("policy", &[Target::Reject])]);
        chains.get_mut("FORWARD").unwrap().drops_by_default = drops_by_default;
        let wanted =
            [DesiredChain { name: OURS, rules: Some(vec![]), from: &["FORWARD"], when: vec![], position }];
        ensure(TABLE, &mut chains, &wanted);
        ensure(TABLE, &mut chains, &wanted);
        rules_of(&chains, "FORWARD").map(|rule| rule.verdict.chain().unwrap_or("-").to_owned()).collect()
    }

    #[test]
    fn a_missing_jump_goes_to_the_head() {
        assert_eq!(jumps_after(Position::Head, false, &[Target::Jump("cni")]), [OURS, "cni"]);
    }

    #[test]
    fn an_existing_jump_keeps_its_place() {
        let forward = [Target::Jump("cni"), Target::Jump(OURS)];
        assert_eq!(jumps_after(Position::Head, false, &forward), ["cni", OURS]);
    }

    #[test]
    fn the_exception_from_a_drop_policy_moves_behind_network_policies() {
        let forward = [Target::Jump(OURS), Target::Jump("policy")];
        assert_eq!(jumps_after(Position::BeforePolicy, true, &forward), ["policy", OURS]);
    }

    #[test]
    fn no_exception_is_made_without_a_drop_policy() {
        assert_eq!(jumps_after(Position::BeforePolicy, false, &[Target::Jump("policy")]), ["policy"]);
    }

    #[test]
    fn no_exception_is_made_beside_calico() {
        assert_eq!(
            jumps_after(Position::BeforePolicy, true, &[Target::Jump("cali-FORWARD")]),
            ["cali-FORWARD"]
        );
    }

    #[test]
    fn the_claims_jump_precedes_any_accept() {
        let forward = [Target::Jump("cni"), Target::Accept, Target::Jump(SERVICES)];
        assert_eq!(jumps_after(Position::BeforeServices, false, &forward), ["cni", OURS, "-", SERVICES]);
    }

    #[test]
    fn a_proxy_chain_that_another_program_jumps_to_is_not_removed() {
        let mut chains = table(&[
            ("OUTPUT", &[Target::Jump(SERVICES)]),
            (SERVICES, &[Target::Jump("KUBE-SVC-A")]),
            ("KUBE-SVC-A", &[]),
            ("CNI-HOSTPORT", &[Target::Jump(names::MARK_MASQUERADE)]),
            (names::MARK_MASQUERADE, &[]),
        ]);
        assert_eq!(remove_proxy_chains(&mut chains, &[]), 2);
        assert_eq!(Vec::from_iter(chains.keys()), ["CNI-HOSTPORT", names::MARK_MASQUERADE, "OUTPUT"]);
    }

    #[test]
    fn removing_our_own_rules_leaves_those_of_kube_proxy() {
        let mut chains = table(&[("FORWARD", &[Target::Jump(OURS), Target::Jump(FORWARD)]), (OURS, &[])]);
        let ours = Rule::new([Match::Comment("nodegate format 1: test")], Target::Accept);
        chains.get_mut("FORWARD").unwrap().rules.push(ours.into());
        remove_own_rules(&mut chains);
        assert_eq!(Vec::from_iter(chains.keys()), ["FORWARD"]);
        assert!(rules_of(&chains, "FORWARD").map(|rule| rule.verdict.chain()).eq([Some(FORWARD)]));
    }
}
