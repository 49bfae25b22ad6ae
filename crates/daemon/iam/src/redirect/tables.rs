//! An nftables table that holds no state, and so is replaced whole whenever it differs.

use netfilter::nft::{Chain, Connection, Operation, Table, Transaction};

/// A table as it should be.
pub struct Wanted {
    pub table: Table,
    /// It names the format.
    pub comment: &'static str,
    /// With none, the table should not exist.
    pub chains: Vec<Chain>,
}

impl Wanted {
    pub fn absent(table: Table) -> Self {
        Self { table, comment: "", chains: Vec::new() }
    }

    /// Replaces the table at one stroke.
    pub fn transaction(self) -> Transaction {
        let create = (!self.chains.is_empty()).then_some(Operation::AddTable(self.comment));
        let steps = [Operation::DeleteTable].into_iter().chain(create);
        Transaction::on(&self.table, steps.chain(self.chains.into_iter().map(Operation::WriteChain)))
    }

    /// Makes the kernel hold exactly this, and says whether it had to change anything.
    pub fn reconcile(self, connection: &mut Connection) -> Result<bool, netfilter::Error> {
        let is_intact = connection.snapshot(&self.table, &[])?.map_or(self.chains.is_empty(), |found| {
            let holds = |chain: &Chain| {
                found.chains.get(&chain.name).is_some_and(|it| it.equals(self.table.family, chain))
            };
            found.comment() == Some(self.comment)
                && !found.is_dormant()
                && found.chains.len() == self.chains.len()
                && self.chains.iter().all(holds)
        });
        if is_intact { Ok(false) } else { connection.commit(&self.transaction()).map(|()| true) }
    }
}
