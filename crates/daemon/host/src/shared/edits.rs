//! Edits of one iptables table. Each changes only what is not right already, and none does any I/O.

use std::collections::BTreeSet;

use netfilter::iptables::{BUILT_IN, Chains, Entry, TableId};
use netfilter::nft::Verdict;

use super::names::{self, FORWARD, NODE_PORTS, SERVICES};
use super::rules::{Position, Wanted};

fn leads_to(rule: &Entry, chain: &str) -> bool {
    rule.verdict.chain() == Some(chain)
}

/// Makes the wanted chains and their jumps right.
pub fn ensure(table: TableId, chains: &mut Chains, wanted: &[Wanted]) {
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

/// Calico accepts its pods' traffic itself, and would keep moving its network policies behind our rule.
fn needs_override(chains: &Chains, built_in: &str) -> bool {
    let is_calicos =
        |rule: &Entry| rule.verdict.chain().is_some_and(|it| it.starts_with(names::CALICO_PREFIX));
    chains.get(built_in).is_some_and(|chain| chain.drops_by_default && !chain.rules.iter().any(is_calicos))
}

fn remove_chain(chains: &mut Chains, name: &str) {
    if chains.remove(name).is_some() {
        chains.values_mut().for_each(|chain| chain.rules.retain(|rule| !leads_to(rule, name)));
    }
}

/// The first keeps its place, unless the real jump is still there.
fn replace_reloaded_jumps(table: TableId, rules: &mut Vec<Entry>, chain: &Wanted) {
    let jump = chain.jump();
    let is_copy = |rule: &Entry| leads_to(rule, chain.name) && rule.is_reloaded(table, &jump);
    let Some(first) = rules.iter().position(is_copy) else { return };
    rules.retain(|rule| !is_copy(rule));
    if !rules.iter().any(|rule| rule.is(table, &jump)) {
        rules.insert(first, jump.into());
    }
}

fn ensure_jump(chains: &mut Chains, built_in: &str, chain: &Wanted) {
    let Some(rules) = chains.get(built_in).map(|it| &it.rules) else { return };
    let found = rules.iter().position(|rule| leads_to(rule, chain.name));
    let (is_right, index) = match chain.position {
        Position::Head => (found.is_some(), 0),
        Position::BeforePolicy => {
            let last_drop = rules.iter().rposition(|rule| may_come_to(chains, rule, &Verdict::Discard));
            (found > last_drop, rules.len())
        }
        Position::BeforeServices => {
            let must_follow = |rule: &Entry| {
                leads_to(rule, SERVICES)
                    || matches!(rule.verdict, Verdict::Return | Verdict::Goto(_))
                    || may_come_to(chains, rule, &Verdict::Accept)
            };
            let limit = rules.iter().position(must_follow).unwrap_or(rules.len());
            (found.is_some_and(|found| found < limit), limit)
        }
    };
    if let Some(rules) = chains.get_mut(built_in).map(|it| &mut it.rules).filter(|_| !is_right) {
        let earlier = rules[..index].iter().filter(|rule| leads_to(rule, chain.name)).count();
        rules.retain(|rule| !leads_to(rule, chain.name));
        rules.insert(index - earlier, chain.jump().into());
    }
}

/// Whether this rule, or one that it leads to, has `verdict`.
fn may_come_to(chains: &Chains, rule: &Entry, verdict: &Verdict) -> bool {
    let further = reachable(chains, Vec::from_iter(rule.verdict.chain()), |_| true);
    rule.verdict == *verdict
        || further.iter().flat_map(|name| rules_of(chains, name)).any(|it| it.verdict == *verdict)
}

fn rules_of<'a>(chains: &'a Chains, name: &str) -> impl Iterator<Item = &'a Entry> + use<'a> {
    chains.get(name).into_iter().flat_map(|chain| &chain.rules)
}

/// The chains of `start` and those that they lead to, as far as `follows` allows.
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
                && chain.rules.iter().any(|rule| leads_to(rule, accepts))
        })
    };
    [("FORWARD", FORWARD), ("INPUT", NODE_PORTS)].into_iter().filter(is_needed).map(|it| it.1).collect()
}

/// Removes the chains of kube-proxy and our own, apart from `kept`, the kubelet's and those that others lead to.
/// Returns how many went.
pub fn sweep(chains: &mut Chains, kept: &[&str]) -> usize {
    let kept = [kept, names::of_the_kubelet(chains)].concat();
    let is_unhooked = |name: &str| names::is_entrance(name) && !kept.contains(&name);
    for built_in in BUILT_IN {
        if let Some(chain) = chains.get_mut(built_in) {
            chain.rules.retain(|rule| !rule.verdict.chain().is_some_and(is_unhooked));
        }
    }
    // Should another chain lead to it, it stays, but must not go on translating by stale rules.
    if let Some(services) = chains.get_mut(SERVICES).filter(|_| is_unhooked(SERVICES)) {
        services.rules.clear();
    }
    let of_others = chains.iter().filter(|(name, _)| !names::is_a_proxys(name));
    let led_to = of_others.flat_map(|(_, chain)| &chain.rules).filter_map(|rule| rule.verdict.chain());
    let needed = reachable(chains, led_to.chain(kept.iter().copied()).collect(), names::is_a_proxys);
    let needed: BTreeSet<_> = needed.into_iter().map(str::to_owned).collect();
    let before = chains.len();
    chains.retain(|name, _| !names::is_a_proxys(name) || needed.contains(name));
    before - chains.len()
}

/// Removes what is marked as ours from a table that kube-proxy uses.
pub fn withdraw(chains: &mut Chains) {
    chains.retain(|name, _| !names::is_our_chain(name));
    for chain in chains.values_mut() {
        let is_ours =
            |rule: &Entry| names::is_our_rule(rule) || rule.verdict.chain().is_some_and(names::is_our_chain);
        chain.rules.retain(|rule| !is_ours(rule));
    }
}

/// Removes the rules by which our tables get to translate and refuse, as a kube-proxy that syncs here would.
pub fn switch_off(chains: &mut Chains) {
    for name in [SERVICES, names::PROXY_FIREWALL] {
        if let Some(chain) = chains.get_mut(name) {
            chain.rules.retain(|rule| !names::is_our_rule(rule));
        }
    }
}
