//! Encodes a transaction as one netlink datagram.

use super::code::{self, chain, element, rule, set, table};
use super::compile::compile;
use super::element::{comment_udata, encode_key};
use super::transaction::runs;
use super::{Chain, Hook, Operation, Rule, Set, Statement, Table, Transaction};
use netlink::wire::{APPEND, CREATE, Header, NOT_RECURSIVE, Writer};

const BEGIN: u16 = 0x10;
const END: u16 = 0x11;
/// Few enough that a list of the largest elements fits in the 64 KiB that an attribute can hold.
const ELEMENTS_PER_MESSAGE: usize = 128;

/// The operation that a message was written for, so that an error can name it.
struct Origin<'a> {
    table: &'a Table,
    step: &'a Operation,
    /// The index of the message's line in the operation's `nft` text.
    line: usize,
}

pub struct Batch<'a> {
    writer: Writer,
    first_sequence: u32,
    origins: Vec<Origin<'a>>,
}

impl<'a> Batch<'a> {
    /// Without `commit` the batch has no end marker, so the kernel checks it and then rolls it back.
    pub fn encode(transaction: &'a Transaction, first_sequence: u32, commit: bool) -> Self {
        let mut batch = Self { writer: Writer::default(), first_sequence, origins: Vec::new() };
        batch.delimit(BEGIN);
        for (table, steps) in transaction.steps() {
            runs(&steps).for_each(|run| batch.run(table, run));
        }
        batch.writer.acknowledge_last();
        if commit {
            batch.delimit(END);
        }
        batch
    }

    pub fn bytes(&self) -> &[u8] {
        self.writer.bytes()
    }

    /// How many sequence numbers it uses.
    pub fn sequence_count(&self) -> u32 {
        self.origins.len() as u32 + 1
    }

    /// The `nft` text of the operation behind the message with this sequence number.
    pub fn describe(&self, sequence: u32) -> String {
        let index = sequence.wrapping_sub(self.first_sequence).wrapping_sub(1);
        let line = self.origins.get(index as usize).and_then(|origin| {
            let line = origin.step.lines(origin.table).into_iter().nth(origin.line)?;
            let is_shared = matches!(origin.step, Operation::AddElement(..) | Operation::DeleteElement(..));
            Some(if is_shared { format!("{line}, or one of the elements after it") } else { line })
        });
        line.unwrap_or_else(|| "commit an nftables transaction".to_owned())
    }

    fn delimit(&mut self, kind: u16) {
        let nfgenmsg = [0, 0, 0, code::SUBSYSTEM as u8];
        self.writer
            .message(Header { kind, flags: 0, sequence: self.first_sequence, fixed: &nfgenmsg }, |_| {});
    }

