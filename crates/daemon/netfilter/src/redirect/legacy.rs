//! Reads the rules of a legacy nat table that redirect.

use netlink::wire::read_address;

use super::rule::{InputMatch, Redirection, port_of_target};
use crate::iptables::legacy::blob::{INTERFACE_LEN, RawEntry, offsets};
use crate::iptables::{TableName, legacy};
use crate::{Error, Family};

/// The bits that negate a condition.
const NOT_INPUT: u8 = 0x01;
const NOT_DESTINATION: u8 = 0x10;

pub fn find(family: Family) -> Result<Vec<Redirection>, Error> {
    let found = legacy::inspect(family, TableName::Nat, |chains| {
        let rules = chains.get("PREROUTING").into_iter().flat_map(|chain| &chain.rules);
        Some(rules.filter_map(|entry| decode(family, entry)).collect())
    });
    Ok(found?.unwrap_or_default())
}

pub fn decode(family: Family, entry: &RawEntry<'_>) -> Option<Redirection> {
    let (layout, target, len) = (offsets(family), entry.target()?, family.address_len());
    let port = port_of_target((&target.name, target.settings))?;
    // The source and the destination come first, and then their masks.
    let (address, mask) = (entry.bytes.get(len..2 * len)?, entry.bytes.get(3 * len..4 * len)?);
    let negations = *entry.bytes.get(layout.flags + 1)?;
    if mask.iter().any(|byte| *byte != 0xff) || negations & NOT_DESTINATION != 0 {
        return None;
    }
    // The input and output interface names also come before their masks.
    let mut names = entry.bytes.get(layout.interfaces..)?.chunks(INTERFACE_LEN);
    let (name, mask) = (names.next()?, names.nth(1)?);
    let start = name.iter().zip(mask).take_while(|(_, mask)| **mask != 0).map(|(byte, _)| *byte).collect();
    let input = Some(InputMatch { start, is_negated: negations & NOT_INPUT != 0 });
    Some(Redirection { destination: read_address(address)?, port, input })
}
