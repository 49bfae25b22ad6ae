//! Reads the conditions of a legacy filter table, to tell what becomes of forwarded packets.

use super::blob::{INTERFACE_LEN, RawChain, RawChains, RawEntry, offsets, short};
use crate::Family;
use crate::forward::{Action, Filter, Rule, c_text};
use crate::nft::Verdict;

const FORWARD: &str = "FORWARD";

/// `None` if the table is malformed.
pub fn filter(family: Family, chains: &RawChains<'_>) -> Option<Filter> {
    let decode = |(name, chain): (&String, &RawChain<'_>)| {
        Some((name.clone(), chain.rules.iter().map(|entry| rule(family, entry)).collect::<Option<_>>()?))
    };
    Some(Filter {
        name: format!("{family} filter {FORWARD}"),
        drops_by_default: chains.get(FORWARD)?.last.verdict == Verdict::Discard,
        entry: FORWARD.to_owned(),
        chains: chains.iter().map(decode).collect::<Option<_>>()?,
    })
}

fn rule(family: Family, entry: &RawEntry<'_>) -> Option<Rule> {
    let layout = offsets(family);
    let (addresses, rest) = entry.bytes.split_at_checked(layout.interfaces)?;
    let (flags, inversions) = (entry.bytes[layout.flags] & !layout.goto_flag, entry.bytes[layout.flags + 1]);
    let names = rest.chunks(INTERFACE_LEN).take(2).map(c_text).zip([1, 2]);
    let mut rule = Rule {
        interfaces: names
            .filter(|(name, bit)| !name.is_empty() && inversions & bit == 0)
            .map(|it| it.0)
            .collect(),
        has_other_conditions: addresses.iter().any(|byte| *byte != 0)
            || short(rest, 4 * INTERFACE_LEN)? != 0
            || flags | inversions != 0,
        states: Vec::new(),
        action: match &entry.verdict {
            Verdict::Accept => Action::Accept,
            Verdict::Discard => Action::Drop,
            Verdict::Return => Action::Return,
            Verdict::Jump(chain) => Action::Jump(chain.to_string()),
            Verdict::Goto(chain) => Action::Goto(chain.to_string()),
            Verdict::Other => Action::of_target(&entry.target()?.name),
        },
    };
    entry.matches().for_each(|part| rule.add_match(&part.name, part.settings));
    Some(rule)
}
