//! iptables-nft: ordinary nftables tables whose rules call iptables' extensions.

use std::collections::HashSet;

use rustix::io::Errno;

use super::chain::{Chain, Chains, Entry, Origin, RuleIds};
use super::{BUILT_IN, Match, Rule, TableId, Target};
use crate::nft::{self, Connection, CtState, ListedRule, Operation, Statement, Table, Transaction};
use crate::{Error, Family};

/// How many chains one transaction deletes. A transaction blocks every other user of nftables, and kube-proxy may
/// have left 100,000 chains.
const CHAINS_PER_TRANSACTION: usize = 500;
const MAX_SINGLE_DELETIONS: usize = 16;

fn table(id: TableId) -> Table {
    Table::new(id.family, id.name.text())
}

fn entry(rule: ListedRule) -> Entry {
    let origin = Origin::Listed { id: rule.handle, fingerprint: rule.fingerprint };
    Entry { verdict: rule.verdict, comment: rule.comment, origin }
}

pub fn read(connection: &mut Connection, id: TableId) -> Result<Chains, Error> {
    let chains = connection.chains(&table(id))?.into_iter().map(|(name, listed)| {
        let rules = listed.rules.into_iter().map(entry).collect();
        (name, Chain { drops_by_default: listed.drops_by_default, rules })
    });
    Ok(chains.collect())
}

pub fn read_chain(connection: &mut Connection, id: TableId, name: &str) -> Result<Vec<Entry>, Error> {
    Ok(connection.rules(&table(id), name)?.into_iter().map(entry).collect())
}

pub fn is_in_use(connection: &mut Connection, id: TableId) -> Result<bool, Error> {
    for (name, chain) in connection.chains_without_rules(&table(id))? {
        if !chain.is_base_chain()
            || chain.drops_by_default
            || !connection.rules(&table(id), &name)?.is_empty()
        {
            return Ok(true);
        }
    }
    Ok(false)
}

pub fn delete_if_unused(connection: &mut Connection, id: TableId) -> Result<(), Error> {
    if !connection.has_table(&table(id))? || is_in_use(connection, id)? {
        return Ok(());
    }
    let chains = connection.chains_without_rules(&table(id))?.into_keys().collect();
    match connection.commit(&Transaction::on(&table(id), [Operation::DeleteEmptyTable(chains)])) {
        // Someone has begun to use it meanwhile.
        Err(error) if error.errno == Errno::BUSY => Ok(()),
        other => other,
    }
}

/// The form in which a match is written, which every release of iptables can read.
fn as_extension(condition: &Match) -> Statement {
    Statement::XtMatch(condition.extension())
}

/// The form that iptables 1.8.9 and later give a match, as when a firewall saves and restores the table.
fn as_rewritten(condition: &Match) -> Statement {
    match condition {
        Match::Marked(bits) => Statement::MetaMarkAll(*bits, true),
        Match::NotMarked(bits) => Statement::MetaMarkAll(*bits, false),
        Match::TcpPort(port) => Statement::Dport(*port),
        other => as_extension(other),
    }
}

/// Converts a rule to nftables statements, in the order in which iptables writes them.
fn translate(family: Family, rule: &Rule, form: fn(&Match) -> Statement) -> nft::Rule {
    let action = match &rule.target {
        Target::Return => Statement::Return,
        Target::Jump(chain) => Statement::Jump((*chain).to_owned()),
        other => other.extension(family).map_or(Statement::Accept, Statement::XtTarget),
    };
    let matches = rule.matches.iter().map(form);
    let protocol = rule.protocol().map(Statement::L4proto);
    nft::Rule(protocol.into_iter().chain(matches).chain([Statement::Counter, action]).collect())
}

pub fn has_fingerprint(family: Family, rule: &Rule, fingerprint: u64) -> bool {
    [as_extension, as_rewritten]
        .into_iter()
        .any(|form| translate(family, rule, form).fingerprint(family) == fingerprint)
}

/// Whether `fingerprint` is that of `jump` after `nft list` and `nft -f`, which drop the comment and turn the
/// conntrack match into `ct state`.
pub fn is_reloaded_jump(family: Family, jump: &Rule, fingerprint: u64) -> bool {
    let form = |it: &Match| if *it == Match::New { Statement::Ct(CtState::New) } else { as_extension(it) };
    let mut copy = jump.clone();
    copy.matches.retain(|it| !matches!(it, Match::Comment(_)));
    translate(family, &copy, form).fingerprint(family) == fingerprint
}

pub fn write(
    connection: &mut Connection,
    id: TableId,
    before: &RuleIds,
    after: &Chains,
) -> Result<(), Error> {
    let mut steps = vec![Operation::AddTable("")];
    for (name, chain) in after {
        steps.extend(chain_steps(id, name, before.get(name), chain));
    }
    let mut gone: Vec<_> = before.keys().filter(|name| !after.contains_key(*name)).collect();
    if gone.len() <= CHAINS_PER_TRANSACTION {
        for name in gone.drain(..) {
            steps.extend(chain_steps(id, name, before.get(name), &Chain::default()));
            steps.push(Operation::DeleteChain(name.clone()));
        }
    }
    let table = table(id);
    connection.commit(&Transaction::on(&table, steps))?;

    // No remaining rule jumps to these chains, but they may jump to each other, so all are flushed before any is
    // deleted.
    for operation in [Operation::FlushChain, Operation::DeleteChain] {
        for names in gone.chunks(CHAINS_PER_TRANSACTION) {
            connection
                .commit(&Transaction::on(&table, names.iter().map(|name| operation((*name).clone()))))?;
        }
    }
    Ok(())
}

fn chain_steps(id: TableId, name: &str, before: Option<&Vec<Option<u64>>>, chain: &Chain) -> Vec<Operation> {
    let kept: HashSet<_> = chain.rules.iter().filter_map(Entry::id).collect();
    let removed = before.into_iter().flatten().flatten().filter(|handle| !kept.contains(handle));
    let mut steps: Vec<_> = removed.map(|handle| Operation::DeleteRule(name.to_owned(), *handle)).collect();
    // Deleting by handle is safer than a flush: if someone has rewritten the chain since it was read, the
    // transaction fails. But the kernel searches the chain for each handle, so a long chain is flushed instead.
    if kept.is_empty() && steps.len() > MAX_SINGLE_DELETIONS && !BUILT_IN.contains(&name) {
        steps = vec![Operation::FlushChain(name.to_owned())];
    }
    let (mut insertions, mut next_handle) = (Vec::new(), None);
    for entry in chain.rules.iter().rev() {
        match &entry.origin {
            Origin::Listed { id, .. } => next_handle = Some(*id),
            Origin::New(rule) => insertions.push(Operation::InsertRule {
                chain: name.to_owned(),
                before: next_handle,
                rule: translate(id.family, rule, as_extension),
            }),
        }
    }
    if before.is_none() || kept.is_empty() && !insertions.is_empty() {
        let hook = id.name.built_in_chains().into_iter().find(|(known, _)| *known == name).map(|it| it.1);
        steps.push(Operation::AddChain(name.to_owned(), hook));
    }
    steps.extend(insertions.into_iter().rev());
    steps
}
