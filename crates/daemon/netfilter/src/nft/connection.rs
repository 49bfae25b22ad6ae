//! Commits transactions and lists what the kernel holds.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use ipnet::IpNet;
use rustix::io::Errno;

use super::batch::Batch;
use super::code::{self, chain, element, generation, rule, set, table};
use super::element::{decode_counters, decode_list, encode_key};
use super::expression::matched_network;
use super::set::SetSpec;
use super::snapshot::ListedTable;
use super::{
    Counter, Element, HookPoint, Key, ListedChain, ListedRule, Listing, Operation, Set, Snapshot,
    StoredElements, Table, Transaction,
};
use crate::{Error, Family};
use netlink::Socket;
use netlink::wire::{Attributes, DUMP, Header, Message, Writer};

/// The netlink port id of a [`Connection`], which identifies its changes in events.
#[derive(Clone, Copy, Debug)]
pub struct PortId(pub(super) u32);

/// A base chain in any table.
pub(crate) struct BaseChain {
    /// The `NFPROTO_*` number of the table's family.
    pub family: u8,
    pub table: String,
    pub name: String,
    pub listed: ListedChain,
}

/// A connection to nftables. Keep it open: closing one that has committed waits for the kernel's clean-up.
pub struct Connection {
    socket: Socket,
    /// How many transactions this connection and its siblings have committed.
    commits: Arc<AtomicU32>,
}

impl Connection {
    /// Opens the socket. A missing nftables or a lack of privilege is only reported by the first request.
    pub fn open() -> Result<Self, Error> {
        Ok(Self {
            socket: Socket::netfilter().map_err(Error::during("open a netfilter netlink socket"))?,
            commits: Arc::default(),
        })
    }

    /// Opens a sibling connection, whose commits [`Self::foreign_generation`] does not count either.
    pub fn open_sibling(&self) -> Result<Self, Error> {
        Ok(Self { commits: Arc::clone(&self.commits), ..Self::open()? })
    }

