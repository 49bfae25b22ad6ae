//! Commits transactions and lists what the kernel holds.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::io::Errno;

use super::batch::Batch;
use super::code::{self, chain, element, generation, rule, set, table};
use super::element::{decode_list, read_comment};
use super::set::Shape;
use super::snapshot::ListedTable;
use super::{
    Author, Element, ListedChain, ListedRule, Listing, Operation, Set, SetKind, Snapshot, StoredElements,
    Table, Transaction,
};
use crate::Error;
use crate::socket::Socket;
use crate::wire::{Attributes, DUMP, Header, Writer};

/// A connection to nftables. Keep it open: closing one that has committed waits for the kernel's clean-up.
pub struct Connection {
    pub(super) socket: Socket,
    /// How many transactions this connection and its siblings have committed.
    commits: Arc<AtomicU32>,
}

impl Connection {
    /// Connects. Whether nftables exists and may be used shows on first use.
    pub fn open() -> Result<Self, Error> {
        Ok(Self {
            socket: Socket::open().map_err(Error::during("open a netfilter netlink socket"))?,
            commits: Arc::default(),
        })
    }

    /// Another connection, whose commits this one does not count as [foreign](Self::foreign_generation).
    pub fn open_sibling(&self) -> Result<Self, Error> {
        Ok(Self { commits: Arc::clone(&self.commits), ..Self::open()? })
    }

    /// How a [`Monitor`](super::Monitor) recognises this connection's changes.
    pub fn author(&self) -> Author {
        Author(self.socket.port())
    }

    /// Applies all of `transaction`, or none of it.
    pub fn commit(&mut self, transaction: &Transaction) -> Result<(), Error> {
        self.submit(transaction, true)?;
        self.commits.fetch_add((!transaction.is_empty()).into(), Ordering::Relaxed);
        Ok(())
    }

    /// Whether the kernel would accept `transaction`. Nothing changes.
    pub fn check(&mut self, transaction: &Transaction) -> Result<(), Error> {
        self.submit(transaction, false)
    }

    fn submit(&mut self, transaction: &Transaction, commit: bool) -> Result<(), Error> {
        if transaction.is_empty() {
            return Ok(());
        }
        let first_sequence = self.socket.reserve_sequence(1);
        let batch = Batch::encode(transaction, first_sequence, commit);
        self.socket.reserve_sequence(batch.sequence_count());
        self.socket.send(batch.bytes()).map_err(Error::during("send an nftables transaction"))?;
        let (mut acknowledged, mut refusal) = (false, None);
        let drained = self.socket.drain(|reply| match reply.error() {
            // Later errors mostly follow from the first.
            Some(errno) => refusal = refusal.or(Some((reply.sequence, errno))),
            None => acknowledged = true,
        });
        if let Some((sequence, errno)) = refusal {
            return Err(Error { action: batch.describe(sequence), errno });
        }
        let confirmed = drained.and(if acknowledged { Ok(()) } else { Err(Errno::NOMSG) });
        confirmed.map_err(Error::during("confirm an nftables transaction"))
    }

    /// A number that changes whenever anyone else commits to any table.
    pub fn foreign_generation(&mut self) -> Result<u32, Error> {
        let mut current = 0;
        let header = Header { kind: generation::GET, ..Header::default() };
        self.socket
            .ask(header, |_| {}, |reply| current = reply.attributes().number(generation::ID).unwrap_or(0))
            .map_err(Error::during("read the nftables generation"))?;
        Ok(current.wrapping_sub(self.commits.load(Ordering::Relaxed)))
    }

    /// Whether the table exists.
    pub fn has_table(&mut self, table: &Table) -> Result<bool, Error> {
        Ok(self.table(table)?.is_some())
    }

    /// Whether the table has a chain of this name.
    pub fn has_chain(&mut self, table: &Table, name: &str) -> Result<bool, Error> {
        Ok(self.chain(table, name)?.is_some())
    }

    /// One chain, without its rules.
    pub fn chain(&mut self, table: &Table, name: &str) -> Result<Option<ListedChain>, Error> {
        let mut found = None;
        let select = |request: &mut Writer| {
            request.text(chain::NAME, name);
        };
        self.ask(table, chain::GET, 0, select, |listed| {
            found = ListedChain::decode(listed).map(|(_, chain)| chain)
        })?;
        Ok(found)
    }

