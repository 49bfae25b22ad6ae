//! Reads the conditions of a legacy filter table, to tell what becomes of forwarded packets.

use netlink::wire::c_string;

use super::predict::{Filter, Rule};
use crate::iptables::legacy::blob::{INTERFACE_LEN, RawChain, RawChains, RawEntry, offsets, short};
use crate::iptables::{TableName, legacy};
use crate::verdict::Verdict;
use crate::{Error, Family};

const FORWARD: &str = "FORWARD";

/// The `FORWARD` chain of iptables-legacy, if it has a filter table.
pub fn in_legacy(family: Family) -> Result<Option<Filter>, Error> {
    legacy::inspect(family, TableName::Filter, |chains| decode(family, chains))
}

/// `None` if the table is malformed.
pub fn decode(family: Family, chains: &RawChains<'_>) -> Option<Filter> {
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
    let names = rest.chunks(INTERFACE_LEN).take(2).map(c_string).zip([1, 2]);
    let mut rule = Rule {
        interfaces: names
            .filter(|(name, bit)| !name.is_empty() && inversions & bit == 0)
            .map(|it| it.0)
            .collect(),
        has_other_conditions: addresses.iter().any(|byte| *byte != 0)
            || short(rest, 4 * INTERFACE_LEN)? != 0
            || flags | inversions != 0,
        states: Vec::new(),
        verdict: entry.verdict.clone(),
    };
    entry.matches().for_each(|part| rule.add_match((&part.name, part.settings)));
    Some(rule)
}