    /// The id by which a [`Monitor`](super::Monitor) ignores this connection's changes.
    pub fn author(&self) -> PortId {
        PortId(self.socket.port())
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
            // Report the first error, since later ones are usually its consequences.
            Some(errno) => refusal = refusal.or(Some((reply.sequence, errno))),
            None => acknowledged = true,
        });
        if let Some((sequence, errno)) = refusal {
            return Err(Error { action: batch.describe(sequence), errno });
        }
        let confirmed = drained.and(if acknowledged { Ok(()) } else { Err(Errno::NOMSG) });
        confirmed.map_err(Error::during("confirm an nftables transaction"))
    }

    /// The ruleset's generation, less the commits of this connection and its siblings. It changes whenever anyone
    /// else commits to any table.
    pub fn foreign_generation(&mut self) -> Result<u32, Error> {
        let mut current = 0;
        let read = |reply: &Message<'_>| current = reply.attributes().number(generation::ID).unwrap_or(0);
        let outcome = self.socket.request(Header::new(generation::GET, 0, &[0; 4]), |_| {}, read);
        outcome.map_err(Error::during("read the nftables generation"))?;
        Ok(current.wrapping_sub(self.commits.load(Ordering::Relaxed)))
    }

    /// Whether the table exists.
    pub fn has_table(&mut self, table: &Table) -> Result<bool, Error> {
        Ok(self.table(table)?.is_some())
    }

    /// The number that tells the table from any earlier or later one of its name.
    pub fn table_handle(&mut self, table: &Table) -> Result<Option<u64>, Error> {
        let mut handle = None;
        self.get(table, (table::GET, 0), None, |listed| handle = listed.array(table::HANDLE))?;
        Ok(handle.map(u64::from_be_bytes))
    }

    /// Whether the table has a chain of this name.
    pub fn has_chain(&mut self, table: &Table, name: &str) -> Result<bool, Error> {
        Ok(self.chain(table, name)?.is_some())
    }

    /// One chain, without its rules.
    pub fn chain(&mut self, table: &Table, name: &str) -> Result<Option<ListedChain>, Error> {
        let mut found = None;
        self.get(table, (chain::GET, 0), Some((chain::NAME, name)), |listed| {
            found = ListedChain::decode(listed).map(|(_, chain)| chain)
        })?;
        Ok(found)
    }

    /// The chains and rules of any table; none if it does not exist.
    pub(crate) fn chains(&mut self, table: &Table) -> Result<Listing, Error> {
        let mut chains = self.chains_without_rules(table)?;
        // List each chain separately: the kernel starts each part of a dump by walking past all earlier rules, so
        // one large dump takes quadratic time.
        for (name, chain) in &mut chains {
            chain.rules = self.rules(table, name)?;
        }
        Ok(chains)
    }

    /// The chains of any table, with no rules.
    pub(crate) fn chains_without_rules(&mut self, table: &Table) -> Result<Listing, Error> {
        let mut chains = Listing::new();
        // The kernel dumps the chains of the whole family, which may be many, so skip that if the table does not
        // exist.
        if self.has_table(table)? {
            self.get(table, (chain::GET, DUMP), None, |listed| chains.extend(ListedChain::decode(listed)))?;
        }
        Ok(chains)
    }

    /// The rules of one chain; none if it does not exist.
    pub fn rules(&mut self, table: &Table, chain: &str) -> Result<Vec<ListedRule>, Error> {
        let mut rules = Vec::new();
        let select = Some((rule::CHAIN, chain));
        self.get(table, (rule::GET, DUMP), select, |listed| rules.extend(ListedRule::decode(listed)))?;
        Ok(rules)
    }

    /// Visits each element of a set, without keeping any.
    pub fn elements(&mut self, table: &Table, set: &Set, visit: impl FnMut(Element)) -> Result<(), Error> {
        self.elements_of(table, &set.kernel_name(), visit)
    }

    /// Visits the counters in a set. A listing may miss or repeat some while packets add others.
    pub fn counters(
        &mut self,
        table: &Table,
        set: &Set,
        mut visit: impl FnMut(Counter),
    ) -> Result<(), Error> {
        let read = |listed: Attributes<'_>| decode_counters(listed).for_each(&mut visit);
        self.get(table, (element::GET, DUMP), Some((set::NAME, &set.kernel_name())), read)
    }

    /// The counter of the element that has this key.
    pub fn counter(&mut self, table: &Table, set: &Set, key: &Key) -> Result<Option<Counter>, Error> {
        let mut found = None;
        self.get_by_keys(table, set, [*key], |listed| found = decode_counters(listed).next())?;
        Ok(found)
    }

    /// The element of a set that has this key. Unlike a listing, this takes no longer in a large set.
    pub fn element(&mut self, table: &Table, set: &Set, key: &Key) -> Result<Option<Element>, Error> {
        Ok(self.elements_until_missing(table, set, [*key])?.pop())
    }

    /// The elements with these keys, up to the first that is missing. The answers must fit in the socket's buffer, so
    /// ask for a few dozen at most.
    pub fn elements_until_missing(
        &mut self,
        table: &Table,
        set: &Set,
        keys: impl IntoIterator<Item = Key>,
    ) -> Result<Vec<Element>, Error> {
        let mut found = Vec::new();
        self.get_by_keys(table, set, keys, |listed| found.extend(decode_list(listed)))?;
        Ok(found)
    }

    fn get_by_keys(
        &mut self,
        table: &Table,
        set: &Set,
        keys: impl IntoIterator<Item = Key>,
        mut visit: impl FnMut(Attributes<'_>),
    ) -> Result<(), Error> {
        let fixed = [table.family_number(), 0, 0, 0];
        let write = |request: &mut Writer| {
            request.text(code::TABLE, &table.name).text(set::NAME, &set.kernel_name());
            request.nested(element::LIST, |list| {
                keys.into_iter().for_each(|key| encode_key(&key, list, |_| {}))
            });
        };
        let read = |reply: &Message<'_>| visit(reply.attributes());
        match self.socket.request(Header::new(element::GET, 0, &fixed), write, read) {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(errno) => Err(Error { action: format!("read an element of {table} {}", set.name), errno }),
        }
    }

    /// How many elements a set has. Older kernels do not tell, and none tells of an empty set.
    pub fn element_count(&mut self, table: &Table, set: &Set) -> Result<Option<usize>, Error> {
        let mut count = None;
        let read = |listed: Attributes<'_>| count = listed.number(set::COUNT);
        self.get(table, (set::GET, 0), Some((set::NAME, &set.kernel_name())), read)?;
        Ok(count.map(|count| count as usize))
    }

    /// The network that each rule of a chain matches first, for a chain whose rules all start with
    /// [`Statement::AddrIn`](super::Statement::AddrIn).
    pub fn matched_networks(&mut self, table: &Table, chain: &str) -> Result<Vec<IpNet>, Error> {
        let mut networks = Vec::new();
        self.get(table, (rule::GET, DUMP), Some((rule::CHAIN, chain)), |listed| {
            networks.extend(matched_network(table.family, listed.nested(rule::EXPRESSIONS)));
        })?;
        Ok(networks)
    }

    /// Whether the table has a set of this name that is not part of a rule.
    pub fn has_named_set(&mut self, table: &Table, name: &str) -> Result<bool, Error> {
        let mut exists = false;
        let read = |listed: Attributes<'_>| exists = !SetSpec::decode(listed).is_anonymous();
        self.get(table, (set::GET, 0), Some((set::NAME, name)), read)?;
        Ok(exists)
    }

    /// The names of a table's chains.
    pub fn chain_names(&mut self, table: &Table) -> Result<Vec<String>, Error> {
        Ok(self.chains_without_rules(table)?.into_keys().collect())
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
        let select = Some((set::NAME, name));
        self.get(table, (element::GET, DUMP), select, |listed| decode_list(listed).for_each(&mut visit))
    }

    /// Reads a table, if it exists, with the elements of `sets`. The elements of dynamic sets are left out.
    pub fn snapshot(&mut self, table: &Table, sets: &[&'static Set]) -> Result<Option<Snapshot>, Error> {
        let Some(listed) = self.table(table)? else { return Ok(None) };
        let mut snapshot = Snapshot::new(table.family, listed, self.chains(table)?);
        self.get(table, (set::GET, DUMP), None, |listed| {
            snapshot
                .set_specs
                .extend(listed.text(set::NAME).map(|it| (it.to_owned(), SetSpec::decode(listed))));
        })?;
        for set in sets.iter().filter(|set| !set.kind.is_dynamic()) {
            *snapshot.elements(set) = self.stored_elements(table, set)?;
        }
        Ok(Some(snapshot))
    }

    /// Lists a set. The time grows with the square of its size, since the kernel sends 32 KiB at a time and walks the
    /// set from the start for each part.
    pub fn stored_elements(&mut self, table: &Table, set: &Set) -> Result<StoredElements, Error> {
        let mut stored = StoredElements::default();
        self.elements(table, set, |element| stored.push(&element))?;
        stored.sort();
        Ok(stored)
    }

    fn table(&mut self, table: &Table) -> Result<Option<ListedTable>, Error> {
        let mut found = None;
        self.get(table, (table::GET, 0), None, |listed| found = Some(ListedTable::decode(listed)))?;
        Ok(found)
    }

    /// Every base chain that sees this family's packets at `point`, in tables that are neither dormant nor `skipped`.
    pub(crate) fn base_chains(
        &mut self,
        family: Family,
        point: HookPoint,
        skipped: &[&str],
    ) -> Result<Vec<BaseChain>, Error> {
        let mut chains = Vec::new();
        for family in [family.number(), code::INET] {
            let table_of = |listed: Attributes<'_>| listed.text(code::TABLE).unwrap_or_default().to_owned();
            let mut skipped: HashSet<_> = skipped.iter().map(ToString::to_string).collect();
            self.dump(family, table::GET, None, |listed| {
                skipped.extend(ListedTable::decode(listed).is_dormant.then(|| table_of(listed)));
            })?;
            self.dump(family, chain::GET, None, |listed| {
                let table = table_of(listed);
                if listed.nested(chain::HOOK).number(chain::HOOK_NUMBER) == Some(point as u32)
                    && !skipped.contains(&table)
                    && let Some((name, listed)) = ListedChain::decode(listed)
                {
                    chains.push(BaseChain { family, table, name, listed });
                }
            })?;
        }
        Ok(chains)
    }

    /// Visits the chain name and the expressions of every rule in the table that holds `base`.
    pub(crate) fn rules_beside(
        &mut self,
        base: &BaseChain,
        mut visit: impl FnMut(&str, Attributes<'_>),
    ) -> Result<(), Error> {
        self.dump(base.family, rule::GET, Some(&base.table), |listed| {
            visit(listed.text(rule::CHAIN).unwrap_or_default(), listed.nested(rule::EXPRESSIONS));
        })
    }

    /// Visits the objects of one kind in one table, or in all tables of the family.
    fn dump(
        &mut self,
        family: u8,
        kind: u16,
        table: Option<&str>,
        visit: impl FnMut(Attributes<'_>),
    ) -> Result<(), Error> {
        self.request(family, table, (kind, DUMP), None, visit)
            .map_err(Error::during("list the host's nftables"))
    }

    /// Visits objects of `table`. `select` is a further attribute of the request, such as a chain's name.
    fn get(
        &mut self,
        table: &Table,
        message: (u16, u16),
        select: Option<(u16, &str)>,
        visit: impl FnMut(Attributes<'_>),
    ) -> Result<(), Error> {
        self.request(table.family_number(), Some(&table.name), message, select, visit)
            .map_err(Error::during(format_args!("list nftables table {table}")))
    }

    /// Sends a `GET` request. If the table or object does not exist, that is no error, and nothing is visited.
    fn request(
        &mut self,
        family: u8,
        table: Option<&str>,
        (kind, flags): (u16, u16),
        select: Option<(u16, &str)>,
        mut visit: impl FnMut(Attributes<'_>),
    ) -> Result<(), Errno> {
        let attributes = table.map(|name| (code::TABLE, name)).into_iter().chain(select);
        let write = |request: &mut Writer| attributes.for_each(|(kind, text)| _ = request.text(kind, text));
        let read = |reply: &Message<'_>| {
            // Some dumps cover every table, whichever one is asked for.
            if reply.family() == family && (table.is_none() || reply.attributes().text(code::TABLE) == table)
            {
                visit(reply.attributes());
            }
        };
        match self.socket.request(Header::new(kind, flags, &[family, 0, 0, 0]), write, read) {
            Err(Errno::NOENT) => Ok(()),
            outcome => outcome,
        }
    }
}
