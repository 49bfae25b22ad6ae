//! A transaction as a printable value.

use std::fmt::{self, Display, Formatter};

use super::{Element, Key, Rule, Set, Table};

/// A netfilter hook: a place on a packet's path through the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum HookPoint {
    Prerouting = 0,
    Input = 1,
    Forward = 2,
    Output = 3,
    Postrouting = 4,
}

/// The `type` of a base chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChainKind {
    /// `filter`: sees every packet.
    Filter,
    /// `nat`: sees the first packet of each connection, unless an earlier chain has translated it.
    Nat,
}

impl ChainKind {
    pub(super) fn name(self) -> &'static str {
        if self == Self::Nat { "nat" } else { "filter" }
    }
}

/// The `type`, `hook` and `priority` of a base chain. Its policy is always `accept`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hook {
    /// The chain's type.
    pub kind: ChainKind,
    /// Where in a packet's path the chain runs.
    pub point: HookPoint,
    /// Lower runs earlier.
    pub priority: i32,
}

/// A chain with all its rules.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    /// Its name in the table.
    pub name: String,
    /// `None` for a regular chain, which packets reach only by `jump` or `goto`.
    pub hook: Option<Hook>,
    /// Its rules, in order.
    pub rules: Vec<Rule>,
}

/// One step of a [`Transaction`], equivalent to one or more `nft` commands. Steps run in the order of these
/// variants.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Deletes the table, if it exists, and all that is in it.
    DeleteTable,
    /// Creates the table with this comment, which may be empty, if it does not exist.
    AddTable(&'static str),
    /// Deletes an element, which must exist.
    DeleteElement(&'static Set, Key),
    /// Deletes an element of a [`SetKind::Dynamic`](super::SetKind::Dynamic) set if it has not expired yet, like
    /// `destroy element`.
    DestroyElement(&'static Set, Key),
    /// Deletes the rule with this handle from the chain.
    DeleteRule(String, u64),
    /// Deletes all the rules of a chain.
    FlushChain(String),
    /// Deletes a base chain early in the transaction, so that the same transaction can recreate it with another
    /// hook.
    DeleteBaseChain(String),
    /// Creates a set, if it does not exist.
    AddSet(&'static Set),
    /// Creates a chain if it does not exist. An existing chain keeps its rules and its policy.
    AddChain(String, Option<Hook>),
    /// Creates a chain, or replaces the rules of one that has the same hook.
    WriteChain(Chain),
    /// Adds a rule before the one with this handle, or else at the end.
    #[allow(missing_docs)]
    InsertRule { chain: String, before: Option<u64>, rule: Rule },
    /// Adds an element. If the key exists, the value must be the same.
    AddElement(&'static Set, Element),
    /// Deletes a set, to which no remaining rule may refer.
    DeleteSet(String),
    /// Flushes and deletes a chain. No remaining rule or element may jump to it.
    DeleteChain(String),
    /// Deletes these chains and the table, or fails with `EBUSY` if anything else is in it.
    DeleteEmptyTable(Vec<String>),
}

impl Operation {
    /// The sort key of the step. Including the set's name groups its elements, so that they can share a message.
    fn order(&self) -> (u8, &'static str) {
        match self {
            Self::DeleteTable => (0, ""),
            Self::AddTable(_) => (1, ""),
            Self::DeleteElement(set, _) => (2, set.name),
            Self::DestroyElement(set, _) => (3, set.name),
            Self::DeleteRule(..) | Self::FlushChain(_) => (4, ""),
            Self::DeleteBaseChain(_) => (5, ""),
            Self::AddSet(_) | Self::AddChain(..) => (6, ""),
            Self::WriteChain(_) => (7, ""),
            Self::InsertRule { .. } => (8, ""),
            Self::AddElement(set, _) => (9, set.name),
            Self::DeleteSet(_) | Self::DeleteChain(_) => (10, ""),
            Self::DeleteEmptyTable(_) => (11, ""),
        }
    }

    /// Roughly how many bytes the step takes to send, which is also a measure of its time in the kernel.
    fn size(&self) -> usize {
        match self {
            Self::AddElement(_, element) => element.encoded_len(),
            Self::DeleteElement(_, key) => 12 + key.bytes().len(),
            Self::DestroyElement(_, key) => 36 + 2 * key.bytes().len(),
            Self::WriteChain(chain) => {
                200 + chain.rules.iter().map(|rule| 150 + 150 * rule.0.len()).sum::<usize>()
            }
            _ => 200,
        }
    }

    /// The text of the first pass over a run of chains. They may jump to each other, so all are created before any
    /// gets rules, and all are flushed before any is deleted.
    fn preparation(&self, table: &Table) -> Option<String> {
        match self {
            Self::WriteChain(Chain { name, hook, .. }) => {
                Some(declaration(table, name, *hook, " policy accept;"))
            }
            Self::DeleteChain(name) => Some(format!("flush chain {table} {name}")),
            _ => None,
        }
    }

    pub(super) fn lines(&self, table: &Table) -> Vec<String> {
        let family = table.family;
        let add = |set: &Set, element: String| format!("add element {table} {} {{ {element} }}", set.name);
        let delete = |set: &Set, key: &Key| {
            format!("delete element {table} {} {{ {} }}", set.name, key.text(family, set))
        };
        match self {
            Self::DeleteTable => vec![format!("add table {table}"), format!("delete table {table}")],
            Self::AddTable("") => vec![format!("add table {table}")],
            Self::AddTable(comment) => vec![format!("add table {table} {{ comment \"{comment}\"; }}")],
            Self::DeleteElement(set, key) => vec![delete(set, key)],
            Self::DestroyElement(set, key) => vec![add(set, key.text(family, set)), delete(set, key)],
            Self::DeleteRule(chain, handle) => vec![format!("delete rule {table} {chain} handle {handle}")],
            Self::DeleteBaseChain(chain) | Self::DeleteChain(chain) => {
                vec![format!("delete chain {table} {chain}")]
            }
            Self::AddSet(set) => {
                vec![format!("add {} {table} {} {{ {} }}", set.keyword(), set.name, set.definition(family))]
            }
            Self::WriteChain(Chain { name, rules, .. }) => {
                let rules = rules.iter().map(|rule| format!("add rule {table} {name} {}", rule.text(family)));
                std::iter::once(format!("flush chain {table} {name}")).chain(rules).collect()
            }
            Self::AddElement(set, element) => vec![add(set, element.text(family, set))],
            Self::DeleteSet(set) => vec![format!("delete set {table} {set}")],
            Self::FlushChain(chain) => vec![format!("flush chain {table} {chain}")],
            Self::AddChain(chain, hook) => vec![declaration(table, chain, *hook, "")],
            Self::InsertRule { chain, before: None, rule } => {
                vec![format!("add rule {table} {chain} {}", rule.text(family))]
            }
            Self::InsertRule { chain, before: Some(handle), rule } => {
                vec![format!("insert rule {table} {chain} handle {handle} {}", rule.text(family))]
            }
            Self::DeleteEmptyTable(chains) => {
                let chains = chains.iter().map(|chain| format!("delete chain {table} {chain}"));
                chains.chain([format!("delete table {table}")]).collect()
            }
        }
    }
}

fn declaration(table: &Table, chain: &str, hook: Option<Hook>, policy: &str) -> String {
    let hook = hook.map(|Hook { kind, point, priority }| {
        let point = format!("{point:?}").to_lowercase();
        format!(" {{ type {} hook {point} priority {priority};{policy} }}", kind.name())
    });
    format!("add chain {table} {chain}{}", hook.unwrap_or_default())
}

/// Changes that the kernel makes all at once or not at all.
///
/// Steps may be pushed in any order. They are sorted so that an old object is deleted before its replacement is
/// added, and an object is created before anything refers to it.
#[derive(Clone, Debug, Default)]
pub struct Transaction {
    tables: Vec<(Table, Vec<Operation>)>,
    size: usize,
}

impl Transaction {
    /// A transaction on one table.
    pub fn on(table: &Table, operations: impl IntoIterator<Item = Operation>) -> Self {
        let mut transaction = Self::default();
        operations.into_iter().for_each(|operation| transaction.push(table, operation));
        transaction
    }

    /// Adds a step.
    pub fn push(&mut self, table: &Table, operation: Operation) {
        self.size += operation.size();
        match self.tables.iter_mut().find(|(known, _)| known == table) {
            Some((_, operations)) => operations.push(operation),
            None => self.tables.push((table.clone(), vec![operation])),
        }
    }

    /// Adds all the steps of another.
    pub fn append(&mut self, other: Self) {
        for (table, mut operations) in other.tables {
            match self.tables.iter_mut().find(|(known, _)| *known == table) {
                Some((_, known)) => known.append(&mut operations),
                None => self.tables.push((table, operations)),
            }
        }
        self.size += other.size;
    }

    /// The number of steps.
    pub fn len(&self) -> usize {
        self.tables.iter().map(|(_, operations)| operations.len()).sum()
    }

    /// Whether it changes nothing.
    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    /// Roughly how many bytes the transaction takes to send.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Each table with its steps, in the order in which they run.
    pub fn steps(&self) -> impl Iterator<Item = (&Table, Vec<&Operation>)> {
        self.tables.iter().map(|(table, operations)| {
            let mut steps: Vec<_> = operations.iter().collect();
            // A verdict map may refer to a chain, so delete sets before chains.
            steps.sort_by_key(|step| (step.order(), matches!(step, Operation::DeleteChain(_))));
            (table, steps)
        })
    }
}

/// Splits ordered steps into runs of one kind and, for elements, one set.
pub(super) fn runs<'a, 'b>(steps: &'a [&'b Operation]) -> impl Iterator<Item = &'a [&'b Operation]> {
    steps.chunk_by(|one, next| one.order() == next.order())
}

impl Display for Transaction {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (table, steps) in self.steps() {
            for run in runs(&steps) {
                let preparations = run.iter().filter_map(|step| step.preparation(table));
                for line in preparations.chain(run.iter().flat_map(|step| step.lines(table))) {
                    writeln!(f, "{line}")?;
                }
            }
        }
        Ok(())
    }
}
