//! Reads the expressions of a listed rule, and reads and writes the `nft_data` values in expressions and elements.

use std::hash::{DefaultHasher, Hash, Hasher};

use ipnet::IpNet;
use netlink::wire::{Attributes, Writer, read_address};

use super::code::{data, rule};
use crate::Family;
use crate::verdict::Verdict;

/// The argument of `dynset` that holds the counter for each new element.
pub const DYNSET_EXPRESSION: u16 = 7;

/// One kernel expression, such as `payload`, `cmp` or `immediate`.
pub struct Expression<'a> {
    pub name: &'a str,
    /// Attributes whose `NFTA_*` types depend on `name`.
    pub arguments: Attributes<'a>,
}

impl<'a> Expression<'a> {
    /// The members of a rule's `NFTA_RULE_EXPRESSIONS`.
    pub fn all(list: Attributes<'a>) -> impl Iterator<Item = Self> {
        list.members().map(|member| Self {
            name: member.text(rule::EXPRESSION_NAME).unwrap_or_default(),
            arguments: member.nested(rule::EXPRESSION_DATA),
        })
    }

    /// The bytes of a constant argument. Empty if it is absent.
    pub fn constant(&self, kind: u16) -> &'a [u8] {
        self.arguments.nested(kind).raw(data::VALUE).unwrap_or_default()
    }

    /// The name and settings of the iptables extension in a `match` or `target` expression.
    pub fn extension(&self) -> (&'a str, &'a [u8]) {
        (self.arguments.text(1).unwrap_or_default(), self.arguments.raw(3).unwrap_or_default())
    }

    /// The verdict that this expression gives, if any.
    pub fn verdict(&self) -> Option<Verdict> {
        let (immediate_data, lookup_register) = (2, 3);
        match self.name {
            "immediate" => read_verdict(self.arguments.nested(immediate_data)),
            "target" => Some(Verdict::of_target(self.extension().0)),
            "reject" => Some(Verdict::Discard),
            "queue" => Some(Verdict::Varies),
            // A look-up that writes to register 0, the verdict register, is a `vmap`.
            "lookup" if self.arguments.number(lookup_register) == Some(0) => Some(Verdict::Varies),
            _ => None,
        }
    }
}

/// A hash of a rule's expressions. It ignores the order of attributes, attributes that are zero (the default), and the
/// values of counters, so a rule has the same hash before it is written and when it is listed.
pub fn fingerprint(expressions: Attributes<'_>) -> u64 {
    let mut hasher = DefaultHasher::new();
    for Expression { name, arguments } in Expression::all(expressions) {
        name.hash(&mut hasher);
        if name != "counter" {
            let mut arguments: Vec<_> = arguments.iter().filter(|(_, value)| *value != [0; 4]).collect();
            let counters = arguments.iter_mut().filter(|it| (name, it.0) == ("dynset", DYNSET_EXPRESSION));
            counters.for_each(|(_, value)| *value = &[]);
            arguments.sort_unstable();
            arguments.hash(&mut hasher);
        }
    }
    hasher.finish()
}

/// The network of a rule that starts by matching an address. A prefix of whole bytes is compared without a mask.
pub fn matched_network(family: Family, expressions: Attributes<'_>) -> Option<IpNet> {
    let (bitwise_mask, cmp_data) = (4, 3);
    let mut expressions = Expression::all(expressions).peekable();
    expressions.next_if(|it| it.name == "payload")?;
    let mask = expressions.next_if(|it| it.name == "bitwise").map(|it| it.constant(bitwise_mask));
    let mut address = expressions.next_if(|it| it.name == "cmp")?.constant(cmp_data).to_vec();
    let bits = mask.map_or(8 * address.len() as u32, |mask| mask.iter().map(|byte| byte.count_ones()).sum());
    address.resize(family.address_len(), 0);
    IpNet::new(read_address(&address)?, bits.try_into().ok()?).ok()
}

pub fn write_value(writer: &mut Writer, kind: u16, value: &[u8]) {
    writer.nested(kind, |writer| _ = writer.raw(data::VALUE, value));
}

pub fn write_verdict(writer: &mut Writer, kind: u16, verdict: i32, chain: Option<&str>) {
    writer.nested(kind, |writer| {
        writer.nested(data::VERDICT, |writer| {
            writer.number(data::VERDICT_CODE, verdict.cast_unsigned());
            if let Some(chain) = chain {
                writer.text(data::VERDICT_CHAIN, chain);
            }
        });
    });
}

/// Reads a verdict value. `None` if `value` holds plain data, `continue` or `break`.
pub fn read_verdict(value: Attributes<'_>) -> Option<Verdict> {
    let verdict = value.nested(data::VERDICT);
    match (verdict.number(data::VERDICT_CODE)?.cast_signed(), verdict.text(data::VERDICT_CHAIN)) {
        (data::ACCEPT, _) => Some(Verdict::Accept),
        (data::DROP, _) => Some(Verdict::Discard),
        (data::RETURN, _) => Some(Verdict::Return),
        (data::JUMP, Some(chain)) => Some(Verdict::Jump(chain.into())),
        (data::GOTO, Some(chain)) => Some(Verdict::Goto(chain.into())),
        _ => None,
    }
}
