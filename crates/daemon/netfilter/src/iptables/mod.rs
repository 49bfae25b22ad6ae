//! iptables' tables, on either back end, read and edited without the `iptables` program.
//!
//! Rules are written with iptables' own extensions, so that every release of iptables can print them. Of other
//! programs' rules only the verdict and the comment are decoded, and they are never rewritten in another form.

mod chain;
pub mod legacy;
mod nft;
mod rule;
mod table;

pub use chain::{Chain, Chains, Entry};
pub use rule::{Match, Rule, Target};
pub use table::{BUILT_IN, BackEnd, TableId, TableName};

use crate::Error;
use crate::nft::Connection;
use chain::{Origin, rule_ids};

impl Entry {
    /// Whether this entry of `table` is the same as `rule`.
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

    /// Whether this entry is what `jump` becomes after `nft list ruleset` and `nft -f`. iptables may be unable to
    /// read such a rule, and then refuses the whole table.
    pub fn is_reloaded(&self, table: TableId, jump: &Rule) -> bool {
        table.back_end == BackEnd::Nft
            && self.fingerprint().is_some_and(|it| nft::is_reloaded_jump(table.family, jump, it))
    }
}

impl TableId {
    /// Reads all chains. A table that does not exist reads as empty built-in chains, and is not created.
    pub fn read(self, connection: &mut Connection) -> Result<Chains, Error> {
        let mut chains = match self.back_end {
            BackEnd::Nft => nft::read(connection, self)?,
            BackEnd::Legacy => legacy::read(self)?,
        };
        for (name, _) in self.name.built_in_chains() {
            chains.entry(name.to_owned()).or_default();
        }
        Ok(chains)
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

    /// Lets `change` edit the chains, and writes the difference. Returns the result of `change`, and whether
    /// anything was written.
    ///
    /// Packets see all of the edit or none. `change` may be called twice.
    pub fn edit<T>(
        self,
        connection: &mut Connection,
        change: impl Fn(&mut Chains) -> T,
    ) -> Result<(T, bool), Error> {
        let mut chains = self.read(connection)?;
        let before = rule_ids(&chains);
        let result = change(&mut chains);
        if rule_ids(&chains) == before {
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

    /// Deletes the table if it is empty. Legacy tables cannot be deleted, and stay.
    pub fn delete_if_unused(self, connection: &mut Connection) -> Result<(), Error> {
        if self.back_end == BackEnd::Nft { nft::delete_if_unused(connection, self) } else { Ok(()) }
    }
}
