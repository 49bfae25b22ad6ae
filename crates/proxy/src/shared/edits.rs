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
        let Some(rules) = &chain.rules else { continue };
        // An empty chain would only cost each packet a jump.
        if rules.is_empty() && !chains.contains_key(chain.name) {
            continue;
        }
        let listed = &mut chains.entry(chain.name.to_owned()).or_default().rules;
        if listed.len() != rules.len() || !listed.iter().zip(rules).all(|(it, rule)| it.is(table, rule)) {
            *listed = rules.iter().cloned().map(Entry::from).collect();
        }
        for built_in in chain.from {
            ensure_jump(chains, built_in, chain);
        }
    }
}

fn ensure_jump(chains: &mut Chains, built_in: &str, chain: &Wanted) {
    let Some(rules) = chains.get(built_in).map(|it| &it.rules) else { return };
    let found = rules.iter().position(|rule| leads_to(rule, chain.name));
    let index = match chain.position {
        Position::Head | Position::End if found.is_some() => return,
        Position::Head => 0,
        Position::End => rules.len(),
        Position::BeforeServices => {
            let must_follow = |rule| leads_to(rule, SERVICES) || may_end_table(chains, rule);
            let limit = rules.iter().position(must_follow).unwrap_or(rules.len());
            if found.is_some_and(|found| found < limit) {
                return;
            }
            limit
        }
    };
    let Some(rules) = chains.get_mut(built_in).map(|it| &mut it.rules) else { return };
    // Any such jump lies behind `index`.
    rules.retain(|rule| !leads_to(rule, chain.name));
    rules.insert(index, chain.jump().into());
}

/// Whether this rule of a built-in chain can let a packet through without the rules that follow it.
fn may_end_table(chains: &Chains, rule: &Entry) -> bool {
    let accepts = |name: &&str| rules_of(chains, name).any(|rule| rule.verdict == Verdict::Accept);
    match &rule.verdict {
        Verdict::Accept | Verdict::Return | Verdict::Goto(_) => true,
        Verdict::Jump(chain) => reachable(chains, vec![chain], |_| true).iter().any(accepts),
        Verdict::Discard | Verdict::Other => false,
    }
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