    fn run(&mut self, table: &'a Table, run: &[&'a Operation]) {
        match run[0] {
            Operation::AddElement(set, _) => self.elements(table, set, run, element::NEW),
            Operation::DeleteElement(set, _) => self.elements(table, set, run, element::DELETE),
            Operation::DestroyElement(set, _) => {
                // The element may have expired. Adding it first makes the deletion certain to succeed.
                self.elements(table, set, run, element::NEW);
                self.elements(table, set, run, element::DELETE);
            }
            _ => {
                run.iter().for_each(|step| self.prepare(table, step));
                run.iter().for_each(|step| self.step(table, step));
            }
        }
    }

    /// The first pass over a run of chains. They may jump to each other, so all are created before any gets rules,
    /// and all are flushed before any is deleted.
    fn prepare(&mut self, table: &'a Table, step: &'a Operation) {
        match step {
            Operation::WriteChain(written) => self.message(table, step, 0, chain::NEW, |it| {
                declare(&written.name, written.hook, it);
                if written.hook.is_some() {
                    it.number(chain::POLICY, code::data::ACCEPT.cast_unsigned());
                }
            }),
            Operation::DeleteChain(name) => self.flush(table, step, name),
            _ => {}
        }
    }

    fn step(&mut self, table: &'a Table, step: &'a Operation) {
        match step {
            Operation::DeleteTable => {
                self.message(table, step, 0, table::NEW, |_| {});
                self.message(table, step, 1, table::DELETE, |_| {});
            }
            Operation::AddTable("") => self.message(table, step, 0, table::NEW, |_| {}),
            Operation::AddTable(comment) => self.message(table, step, 0, table::NEW, |it| {
                it.raw(table::USER_DATA, &comment_udata(comment));
            }),
            Operation::DeleteRule(name, handle) => self.message(table, step, 0, rule::DELETE, |it| {
                it.text(rule::CHAIN, name).raw(rule::HANDLE, &handle.to_be_bytes());
            }),
            Operation::DeleteBaseChain(name) | Operation::DeleteChain(name) => {
                self.message(table, step, 0, chain::DELETE, |it| _ = it.text(chain::NAME, name));
            }
            Operation::AddSet(added) => {
                let id = self.sequence_count();
                self.message(table, step, 0, set::NEW, |it| added.encode(table.family, id, it));
            }
            Operation::DeleteSet(name) => {
                self.message(table, step, 0, set::DELETE, |it| _ = it.text(set::NAME, name))
            }
            Operation::WriteChain(Chain { name, rules, .. }) => {
                self.flush(table, step, name);
                for (line, written) in (1..).zip(rules) {
                    self.message(table, step, line, rule::NEW, |it| encode_rule(table, name, written, it));
                }
            }
            Operation::FlushChain(name) => self.flush(table, step, name),
            Operation::AddChain(name, hook) => {
                self.message(table, step, 0, chain::NEW, |it| declare(name, *hook, it))
            }
            Operation::InsertRule { chain, before, rule } => self.message(table, step, 0, rule::NEW, |it| {
                encode_rule(table, chain, rule, it);
                if let Some(handle) = before {
                    it.raw(rule::POSITION, &handle.to_be_bytes());
                }
            }),
            Operation::DeleteEmptyTable(chains) => {
                for (line, name) in chains.iter().enumerate() {
                    self.message(table, step, line, chain::DELETE, |it| _ = it.text(chain::NAME, name));
                }
                self.message(table, step, chains.len(), table::DELETE, |_| {});
            }
            Operation::AddElement(..) | Operation::DeleteElement(..) | Operation::DestroyElement(..) => {}
        }
    }

    fn flush(&mut self, table: &'a Table, step: &'a Operation, name: &str) {
        self.message(table, step, 0, rule::DELETE, |it| _ = it.text(rule::CHAIN, name));
    }

    fn elements(&mut self, table: &'a Table, set: &Set, run: &[&'a Operation], kind: u16) {
        for steps in run.chunks(ELEMENTS_PER_MESSAGE) {
            self.message(table, steps[0], 0, kind, |it| {
                it.text(set::NAME, &set.kernel_name()).nested(element::LIST, |list| {
                    steps.iter().for_each(|step| encode_element(step, kind, list));
                });
            });
        }
    }

    fn message(
        &mut self,
        table: &'a Table,
        step: &'a Operation,
        line: usize,
        kind: u16,
        rest: impl FnOnce(&mut Writer),
    ) {
        let flags = match (kind, step) {
            (rule::NEW, Operation::InsertRule { before: Some(_), .. }) => CREATE,
            (rule::NEW, _) => CREATE | APPEND,
            (table::NEW | chain::NEW | set::NEW | element::NEW, _) => CREATE,
            (_, Operation::DeleteEmptyTable(_)) => NOT_RECURSIVE,
            _ => 0,
        };
        let sequence = self.first_sequence.wrapping_add(self.sequence_count());
        self.origins.push(Origin { table, step, line });
        let header = Header { kind, flags, sequence, fixed: &[table.family_number(), 0, 0, 0] };
        self.writer.message(header, |it| rest(it.text(code::TABLE, &table.name)));
    }
}

fn encode_element(step: &Operation, kind: u16, list: &mut Writer) {
    match step {
        Operation::AddElement(_, added) => added.encode(list),
        Operation::DestroyElement(_, key) if kind == element::NEW => encode_key(key, list, |it| {
            it.raw(element::TIMEOUT, &60_000u64.to_be_bytes());
        }),
        Operation::DeleteElement(_, key) | Operation::DestroyElement(_, key) => encode_key(key, list, |_| {}),
        _ => {}
    }
}

fn encode_rule(table: &Table, chain: &str, written: &Rule, writer: &mut Writer) {
    writer.text(rule::CHAIN, chain).nested(rule::EXPRESSIONS, |it| compile(table.family, written, it));
    // iptables' extensions check that the rule is limited to their protocol.
    let has_extension =
        written.0.iter().any(|it| matches!(it, Statement::XtMatch(_) | Statement::XtTarget(_)));
    if let Some(Statement::L4proto(protocol)) = written.0.first().filter(|_| has_extension) {
        writer.nested(rule::COMPAT, |it| {
            it.number(rule::COMPAT_PROTOCOL, *protocol as u32).number(rule::COMPAT_FLAGS, 0);
        });
    }
}

fn declare(name: &str, hook: Option<Hook>, writer: &mut Writer) {
    writer.text(chain::NAME, name);
    if let Some(hook) = hook {
        writer.text(chain::TYPE, hook.kind.name());
        writer.nested(chain::HOOK, |it| {
            it.number(chain::HOOK_NUMBER, hook.point as u32)
                .number(chain::HOOK_PRIORITY, hook.priority.cast_unsigned());
        });
    }
}
