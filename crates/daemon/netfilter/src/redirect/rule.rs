//! A redirecting rule, as read from either back end.

use std::net::IpAddr;

/// A `DNAT` or `REDIRECT` rule for one destination address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Redirection {
    /// The destination that the rule matches.
    pub destination: IpAddr,
    /// The port that the rule redirects to.
    pub port: u16,
    pub(crate) input: Option<InputMatch>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct InputMatch {
    /// The prefix of the input interface's name. For an exact name it includes the terminating NUL.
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

/// The port in the settings of iptables' `DNAT` or `REDIRECT`.
pub(crate) fn port_of_target((name, settings): (&str, &[u8])) -> Option<u16> {
    // Revision 0 of these targets has the port at another offset, since it has room only for IPv4 addresses.
    let offset = if settings.len() < 40 { 16 } else { 36 };
    let port = u16::from_be_bytes(*settings.get(offset..)?.first_chunk()?);
    ["DNAT", "REDIRECT"].contains(&name).then_some(port)
}
