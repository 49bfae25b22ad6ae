//! Other programs' rules that send incoming traffic for one address to a port of their choice.
//!
//! Only a rule that stands in a prerouting chain itself is found, and of its conditions only the address and the
//! interface are read.

use std::net::IpAddr;

use crate::iptables::legacy;
use crate::nft::Connection;
use crate::{Error, Family};

/// One such rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Redirection {
    /// The address whose traffic it takes.
    pub destination: IpAddr,
    /// The port that it sends it to.
    pub port: u16,
    pub(crate) input: Option<InputMatch>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct InputMatch {
    /// What the name starts with. A whole name includes the zero byte that ends it.
    pub start: Vec<u8>,
    pub is_negated: bool,
}

impl Redirection {
    /// Whether it applies to packets that come in by this interface.
    pub fn covers(&self, interface: &str) -> bool {
        self.input.as_ref().is_none_or(|InputMatch { start, is_negated }| {
            let mut name = interface.bytes().chain(std::iter::repeat(0));
            start.iter().all(|byte| name.next() == Some(*byte)) != *is_negated
        })
    }
}

/// Those in nftables, apart from the tables named `skipped`, and in both of iptables' back ends.
pub fn find(connection: &mut Connection, family: Family, skipped: &str) -> Result<Vec<Redirection>, Error> {
    Ok([connection.redirections(family, skipped)?, legacy::redirections(family)?].concat())
}

/// The port in the settings of iptables' `DNAT` or `REDIRECT`.
pub(crate) fn port_of_target(name: &str, settings: &[u8]) -> Option<u16> {
    // The oldest form has room only for IPv4 addresses.
    let offset = if settings.len() < 40 { 16 } else { 36 };
    let port = u16::from_be_bytes(*settings.get(offset..)?.first_chunk()?);
    ["DNAT", "REDIRECT"].contains(&name).then_some(port)
}
