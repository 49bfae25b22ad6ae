//! The listed contents of a table, stored compactly and in a form that is quick to compare with the wanted
//! contents.

use std::collections::{BTreeMap, HashMap};

use super::code::{self, chain, rule, table};
use super::element::read_comment;
use super::expression::{Expression, fingerprint};
use super::set::SetSpec;
use super::{Chain, Element, Hook, Key, Set, Value};
use crate::Family;
use crate::verdict::Verdict;
use netlink::wire::{Attributes, c_string};

/// The chains of a table, by name.
pub type Listing = BTreeMap<String, ListedChain>;

/// A chain as the kernel lists it.
#[derive(Clone, Debug)]
pub struct ListedChain {
    /// The type, hook number and priority.
    hook: Option<(String, u32, i32)>,
    /// Whether its policy is `drop`.
    pub drops_by_default: bool,
    /// Its rules, in order.
    pub rules: Vec<ListedRule>,
}

impl ListedChain {
    pub(crate) fn decode(listed: Attributes<'_>) -> Option<(String, Self)> {
        let hook = listed.nested(chain::HOOK);
        let hook = hook.number(chain::HOOK_NUMBER).zip(hook.number(chain::HOOK_PRIORITY)).map(
            |(point, priority)| {
                (listed.text(chain::TYPE).unwrap_or_default().to_owned(), point, priority.cast_signed())
            },
        );
        let drops_by_default = listed.number(chain::POLICY) == Some(code::data::DROP.cast_unsigned());
        Some((listed.text(chain::NAME)?.to_owned(), Self { hook, drops_by_default, rules: Vec::new() }))
    }

    /// Whether it is a base chain, which packets enter from a hook.
    pub fn is_base_chain(&self) -> bool {
        self.hook.is_some()
    }

    /// Whether it is a base chain of type `nat`.
    pub(crate) fn is_nat(&self) -> bool {
        self.hook.as_ref().is_some_and(|(kind, ..)| kind == "nat")
    }

    /// Whether it has exactly this type, hook and priority or, for `None`, is no base chain.
    pub fn has_hook(&self, wanted: Option<Hook>) -> bool {
        let listed = self.hook.as_ref().map(|(kind, point, priority)| (kind.as_str(), *point, *priority));
        listed == wanted.map(|hook| (hook.kind.name(), hook.point as u32, hook.priority))
    }

    /// Whether it has the same hook, policy and rules as `wanted`.
    pub fn equals(&self, family: Family, wanted: &Chain) -> bool {
        let wanted_rules = wanted.rules.iter().map(|rule| rule.fingerprint(family));
        self.has_hook(wanted.hook)
            && !self.drops_by_default
            && wanted_rules.eq(self.rules.iter().map(|rule| rule.fingerprint))
    }
}

/// A rule as the kernel lists it.
#[derive(Clone, Debug)]
pub struct ListedRule {
    /// The handle, by which the rule can be deleted.
    pub handle: u64,
    /// The rule's verdict.
    pub verdict: Verdict,
    /// The text of iptables' `comment` match.
    pub(crate) comment: Option<Box<str>>,
    pub(crate) fingerprint: u64,
}

impl ListedRule {
    pub(crate) fn decode(listed: Attributes<'_>) -> Option<Self> {
        let expressions = listed.nested(rule::EXPRESSIONS);
        let (mut verdict, mut comment) = (Verdict::Other, None);
        for expression in Expression::all(expressions) {
            verdict = expression.verdict().unwrap_or(verdict);
            if let ("match", ("comment", text)) = (expression.name, expression.extension()) {
                comment = Some(c_string(text).into());
            }
        }
        let handle = u64::from_be_bytes(listed.array(rule::HANDLE)?);
        Some(Self { handle, verdict, comment, fingerprint: fingerprint(expressions) })
    }
}

pub(super) struct ListedTable {
    pub comment: Option<String>,
    pub is_dormant: bool,
}

impl ListedTable {
    pub fn decode(listed: Attributes<'_>) -> Self {
        Self {
            comment: listed.raw(table::USER_DATA).and_then(read_comment).map(str::to_owned),
            is_dormant: listed.number(table::FLAGS).is_some_and(|flags| flags & table::FLAG_DORMANT != 0),
        }
    }
}

/// The contents of one table. A caller takes out the chains and elements that it wants to keep, and deletes the
/// rest.
pub struct Snapshot {
    family: Family,
    table: ListedTable,
    /// Its chains.
    pub chains: Listing,
    /// Whether its reader may have left out some elements.
    pub may_hold_more: bool,
    pub(super) set_specs: BTreeMap<String, SetSpec>,
    elements: HashMap<&'static str, StoredElements>,
}

impl Snapshot {
    pub(super) fn new(family: Family, table: ListedTable, chains: Listing) -> Self {
        Self {
            family,
            table,
            chains,
            may_hold_more: false,
            set_specs: BTreeMap::new(),
            elements: HashMap::new(),
        }
    }

    /// The table's comment.
    pub fn comment(&self) -> Option<&str> {
        self.table.comment.as_deref()
    }

    /// Whether the table has the `dormant` flag, so that no packet enters it.
    pub fn is_dormant(&self) -> bool {
        self.table.is_dormant
    }

    /// Whether the table's set of that name has the same definition as `set`. `None` if there is no such set.
    pub fn defines(&self, set: &Set) -> Option<bool> {
        self.set_specs.get(&*set.kernel_name()).map(|spec| *spec == set.spec(self.family))
    }

    /// Whether `set` is missing but a copy that `nft -f` made of it exists. See [`Set::kernel_name`].
    pub fn has_only_a_copy_of(&self, set: &Set) -> bool {
        self.defines(set).is_none() && self.set_specs.get(set.name) == Some(&set.spec(self.family))
    }

    /// The names of its sets, apart from those that are part of a rule.
    pub fn set_names(&self) -> impl Iterator<Item = &str> {
        self.set_specs.iter().filter(|(_, spec)| !spec.is_anonymous()).map(|(name, _)| name.as_str())
    }

    /// Whether it has no sets, and so cannot serve anything.
    pub fn has_no_sets(&self) -> bool {
        self.set_specs.is_empty()
    }

    /// The elements of a set that was passed to [`Connection::snapshot`](super::Connection::snapshot).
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
    /// Adds an element. Call [`Self::sort`] after the last.
    pub fn push(&mut self, element: &Element) {
        let (target, chain) = match &element.value {
            Value::None => (Key::default(), ""),
            Value::AddrPort(target) => (Value::target_key(*target), ""),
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

    /// Makes the elements ready to be looked up.
    pub fn sort(&mut self) {
        let key = |(start, _): &(u32, bool)| parts(&self.packed, *start)[0];
        self.index.sort_unstable_by(|one, other| key(one).cmp(key(other)));
        // A dump repeats elements if the kernel resizes the set meanwhile.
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
        Some(target) => Value::AddrPort(target),
        None if chain.is_empty() => Value::None,
        None => Value::Jump(String::from_utf8_lossy(chain).into_owned()),
    };
    let element = Element::new(Key::from_bytes(key).unwrap_or_default(), value);
    if comment.is_empty() { element } else { element.with_comment(&String::from_utf8_lossy(comment).into()) }
}
