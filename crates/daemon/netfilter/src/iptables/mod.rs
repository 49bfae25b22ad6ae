//! iptables' tables, on either back end, read and edited without the `iptables` program.
//!
//! Rules are written as iptables' own extensions, which every release of it can print. Those of others are
//! understood only as far as their verdict and comment, and are never written again in another form.

pub mod legacy;
mod nft;
mod rule;

use std::collections::BTreeMap;
use std::fmt;

pub use rule::{Extension, Match, Rule, Target};

use crate::nft::{ChainKind, Connection, Hook, HookPoint, Verdict};
use crate::{Error, Family};

/// Where in the kernel iptables keeps its rules. Packets pass through both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BackEnd {
    /// In nftables.
    Nft,
    /// In x_tables, which sends no events.
    Legacy,
}

impl BackEnd {
    /// Both back ends.
    pub const ALL: [Self; 2] = [Self::Nft, Self::Legacy];
}

/// One of iptables' tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum TableName {
    Nat,
    Filter,
    Mangle,
}

impl TableName {
    /// The tables in which Kubernetes has chains.
    pub const ALL: [Self; 3] = [Self::Nat, Self::Filter, Self::Mangle];

    /// The name as iptables spells it.
    pub fn text(self) -> &'static str {
        match self {
            Self::Nat => "nat",
            Self::Filter => "filter",
            Self::Mangle => "mangle",
        }
    }

    /// The built-in chains to which rules can be added, with the hooks that iptables gives them.
    fn built_in_chains(self) -> Vec<(&'static str, Hook)> {
        use HookPoint::{Forward, Input, Output, Postrouting, Prerouting};
        let (kind, hooks): (_, &[_]) = match self {
            Self::Nat => (ChainKind::Nat, &[(Prerouting, -100), (Output, -100), (Postrouting, 100)]),
            Self::Filter => (ChainKind::Filter, &[(Input, 0), (Forward, 0), (Output, 0)]),
            Self::Mangle => return Vec::new(),
        };
        let chain = |&(point, priority)| (BUILT_IN[point as usize], Hook { kind, point, priority });
        hooks.iter().map(chain).collect()
    }
}

/// The names of the built-in chains, by the number of their hook.
pub const BUILT_IN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

/// Which table, of which family, on which back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct TableId {
    pub back_end: BackEnd,
    pub family: Family,
    pub name: TableName,
}

impl fmt::Display for TableId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let back_end = if self.back_end == BackEnd::Nft { "nft" } else { "legacy" };
        write!(f, "the {} table of {}tables-{back_end}", self.name.text(), self.family)
    }
}

/// The chains of a table, by name.
pub type Chains = BTreeMap<String, Chain>;

/// A chain with its rules.
#[derive(Clone, Debug, Default)]
pub struct Chain {
    /// Whether its policy is `DROP`.
    pub drops_by_default: bool,
    /// Its rules, in order. Those that were read may be removed, but must keep their order.
    pub rules: Vec<Entry>,
}

/// A rule that the kernel holds, or one that is to be added.
#[derive(Clone, Debug)]
pub struct Entry {
    /// What it does with a packet that it matches.
    pub verdict: Verdict,
    /// The text of its `comment` match.
    pub comment: Option<Box<str>>,
    origin: Origin,
}

#[derive(Clone, Debug)]
enum Origin {
    /// `id` is its handle in nftables, and its index in a legacy table.
    Listed {
        id: u64,
        fingerprint: u64,
    },
    New(Rule),
}

impl From<Rule> for Entry {
    fn from(rule: Rule) -> Self {
        Self { verdict: rule.verdict(), comment: rule.comment().map(Into::into), origin: Origin::New(rule) }
    }
}

