//! Reads the rules that redirect, whether `nft` or iptables wrote them.

use std::collections::HashSet;

use super::code::{chain, data, rule, table};
use super::forward::{DORMANT, INET};
use super::{Connection, HookPoint, Side};
use crate::redirect::{InputMatch, Redirection, port_of_target};
use crate::wire::{Attributes, read_address};
use crate::{Error, Family};

impl Connection {
    pub(crate) fn redirections(&mut self, family: Family, skipped: &str) -> Result<Vec<Redirection>, Error> {
        let mut found = Vec::new();
        for number in [family.number(), INET] {
            let mut idle = HashSet::from([skipped.to_owned()]);
            self.dump(number, table::GET, None, |table, listed| {
                idle.extend(
                    (listed.number(table::FLAGS).unwrap_or(0) & DORMANT != 0).then(|| table.to_owned()),
                );
            })?;
            let mut hooked = Vec::new();
            self.dump(number, chain::GET, None, |table, listed| {
                let point = listed.nested(chain::HOOK).number(chain::HOOK_NUMBER);
                let translates =
                    point == Some(HookPoint::Prerouting as u32) && listed.text(chain::TYPE) == Some("nat");
                if translates && !idle.contains(table) {
                    hooked.extend(listed.text(chain::NAME).map(|name| (table.to_owned(), name.to_owned())));
                }
            })?;
            for (table, name) in hooked {
                self.dump(number, rule::GET, Some(&table), |_, listed| {
                    if listed.text(rule::CHAIN) == Some(&name) {
                        found.extend(decode(family, listed.nested(rule::EXPRESSIONS)));
                    }
                })?;
            }
        }
        Ok(found)
    }
}

/// What the last expression put in a register.
enum Loaded {
    Destination,
    InputName,
    Other,
}

/// The numbers here are each expression's `NFTA_*` attribute types, and the kernel's keys.
pub(super) fn decode(family: Family, expressions: Attributes<'_>) -> Option<Redirection> {
    let (network_header, input_name, equal) = (1, 6, 0);
    let offset = Side::Destination.header_offset(family).into();
    let (mut destination, mut input, mut constant_port, mut loaded) = (None, None, None, Loaded::Other);
    for expression in expressions.members() {
        let arguments = expression.nested(rule::EXPRESSION_DATA);
        let constant = |kind| arguments.nested(kind).raw(data::VALUE).unwrap_or_default();
        let (name, key) = (expression.text(rule::EXPRESSION_NAME)?, arguments.number(2));
        match (name, std::mem::replace(&mut loaded, Loaded::Other)) {
            ("payload", _) if key == Some(network_header) && arguments.number(3) == Some(offset) => {
                loaded = Loaded::Destination
            }
            ("meta", _) if key == Some(input_name) => loaded = Loaded::InputName,
            ("cmp", Loaded::Destination) if key == Some(equal) => destination = read_address(constant(3)),
            ("cmp", Loaded::InputName) => {
                input = Some(InputMatch { start: constant(3).to_vec(), is_negated: key != Some(equal) })
            }
            ("immediate", _) => constant_port = constant(2).try_into().map(u16::from_be_bytes).ok(),
            ("nat" | "redir", _) => {
                return Some(Redirection { destination: destination?, port: constant_port?, input });
            }
            ("target", _) => {
                let port = port_of_target(arguments.text(1)?, arguments.raw(3)?)?;
                return Some(Redirection { destination: destination?, port, input });
            }
            _ => {}
        }
    }
    None
}
