//! The `*-pick` chains, which choose one of a frontend's endpoints at random without knowing how many there are.
//!
//! A frontend's N endpoints fill slots 0 to N-1 of a map. Each rule draws a slot with `numgen random mod M` and
//! applies `dnat` if the slot is filled. M falls from rule to rule, down to 1. A hit is a uniform choice as long as
//! M is at least N.
//!
//! So N is stored nowhere, adding an endpoint adds one map element, and a packet that races with a change is caught
//! by a later rule. To keep the common case short, the rules are split into several chains ("tiers"), and a
//! frontend starts in the lowest that covers its endpoints.

use netfilter::nft::{Chain, Field, Rule, Set, Statement};
use routing::traffic::Outcome;

use super::sets::{FrontendSets, Pool};

/// A frontend with more endpoints than one of these limits starts in the next higher tier.
pub const TIERS: [usize; 4] = [8, 32, 128, 512];
/// Every modulus up to this one has a rule, so the choice among that many endpoints is exactly uniform.
const DENSE_MODULI: u32 = 16;
/// How often an upper tier draws with its first modulus, so that a packet almost never gets as far as a modulus that
/// leaves some slots out.
const FIRST_DRAWS: usize = 4;

/// The most endpoints that a frontend which starts in this tier can have.
pub fn capacity(tier: usize) -> usize {
    TIERS.get(tier).copied().unwrap_or(routing::MAX_ENDPOINTS)
}

/// The moduli of one tier, in falling order. Above [`DENSE_MODULI`] there are four for each power of two.
fn moduli(tier: usize) -> impl Iterator<Item = u32> {
    let (floor, top) = (tier.checked_sub(1).map_or(0, capacity) as u32, capacity(tier) as u32);
    let sparse = (DENSE_MODULI.ilog2()..top.ilog2())
        .flat_map(|power| [19, 23, 27, 32].map(|step| (step << power) / 16));
    let below =
        (1..=DENSE_MODULI).chain(sparse).rev().filter(move |modulus| (floor + 1..top).contains(modulus));
    std::iter::repeat_n(top, if top > DENSE_MODULI { FIRST_DRAWS } else { 1 }).chain(below)
}

/// The pool's pick chain, which applies `dnat` to one of its endpoints or drops the packet, and the chains that it
/// jumps to.
pub fn chains(sets: &'static FrontendSets, pool: &'static Pool) -> Vec<Chain> {
    let mut chains = by_shard(pool.pick_chain, pool.shards, |name, map| tier_chains(name, sets, map));
    chains[0].rules.insert(0, [Statement::Vmap(sets.frontend(), &pool.chains)].into());
    chains
}

/// The chains of each shard, after a chain `name` that leads to them. `of_shard` gets the name for its first chain.
pub fn by_shard(
    name: &str,
    shards: &'static [Set],
    of_shard: impl Fn(&str, &'static Set) -> Vec<Chain>,
) -> Vec<Chain> {
    if let [only] = shards {
        return of_shard(name, only);
    }
    let mut chains = vec![Chain { name: name.to_owned(), hook: None, rules: Vec::new() }];
    let mask = shards.len() as u8 - 1;
    for (value, shard) in (0..).zip(shards) {
        let name = format!("{name}-{value}");
        chains.extend(of_shard(&name, shard));
        chains[0].rules.push([Statement::DaddrBits { mask, value }, Statement::Goto(name)].into());
    }
    chains
}

/// The chain of each tier for one map. Packets enter the lowest, which is called `name`.
fn tier_chains(name: &str, sets: &'static FrontendSets, endpoints: &'static Set) -> Vec<Chain> {
    let name_of = |tier: usize| {
        tier.checked_sub(1).map_or(name.to_owned(), |tier| format!("{name}-over-{}", TIERS[tier]))
    };
    let draw = |modulus| {
        Rule::from([Statement::DnatMap([sets.frontend(), vec![Field::Numgen(modulus)]].concat(), endpoints)])
    };
    let chain = |tier: usize| {
        let mut rules = Vec::new();
        if let Some(larger) = sets.larger_than.get(tier) {
            rules.push(
                [Statement::Lookup(sets.frontend(), larger), Statement::Jump(name_of(tier + 1))].into(),
            );
        }
        rules.extend(moduli(tier).map(draw));
        if tier == 0 {
            // Try slot 0 twice: before Linux 6.17, a look-up can miss an element at the instant that it is
            // replaced.
            rules.extend([draw(1), [Statement::Goto(sets.failure_chain(Outcome::NoLocalEndpoints))].into()]);
        }
        Chain { name: name_of(tier), hook: None, rules }
    };
    (0..=TIERS.len()).map(chain).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The traffic of the least used of `count` slots, as a fraction of a uniform share.
    fn least_share(count: usize) -> f64 {
        let top = TIERS.iter().filter(|tier| count > **tier).count();
        let covering = (0..=top).rev().flat_map(moduli).filter(|modulus| *modulus as usize >= count);
        1.0 - covering.map(|modulus| 1.0 - count as f64 / f64::from(modulus)).product::<f64>()
    }

    #[test]
    fn the_choice_is_even_up_to_16_endpoints_and_within_a_quarter_percent_beyond() {
        for count in 1..=routing::MAX_ENDPOINTS {
            let least = if count <= DENSE_MODULI as usize { 1.0 } else { 0.9975 };
            assert!(least_share(count) >= least, "{count} endpoints: {}", least_share(count));
        }
    }
}
