//! Table names.

use std::borrow::Cow;
use std::fmt;

use super::code::BRIDGE;
use crate::Family;

/// The name of a table.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Table {
    /// The IP version of the packets that the table sees.
    pub family: Family,
    /// Its name within the family.
    pub name: Cow<'static, str>,
    pub(super) is_for_bridges: bool,
}

impl Table {
    /// Names a table, which need not exist.
    pub const fn new(family: Family, name: &'static str) -> Self {
        Self { family, name: Cow::Borrowed(name), is_for_bridges: false }
    }

    /// Names a table of the family `bridge`. Each of its rules must start with [`Statement::MetaProtocol`](super::Statement::MetaProtocol).
    pub const fn for_bridges(family: Family, name: &'static str) -> Self {
        Self { family, name: Cow::Borrowed(name), is_for_bridges: true }
    }

    pub(super) fn family_number(&self) -> u8 {
        if self.is_for_bridges { BRIDGE } else { self.family.number() }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_for_bridges {
            true => write!(f, "bridge {}", self.name),
            false => write!(f, "{} {}", self.family, self.name),
        }
    }
}
