//! What the kernel holds in a table, in a form that is small and quick to compare with what it should.

use std::collections::{BTreeMap, HashMap};

use super::code::{self, chain, rule};
use super::compile::{fingerprint, read_verdict};
use super::set::Shape;
use super::{Chain, Element, Hook, Key, Set, Value};
use crate::Family;
use crate::wire::Attributes;

/// The chains of a table, by name.
pub type Listing = BTreeMap<String, ListedChain>;

/// A chain as the kernel lists it.
#[derive(Clone, Debug)]
pub struct ListedChain {
    /// The type, hook number and priority.
    hook: Option<(String, u32, i32)>,
    /// Whether it drops the packets that no rule decides on.
    pub drops_by_default: bool,
    /// Its rules, in order.
    pub rules: Vec<ListedRule>,
}

impl ListedChain {
    pub(super) fn decode(listed: Attributes<'_>) -> Option<(String, Self)> {
        let hook = listed.nested(chain::HOOK);
        let hook = hook.number(chain::HOOK_NUMBER).zip(hook.number(chain::HOOK_PRIORITY)).map(
            |(point, priority)| {
                (listed.text(chain::TYPE).unwrap_or_default().to_owned(), point, priority.cast_signed())
            },
        );
        let drops_by_default = listed.number(chain::POLICY) == Some(code::data::DROP.cast_unsigned());
        Some((listed.text(chain::NAME)?.to_owned(), Self { hook, drops_by_default, rules: Vec::new() }))
    }

    /// Whether packets enter it from a hook.
    pub fn is_hooked(&self) -> bool {
        self.hook.is_some()
    }

    /// Whether it is hooked just so.
    pub fn has_hook(&self, wanted: Option<Hook>) -> bool {
        let listed = self.hook.as_ref().map(|(kind, point, priority)| (kind.as_str(), *point, *priority));
        listed == wanted.map(|hook| (hook.kind.name(), hook.point as u32, hook.priority))
    }

    /// Whether it does exactly what `wanted` does.
    pub fn equals(&self, family: Family, wanted: &Chain) -> bool {
        let wanted_rules = wanted.rules.iter().map(|rule| rule.fingerprint(family));
        self.has_hook(wanted.hook)
            && !self.drops_by_default
            && wanted_rules.eq(self.rules.iter().map(|rule| rule.fingerprint))
    }
}

/// What a listed rule does with a packet that it matches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Accepts it.
    Accept,
    /// Drops or rejects it.
    Discard,
    /// Leaves the chain.
    Return,
    /// Jumps to this chain.
    Jump(Box<str>),
    /// Goes on in this chain.
    Goto(Box<str>),
    /// Anything else, such as marking or translating.
    Other,
}

impl Verdict {
    /// The chain that it leads to.
    pub fn chain(&self) -> Option<&str> {
        if let Self::Jump(chain) | Self::Goto(chain) = self { Some(chain) } else { None }
    }
}

/// A rule as the kernel lists it.
#[derive(Clone, Debug)]
pub struct ListedRule {
    /// The number by which it can be deleted.
    pub handle: u64,
    /// What it does.
    pub verdict: Verdict,
    /// The text of iptables' `comment` match.
    pub(crate) comment: Option<Box<str>>,
    pub(crate) fingerprint: u64,
}

impl ListedRule {
    pub(super) fn decode(listed: Attributes<'_>) -> Option<Self> {
        let expressions = listed.nested(rule::EXPRESSIONS);
        let (immediate_value, extension_name, extension_settings) = (2, 1, 3);
        let (mut verdict, mut comment) = (Verdict::Other, None);
        for expression in expressions.members() {
            let arguments = expression.nested(rule::EXPRESSION_DATA);
            match (expression.text(rule::EXPRESSION_NAME), arguments.text(extension_name)) {
                (Some("immediate"), _) => {
                    verdict = match read_verdict(arguments.nested(immediate_value)) {
                        Some((code::data::ACCEPT, _)) => Verdict::Accept,
                        Some((code::data::DROP, _)) => Verdict::Discard,
                        Some((code::data::RETURN, _)) => Verdict::Return,
                        Some((code::data::JUMP, Some(chain))) => Verdict::Jump(chain.into()),
                        Some((code::data::GOTO, Some(chain))) => Verdict::Goto(chain.into()),
                        _ => verdict,
                    };
                }
                (Some("reject"), _) | (Some("target"), Some("REJECT")) => verdict = Verdict::Discard,
                (Some("match"), Some("comment")) => {
                    comment = arguments.text(extension_settings).map(Into::into)
                }
                _ => {}
            }
        }
        let handle = u64::from_be_bytes(listed.array(rule::HANDLE)?);
        Some(Self { handle, verdict, comment, fingerprint: fingerprint(expressions) })
    }
}

