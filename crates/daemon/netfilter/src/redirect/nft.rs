//! Reads the rules that redirect, whether `nft` or iptables wrote them.

use netlink::wire::{Attributes, read_address};

use super::rule::{InputMatch, Redirection, port_of_target};
use crate::nft::expression::Expression;
use crate::nft::{Connection, HookPoint, Side};
use crate::{Error, Family};

pub fn find(connection: &mut Connection, family: Family, skipped: &str) -> Result<Vec<Redirection>, Error> {
    let mut found = Vec::new();
    let chains = connection.base_chains(family, HookPoint::Prerouting, &[skipped])?;
    for base in chains.iter().filter(|base| base.listed.is_nat()) {
        connection.rules_beside(base, |chain, rule| {
            if chain == base.name {
                found.extend(decode(family, rule));
            }
        })?;
    }
    Ok(found)
}

/// What the last expression put in a register.
enum Loaded {
    Destination,
    InputName,
    Other,
}

/// Reads a rule's expressions, if they redirect. The literal numbers are each expression's `NFTA_*` attribute
/// types.
pub fn decode(family: Family, expressions: Attributes<'_>) -> Option<Redirection> {
    let (network_header, input_name, equal) = (1, 6, 0);
    let offset = Side::Destination.header_offset(family).into();
    let (mut destination, mut input, mut constant_port, mut loaded) = (None, None, None, Loaded::Other);
    for expression in Expression::all(expressions) {
        let Expression { name, arguments } = expression;
        let (constant, key) = (|kind| expression.constant(kind), arguments.number(2));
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
                let port = port_of_target(expression.extension())?;
                return Some(Redirection { destination: destination?, port, input });
            }
            _ => {}
        }
    }
    None
}