    /// The chains and rules of any table; none if it does not exist.
    pub fn chains(&mut self, table: &Table) -> Result<Listing, Error> {
        let mut chains = self.chains_without_rules(table)?;
        // Chain by chain, since the kernel starts each part of a listing by walking past all the earlier rules.
        for (name, chain) in &mut chains {
            chain.rules = self.rules(table, name)?;
        }
        Ok(chains)
    }

    /// The chains of any table, with no rules.
    pub fn chains_without_rules(&mut self, table: &Table) -> Result<Listing, Error> {
        let mut chains = Listing::new();
        // The kernel lists the chains of the whole family, which may be many.
        if self.has_table(table)? {
            self.ask(table, chain::GET, DUMP, |_| {}, |listed| chains.extend(ListedChain::decode(listed)))?;
        }
        Ok(chains)
    }

    /// The rules of one chain; none if it does not exist.
    pub fn rules(&mut self, table: &Table, chain: &str) -> Result<Vec<ListedRule>, Error> {
        let mut rules = Vec::new();
        let select = |request: &mut Writer| {
            request.text(rule::CHAIN, chain);
        };
        self.ask(table, rule::GET, DUMP, select, |listed| rules.extend(ListedRule::decode(listed)))?;
        Ok(rules)
    }

    /// Visits each element of a set, without keeping any.
    pub fn elements(&mut self, table: &Table, set: &Set, visit: impl FnMut(Element)) -> Result<(), Error> {
        self.elements_of(table, &set.kernel_name(), visit)
    }

    /// Creates `set` with the elements of [its copy](Snapshot::has_only_a_copy_of), in one transaction.
    pub fn fill_from_copy(&mut self, table: &Table, set: &'static Set) -> Result<(), Error> {
        let mut transaction = Transaction::on(table, [Operation::AddSet(set)]);
        self.elements_of(table, set.name, |element| {
            transaction.push(table, Operation::AddElement(set, element))
        })?;
        self.commit(&transaction)
    }

    fn elements_of(
        &mut self,
        table: &Table,
        name: &str,
        mut visit: impl FnMut(Element),
    ) -> Result<(), Error> {
        let select = |request: &mut Writer| {
            request.text(set::NAME, name);
        };
        self.ask(table, element::GET, DUMP, select, |listed| decode_list(listed).for_each(&mut visit))
    }

    /// All of a table, if it exists, with the elements of those of `sets` that packets do not fill.
    pub fn snapshot(&mut self, table: &Table, sets: &[&'static Set]) -> Result<Option<Snapshot>, Error> {
        let Some(listed) = self.table(table)? else { return Ok(None) };
        let mut snapshot = Snapshot::new(table.family, listed, self.chains(table)?);
        self.ask(
            table,
            set::GET,
            DUMP,
            |_| {},
            |listed| {
                let Some(name) = listed.text(set::NAME) else { return };
                snapshot.shapes.insert(name.to_owned(), Shape::decode(listed));
            },
        )?;
        for set in sets.iter().filter(|set| set.kind != SetKind::Recent) {
            let mut stored = StoredElements::default();
            self.elements(table, set, |element| stored.push(&element))?;
            stored.sort();
            snapshot.elements.insert(set.name, stored);
        }
        Ok(Some(snapshot))
    }

    fn table(&mut self, table: &Table) -> Result<Option<ListedTable>, Error> {
        let mut found = None;
        self.ask(
            table,
            table::GET,
            0,
            |_| {},
            |listed| {
                let comment = listed.raw(table::USER_DATA).and_then(read_comment).map(str::to_owned);
                found = Some(ListedTable { comment, flags: listed.number(table::FLAGS).unwrap_or(0) });
            },
        )?;
        Ok(found)
    }

    /// Visits the objects of one table. What does not exist has none.
    fn ask(
        &mut self,
        table: &Table,
        kind: u16,
        flags: u16,
        select: impl FnOnce(&mut Writer),
        mut visit: impl FnMut(Attributes<'_>),
    ) -> Result<(), Error> {
        let header = Header { kind, flags, family: table.family_number(), ..Header::default() };
        let outcome = self.socket.ask(
            header,
            |request| select(request.text(code::TABLE, &table.name)),
            |reply| {
                // Some dumps cover every table, whichever is asked for.
                if reply.family() == header.family
                    && reply.attributes().text(code::TABLE) == Some(&table.name)
                {
                    visit(reply.attributes());
                }
            },
        );
        match outcome {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(errno) => Err(Error { action: format!("list nftables table {table}"), errno }),
        }
    }
}