impl Entry {
    /// Whether this rule of `table` is `rule`.
    pub fn is(&self, table: TableId, rule: &Rule) -> bool {
        let fingerprint = match &self.origin {
            Origin::New(own) => return own == rule,
            Origin::Listed { fingerprint, .. } => *fingerprint,
        };
        self.verdict == rule.verdict()
            && match table.back_end {
                BackEnd::Nft => nft::has_fingerprint(table.family, rule, fingerprint),
                BackEnd::Legacy => legacy::fingerprint(table.family, rule) == fingerprint,
            }
    }

    /// Whether it is `jump`, as it comes back from a file made with `nft list ruleset`. iptables may not be able to
    /// read that, and then refuses the whole table.
    pub fn is_reloaded(&self, table: TableId, jump: &Rule) -> bool {
        table.back_end == BackEnd::Nft
            && self.fingerprint().is_some_and(|it| nft::is_reloaded_jump(table.family, jump, it))
    }

    /// Changes with nearly any change to a rule that was read.
    pub fn fingerprint(&self) -> Option<u64> {
        if let Origin::Listed { fingerprint, .. } = self.origin { Some(fingerprint) } else { None }
    }

    fn id(&self) -> Option<u64> {
        if let Origin::Listed { id, .. } = self.origin { Some(id) } else { None }
    }
}

/// Which rules each chain has, to tell what an edit changed. A new rule has no id.
type Outline = BTreeMap<String, Vec<Option<u64>>>;

fn outline(chains: &Chains) -> Outline {
    let ids = |chain: &Chain| chain.rules.iter().map(Entry::id).collect();
    chains.iter().map(|(name, chain)| (name.clone(), ids(chain))).collect()
}

impl TableId {
    /// All its chains. One that does not exist reads as its built-in chains, and is not created.
    pub fn read(self, connection: &mut Connection) -> Result<Chains, Error> {
        let chains = match self.back_end {
            BackEnd::Nft => nft::read(connection, self)?,
            BackEnd::Legacy => legacy::read(self)?,
        };
        Ok(self.with_built_in(chains))
    }

    /// The rules of one chain; none if it does not exist.
    pub fn read_chain(self, connection: &mut Connection, name: &str) -> Result<Vec<Entry>, Error> {
        match self.back_end {
            BackEnd::Nft => nft::read_chain(connection, self, name),
            BackEnd::Legacy => Ok(legacy::read(self)?.remove(name).unwrap_or_default().rules),
        }
    }

    /// Whether anyone has put a rule, a chain or a policy in it.
    pub fn is_in_use(self, connection: &mut Connection) -> Result<bool, Error> {
        match self.back_end {
            BackEnd::Nft => nft::is_in_use(connection, self),
            BackEnd::Legacy => legacy::is_in_use(self),
        }
    }

    /// Has `change` edit the chains, and writes what it changed. Returns its result, and whether there was any.
    ///
    /// Packets see all of the edit or none. `change` may be called twice.
    pub fn edit<T>(
        self,
        connection: &mut Connection,
        change: impl Fn(&mut Chains) -> T,
    ) -> Result<(T, bool), Error> {
        let mut chains = self.read(connection)?;
        let before = outline(&chains);
        let result = change(&mut chains);
        if outline(&chains) == before {
            return Ok((result, false));
        }
        match self.back_end {
            BackEnd::Nft => nft::write(connection, self, &before, &chains).map(|()| (result, true)),
            BackEnd::Legacy => {
                drop(chains);
                Ok(legacy::edit(self, change)?.map_or((result, false), |result| (result, true)))
            }
        }
    }

    /// Deletes the table if nothing is in it. The legacy back end cannot.
    pub fn delete_if_unused(self, connection: &mut Connection) -> Result<(), Error> {
        if self.back_end == BackEnd::Nft { nft::delete_if_unused(connection, self) } else { Ok(()) }
    }

    fn with_built_in(self, mut chains: Chains) -> Chains {
        for (name, _) in self.name.built_in_chains() {
            chains.entry(name.to_owned()).or_default();
        }
        chains
    }
}
