//! The names of iptables' tables and built-in chains.

use std::fmt;

use crate::Family;
use crate::nft::{ChainKind, Hook, HookPoint};

/// Where in the kernel iptables keeps its rules. Packets pass through both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BackEnd {
    /// iptables-nft, which keeps them in nftables.
    Nft,
    /// iptables-legacy, which keeps them in x_tables and sends no events.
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
    pub(super) fn built_in_chains(self) -> Vec<(&'static str, Hook)> {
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
