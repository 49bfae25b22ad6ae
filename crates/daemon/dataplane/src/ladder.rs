//! Picks one of a frontend's endpoints at random, without knowing how many there are.
//!
//! Each rule draws a slot below its modulus and translates if the slot is filled; the moduli fall to one.
//! Whichever rule hits while its modulus still covers all slots has chosen evenly. So no count is stored,
//! adding an endpoint adds one element, and a packet that races a change finds a slot on a lower rung.

use netfilter::nft::{Chain, Field, Rule, Set, Statement};

use super::sets::{FrontendSets, Pool};

/// A frontend with more endpoints than one of these starts on a higher ladder.
pub const TIERS: [usize; 2] = [8, 128];
/// Where each ladder starts. The upper two start at four times their largest frontend, so that a draw
/// almost never falls through to a modulus that leaves some slots out.
const TOPS: [u32; 3] = [TIERS[0] as u32, 4 * TIERS[1] as u32, 4 * routing::MAX_ENDPOINTS as u32];
/// Up to this modulus every one has a rung, which makes the choice exactly even.
const EXACT: u32 = 16;

/// The moduli of one ladder, from its top to just above the next: four to each halving.
fn moduli(ladder: usize) -> impl Iterator<Item = u32> {
    let floor = ladder.checked_sub(1).map_or(0, |below| TOPS[below]);
    let octaves =
        (EXACT.ilog2()..TOPS[2].ilog2()).flat_map(|power| [19, 23, 27, 32].map(|step| (step << power) / 16));
    (1..=EXACT).chain(octaves).rev().filter(move |modulus| (floor + 1..=TOPS[ladder]).contains(modulus))
}

/// The chain `name`, which translates to an endpoint of `pool` or drops, and those that it uses.
pub fn chains(name: &str, sets: &'static FrontendSets, pool: &'static Pool) -> Vec<Chain> {
    let affinity = Rule::from([Statement::Dispatch(sets.frontend(), &pool.affinity)]);
    if let [only] = pool.shards {
        let mut chains = ladders(name, sets, only);
        chains[0].rules.insert(0, affinity);
        return chains;
    }
    let mut chains = vec![Chain { name: name.to_owned(), hook: None, rules: vec![affinity] }];
    let mask = pool.shards.len() as u8 - 1;
    for (value, shard) in (0..).zip(pool.shards) {
        let name = format!("{name}-{value}");
        chains.extend(ladders(&name, sets, shard));
        chains[0].rules.push([Statement::EndsIn { mask, value }, Statement::Goto(name)].into());
    }
    chains
}

/// The three ladders over one map, of which the lowest is called `name` and is entered first.
fn ladders(name: &str, sets: &'static FrontendSets, endpoints: &'static Set) -> Vec<Chain> {
    let name_of = |ladder: usize| {
        ladder.checked_sub(1).map_or(name.to_owned(), |tier| format!("{name}-over-{}", TIERS[tier]))
    };
    let rung = |modulus| {
        Rule::from([Statement::TranslateBy(
            [sets.frontend(), vec![Field::Random(modulus)]].concat(),
            endpoints,
        )])
    };
    let chain = |ladder: usize| {
        let mut rules = Vec::new();
        if let Some(larger) = sets.larger_than.get(ladder) {
            rules.push([Statement::In(sets.frontend(), larger), Statement::Jump(name_of(ladder + 1))].into());
        }
        rules.extend(moduli(ladder).map(rung));
        if ladder == 0 {
            // Before Linux 6.17 a look-up can miss an element at the instant that it is replaced.
            rules.extend([rung(1), [Statement::Drop].into()]);
        }
        Chain { name: name_of(ladder), hook: None, rules }
    };
    (0..TOPS.len()).map(chain).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of an even one that the last slot gets, which is the least that any gets.
    fn least_share(count: usize) -> f64 {
        let top = TIERS.iter().filter(|tier| count > **tier).count();
        let covering = (0..=top).rev().flat_map(moduli).filter(|modulus| *modulus as usize >= count);
        1.0 - covering.map(|modulus| 1.0 - count as f64 / f64::from(modulus)).product::<f64>()
    }

    #[test]
    fn the_choice_is_even_up_to_16_endpoints_and_within_a_quarter_percent_beyond() {
        for count in 1..=routing::MAX_ENDPOINTS {
            let least = if count <= EXACT as usize { 1.0 } else { 0.9975 };
            assert!(least_share(count) >= least, "{count} endpoints: {}", least_share(count));
        }
    }
}
