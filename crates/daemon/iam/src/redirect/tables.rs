//! Reconciles a whole nftables table. The agent's tables hold no state, so one that differs is simply replaced.

use netfilter::nft::{Chain, Connection, Operation, Table, Transaction};

/// A table as it should be.
pub struct DesiredTable {
    pub table: Table,
    /// The table's comment, which names the format version.
    pub comment: &'static str,
    /// Empty if the table should not exist.
    pub chains: Vec<Chain>,
}

impl DesiredTable {
    pub fn absent(table: Table) -> Self {
        Self { table, comment: "", chains: Vec::new() }
    }

    /// The transaction that replaces the table atomically.
    pub fn transaction(self) -> Transaction {
        let create = (!self.chains.is_empty()).then_some(Operation::AddTable(self.comment));
        let steps = [Operation::DeleteTable].into_iter().chain(create);
        Transaction::on(&self.table, steps.chain(self.chains.into_iter().map(Operation::WriteChain)))
    }

    /// Installs the table unless the kernel has exactly this already, and returns whether it changed anything.
    pub fn reconcile(self, connection: &mut Connection) -> Result<bool, netfilter::Error> {
        let is_intact = connection.snapshot(&self.table, &[])?.map_or(self.chains.is_empty(), |found| {
            let is_installed = |chain: &Chain| {
                found.chains.get(&chain.name).is_some_and(|it| it.equals(self.table.family, chain))
            };
            found.comment() == Some(self.comment)
                && !found.is_dormant()
                && found.chains.len() == self.chains.len()
                && self.chains.iter().all(is_installed)
        });
        if is_intact { Ok(false) } else { connection.commit(&self.transaction()).map(|()| true) }
    }
}
