//! Reads the chains that filter forwarded packets, whether `nft` or iptables wrote them.

use std::collections::HashMap;

use netlink::wire::{Attributes, c_string};

use super::predict::{DNAT, Filter, Rule};
use crate::nft::expression::Expression;
use crate::nft::{Connection, HookPoint, Verdict, code};
use crate::{Error, Family};

/// Every base chain that sees this family's forwarded packets, except those in the `skipped` tables.
pub fn in_nftables(
    connection: &mut Connection,
    family: Family,
    skipped: &[&str],
) -> Result<Vec<Filter>, Error> {
    let mut filters = Vec::new();
    for base in connection.base_chains(family, HookPoint::Forward, skipped)? {
        let mut chains: HashMap<_, Vec<_>> = HashMap::new();
        connection
            .rules_beside(&base, |chain, rule| chains.entry(chain.into()).or_default().push(decode(rule)))?;
        let label = if base.family == code::INET { "inet".to_owned() } else { family.to_string() };
        let name = format!("{label} {} {}", base.table, base.name);
        filters.push(Filter {
            name,
            drops_by_default: base.listed.drops_by_default,
            entry: base.name,
            chains,
        });
    }
    Ok(filters)
}

/// What the expressions so far have put in a register.
#[derive(Clone, Copy)]
enum Loaded {
    InterfaceName,
    State,
    Status,
    /// Some bits of the state or status, as a mask of states.
    Masked(u32),
    Other,
}

/// Reduces a rule's expressions. The literal numbers are each expression's `NFTA_*` attribute types, and the
/// kernel's `NFT_META_*` and `NFT_CT_*` keys.
pub fn decode(expressions: Attributes<'_>) -> Rule {
    let (equal, unequal, status_translated) = (Some(0), Some(1), 0x20);
    let mut rule =
        Rule { interfaces: vec![], states: vec![], has_other_conditions: false, verdict: Verdict::Other };
    let mut loaded = Loaded::Other;
    for expression in Expression::all(expressions) {
        let (constant, key) = (|kind| expression.constant(kind), expression.arguments.number(2));
        match (expression.name, std::mem::replace(&mut loaded, Loaded::Other)) {
            ("meta", _) if matches!(key, Some(6 | 7)) => loaded = Loaded::InterfaceName,
            ("ct", _) if key == Some(0) => loaded = Loaded::State,
            ("ct", _) if key == Some(2) => loaded = Loaded::Status,
            ("bitwise", source) => {
                loaded = match (source, constant(4).try_into().map(u32::from_ne_bytes)) {
                    (Loaded::State, Ok(mask)) => Loaded::Masked(mask),
                    (Loaded::Status, Ok(mask)) if mask == status_translated => Loaded::Masked(DNAT),
                    _ => Loaded::Other,
                };
            }
            ("cmp", Loaded::InterfaceName) if key == equal => rule.interfaces.push(c_string(constant(3))),
            ("cmp", Loaded::Masked(mask)) if key == unequal && constant(3) == [0; 4] => {
                rule.states.push(mask)
            }
            ("match", _) => rule.add_match(expression.extension()),
            (name, _) => match expression.verdict() {
                Some(verdict) => rule.verdict = verdict,
                None if matches!(name, "counter" | "log" | "meta" | "ct" | "flow_offload" | "immediate") => {}
                None => rule.has_other_conditions = true,
            },
        }
    }
    rule
}