pub(super) struct ListedTable {
    pub comment: Option<String>,
    pub flags: u32,
}

/// One table. A caller takes out what it recognises; what remains does not belong.
pub struct Snapshot {
    family: Family,
    table: ListedTable,
    /// Its chains.
    pub chains: Listing,
    pub(super) shapes: BTreeMap<String, Shape>,
    pub(super) elements: HashMap<&'static str, StoredElements>,
}

impl Snapshot {
    pub(super) fn new(family: Family, table: ListedTable, chains: Listing) -> Self {
        Self { family, table, chains, shapes: BTreeMap::new(), elements: HashMap::new() }
    }

    /// The table's comment.
    pub fn comment(&self) -> Option<&str> {
        self.table.comment.as_deref()
    }

    /// Whether the table is switched off, so that no packet enters it.
    pub fn is_dormant(&self) -> bool {
        self.table.flags & 0x1 != 0
    }

    /// Whether the set of that name has this definition; `None` if there is none.
    pub fn defines(&self, set: &Set) -> Option<bool> {
        self.shapes.get(&*set.kernel_name()).map(|shape| *shape == set.shape(self.family))
    }

    /// Whether the set is missing, but is there under the name that `nft` would give it.
    pub fn has_only_a_copy_of(&self, set: &Set) -> bool {
        self.defines(set).is_none() && self.shapes.get(set.name) == Some(&set.shape(self.family))
    }

    /// The names of its sets, apart from those that are part of a rule.
    pub fn set_names(&self) -> impl Iterator<Item = &str> {
        self.shapes.iter().filter(|(_, shape)| !shape.is_anonymous()).map(|(name, _)| name.as_str())
    }

    /// The elements of one of the sets that were asked for.
    pub fn elements(&mut self, set: &'static Set) -> &mut StoredElements {
        self.elements.entry(set.name).or_default()
    }
}

/// The elements of a set, packed and sorted: a few tens of bytes each.
#[derive(Default)]
pub struct StoredElements {
    /// For each element its key, target, chain and comment, each after a byte that gives its length.
    packed: Vec<u8>,
    /// Where each element starts, and whether it has been taken.
    index: Vec<(u32, bool)>,
}

impl StoredElements {
    pub(super) fn push(&mut self, element: &Element) {
        let (target, chain) = match &element.value {
            Value::None => (Key::default(), ""),
            Value::Target(target) => (Value::target_key(*target), ""),
            Value::Jump(chain) => (Key::default(), chain.as_str()),
        };
        self.index.push((self.packed.len() as u32, false));
        let comment = element.comment().unwrap_or_default();
        for part in [element.key.bytes(), target.bytes(), chain.as_bytes(), comment.as_bytes()] {
            let len = part.len().min(u8::MAX.into());
            self.packed.push(len as u8);
            self.packed.extend_from_slice(&part[..len]);
        }
    }

    pub(super) fn sort(&mut self) {
        let key = |(start, _): &(u32, bool)| parts(&self.packed, *start)[0];
        self.index.sort_unstable_by(|one, other| key(one).cmp(key(other)));
        // A dump repeats elements when the kernel resizes the set under it.
        self.index.dedup_by(|one, other| key(one) == key(other));
    }

    /// Takes out the elements whose key starts with `prefix`.
    pub fn take(&mut self, prefix: &Key) -> Vec<Element> {
        let key = |start: u32| parts(&self.packed, start)[0];
        let first = self.index.partition_point(|(start, _)| key(*start) < prefix.bytes());
        let matching =
            self.index[first..].iter_mut().take_while(|(start, _)| key(*start).starts_with(prefix.bytes()));
        let fresh = matching.filter_map(|(start, taken)| (!std::mem::replace(taken, true)).then_some(*start));
        fresh.map(|start| unpack(&self.packed, start)).collect()
    }

    /// The elements that have not been taken.
    pub fn remaining(&self) -> impl Iterator<Item = Element> {
        self.index.iter().filter(|(_, taken)| !taken).map(|(start, _)| unpack(&self.packed, *start))
    }
}

fn parts(packed: &[u8], start: u32) -> [&[u8]; 4] {
    let mut rest = &packed[start as usize..];
    std::array::from_fn(|_| {
        let part;
        (part, rest) = rest[1..].split_at(rest[0].into());
        part
    })
}

fn unpack(packed: &[u8], start: u32) -> Element {
    let [key, target, chain, comment] = parts(packed, start);
    let value = match Value::read_target(target) {
        Some(target) => Value::Target(target),
        None if chain.is_empty() => Value::None,
        None => Value::Jump(String::from_utf8_lossy(chain).into_owned()),
    };
    let element = Element::new(Key::from_bytes(key).unwrap_or_default(), value);
    if comment.is_empty() { element } else { element.with_comment(&String::from_utf8_lossy(comment).into()) }
}
