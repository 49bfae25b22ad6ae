//! Reads the chains that filter forwarded packets, whether `nft` or iptables wrote them.

use std::collections::{HashMap, HashSet};

use rustix::io::Errno;

use super::code::{self, chain, data, rule, table};
use super::compile::read_verdict;
use super::{Connection, HookPoint};
use crate::forward::{Action, Filter, Rule, TRANSLATED, c_text};
use crate::wire::{Attributes, DUMP, Header};
use crate::{Error, Family};

/// The family of tables that see both IP versions.
pub(super) const INET: u8 = 1;
pub(super) const DORMANT: u32 = 1;

impl Connection {
    /// Every chain that sees this family's forwarded packets, apart from those of the `skipped` tables.
    pub fn forward_filters(&mut self, family: Family, skipped: &[&str]) -> Result<Vec<Filter>, Error> {
        let mut filters = Vec::new();
        for (number, label) in [(family.number(), family.to_string()), (INET, "inet".to_owned())] {
            let mut idle: HashSet<_> = skipped.iter().map(ToString::to_string).collect();
            self.dump(number, table::GET, None, |table, listed| {
                if listed.number(table::FLAGS).is_some_and(|flags| flags & DORMANT != 0) {
                    idle.insert(table.to_owned());
                }
            })?;
            let mut hooked = Vec::new();
            self.dump(number, chain::GET, None, |table, listed| {
                let point = listed.nested(chain::HOOK).number(chain::HOOK_NUMBER);
                if point == Some(HookPoint::Forward as u32) && !idle.contains(table) {
                    let drops = listed.number(chain::POLICY) == Some(data::DROP.cast_unsigned());
                    let name = listed.text(chain::NAME).unwrap_or_default();
                    hooked.push((table.to_owned(), name.to_owned(), drops));
                }
            })?;
            for (table, entry, drops_by_default) in hooked {
                let mut chains: HashMap<_, Vec<_>> = HashMap::new();
                self.dump(number, rule::GET, Some(&table), |_, listed| {
                    let chain = listed.text(rule::CHAIN).unwrap_or_default().to_owned();
                    chains.entry(chain).or_default().push(decode(listed.nested(rule::EXPRESSIONS)));
                })?;
                filters.push(Filter {
                    name: format!("{label} {table} {entry}"),
                    drops_by_default,
                    entry,
                    chains,
                });
            }
        }
        Ok(filters)
    }

    pub(super) fn dump(
        &mut self,
        family: u8,
        kind: u16,
        only: Option<&str>,
        mut visit: impl FnMut(&str, Attributes<'_>),
    ) -> Result<(), Error> {
        let outcome = self.socket.ask(
            Header { kind, flags: DUMP, family, ..Header::default() },
            |request| {
                if let Some(table) = only {
                    request.text(code::TABLE, table);
                }
            },
            |reply| {
                let table = reply.attributes().text(code::TABLE).unwrap_or_default();
                if reply.family() == family && only.is_none_or(|only| only == table) {
                    visit(table, reply.attributes());
                }
            },
        );
        match outcome {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(errno) => Err(Error { action: "list the host's nftables".to_owned(), errno }),
        }
    }
}

/// What the expressions so far have put in a register.
#[derive(Clone, Copy)]
enum Loaded {
    InterfaceName,
    State,
    Status,
    /// Some bits of the state or status, as a mask of states.
    Masked(u32),
    Other,
}

/// The numbers here are each expression's `NFTA_*` attribute types, and the kernel's keys.
pub(super) fn decode(expressions: Attributes<'_>) -> Rule {
    let (equal, unequal, status_translated) = (Some(0), Some(1), 0x20);
    let (mut rule, mut loaded) = (Rule::default(), Loaded::Other);
    for expression in expressions.members() {
        let arguments = expression.nested(rule::EXPRESSION_DATA);
        let constant = |kind| arguments.nested(kind).raw(data::VALUE).unwrap_or_default();
        let (name, key) = (expression.text(rule::EXPRESSION_NAME).unwrap_or_default(), arguments.number(2));
        match (name, std::mem::replace(&mut loaded, Loaded::Other)) {
            ("meta", _) if matches!(key, Some(6 | 7)) => loaded = Loaded::InterfaceName,
            ("ct", _) if key == Some(0) => loaded = Loaded::State,
            ("ct", _) if key == Some(2) => loaded = Loaded::Status,
            ("bitwise", source) => {
                loaded = match (source, constant(4).try_into().map(u32::from_ne_bytes)) {
                    (Loaded::State, Ok(mask)) => Loaded::Masked(mask),
                    (Loaded::Status, Ok(mask)) if mask == status_translated => Loaded::Masked(TRANSLATED),
                    _ => Loaded::Other,
                };
            }
            ("cmp", Loaded::InterfaceName) if key == equal => rule.interfaces.push(c_text(constant(3))),
            ("cmp", Loaded::Masked(mask)) if key == unequal && constant(3) == [0; 4] => {
                rule.states.push(mask)
            }
            ("match", _) => {
                rule.add_match(arguments.text(1).unwrap_or_default(), arguments.raw(3).unwrap_or_default());
            }
            ("target", _) => rule.action = Action::of_target(arguments.text(1).unwrap_or_default()),
            ("reject", _) => rule.action = Action::Drop,
            ("queue", _) => rule.action = Action::Varies,
            // A look-up that writes to the verdict's register is a verdict map.
            ("lookup", _) if arguments.number(3) == Some(0) => rule.action = Action::Varies,
            ("immediate", _) => {
                rule.action = match read_verdict(arguments.nested(2)) {
                    Some((data::ACCEPT, _)) => Action::Accept,
                    Some((data::DROP, _)) => Action::Drop,
                    Some((data::RETURN, _)) => Action::Return,
                    Some((data::JUMP, Some(chain))) => Action::Jump(chain.to_owned()),
                    Some((data::GOTO, Some(chain))) => Action::Goto(chain.to_owned()),
                    _ => Action::Continue,
                };
            }
            ("counter" | "log" | "meta" | "ct" | "flow_offload", _) => {}
            _ => rule.has_other_conditions = true,
        }
    }
    rule
}
