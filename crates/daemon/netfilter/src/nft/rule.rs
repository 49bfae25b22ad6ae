//! Rules, their statements, and the `nft` text of both.

use std::net::SocketAddr;
use std::time::Duration;

use ipnet::IpNet;

use super::Set;
use super::field::{Field, Side, ending_in, key_text};
use crate::xt::Extension;
use crate::{Family, Protocol};

/// An interface name or name prefix, as `iifname` and `oifname` match it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    name: String,
    is_prefix: bool,
}

impl Interface {
    /// The interface with this name or, with `is_prefix`, every interface whose name starts with it. `None` if the
    /// name is not a valid interface name, or if `nft` would print it as something else.
    pub fn new(name: &str, is_prefix: bool) -> Option<Self> {
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"\"\\*/:".contains(&byte);
        ((1..=15).contains(&name.len()) && name.bytes().all(is_plain))
            .then(|| Self { name: name.to_owned(), is_prefix: is_prefix && name.len() < 15 })
    }

    /// Whether an interface with this name matches.
    pub fn matches(&self, name: &str) -> bool {
        if self.is_prefix { name.starts_with(&self.name) } else { name == self.name }
    }

    fn text(&self) -> String {
        format!("\"{}{}\"", self.name, if self.is_prefix { "*" } else { "" })
    }

    pub(super) fn pattern(&self) -> Vec<u8> {
        let mut pattern = self.name.clone().into_bytes();
        if !self.is_prefix {
            pattern.resize(16, 0);
        }
        pattern
    }
}

/// A match on what conntrack knows of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CtState {
    /// `ct state new`: the connection has had no reply yet.
    New,
    /// `ct state established,related`: the connection has had a reply, or the packet is an error about one.
    EstablishedOrRelated,
    /// `ct state invalid`: the packet fits no connection.
    Invalid,
    /// `ct status dnat`: the connection's destination was translated.
    Dnat,
    /// `ct status confirmed`: an earlier packet has made the connection's entry.
    Confirmed,
    /// `ct status assured`: the connection's handshake is complete.
    Assured,
    /// `ct state related`: the packet is an error about a connection.
    Related,
}

/// A match, which ends the rule if it fails, or an action. Each variant's comment gives its syntax in nft(8).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Statement {
    /// `meta protocol ip`: a bridged frame holds a packet of the table's IP family.
    MetaProtocol,
    /// `ip saddr NETWORK` or `ip daddr NETWORK`.
    AddrIn(Side, IpNet),
    /// `ip saddr != NETWORK` or `ip daddr != NETWORK`.
    AddrNotIn(Side, IpNet),
    /// `ip daddr & MASK == VALUE`, on the last byte of the address.
    DaddrBits {
        /// Which bits.
        mask: u8,
        /// Their value.
        value: u8,
    },
    /// `fib saddr type local` or `fib daddr type local`: the address is one of this machine's.
    FibTypeLocal(Side),
    /// `iifname NAME`.
    Iifname(Interface),
    /// `iifname != NAME`.
    IifnameNot(Interface),
    /// `oifname != NAME`.
    OifnameNot(Interface),
    /// `meta iiftype != loopback`.
    IiftypeNotLoopback,
    /// `meta oiftype != loopback`.
    OiftypeNotLoopback,
    /// `meta l4proto PROTOCOL`.
    L4proto(Protocol),
    /// `th dport PORT`. It must follow a `meta l4proto`.
    Dport(u16),
    /// `th sport PORT`. It must follow a `meta l4proto`.
    Sport(u16),
    /// `tcp flags & MASK == VALUE`. It must follow a `meta l4proto tcp`.
    #[allow(missing_docs)]
    TcpFlags { value: u8, mask: u8 },
    /// `fib saddr . iif oif missing`: the packet fails the reverse path check.
    FibOifMissing,
    /// `ct state` or `ct status`.
    Ct(CtState),
    /// `ct status & MASK == VALUE`.
    #[allow(missing_docs)]
    CtStatus { value: u32, mask: u32 },
    /// `ct protocol PROTOCOL`. For an ICMP error, that is the protocol of the connection.
    CtProtocol(Protocol),
    /// `numgen random mod N == 0`: matches one packet in N.
    NumgenOneIn(u32),
    /// `FIELD < LIMIT`, for a field that is a number.
    Below(Field, u32),
    /// `meta mark & BITS != 0`.
    MetaMarkAny(u32),
    /// `meta mark & BITS == BITS` or, with `false`, `!= BITS`.
    MetaMarkAll(u32, bool),
    /// `ct mark & MASK == VALUE`.
    #[allow(missing_docs)]
    CtMark { value: u32, mask: u32 },
    /// `ct mark set ct mark & ~MASK | VALUE`.
    #[allow(missing_docs)]
    CtMarkSet { value: u32, mask: u32 },
    /// `KEY @SET`.
    Lookup(Vec<Field>, &'static Set),
    /// `meta mark set meta mark | BITS`.
    MetaMarkSet(u32),
    /// `meta mark set meta mark & ~BITS`.
    MetaMarkClear(u32),
    /// `update @SET { KEY timeout DURATION }`. It ends the rule if the set is full.
    UpdateSet(Vec<Field>, &'static Set, Duration),
    /// The same, with a `counter` in each element.
    CountIn(Vec<Field>, &'static Set, Duration),
    /// `add @SET { KEY counter }`, whose elements never expire. It ends the rule if the set is full.
    Count(Vec<Field>, &'static Set),
    /// `KEY vmap @MAP`. It ends the rule if the key is not in the map.
    Vmap(Vec<Field>, &'static Set),
    /// `dnat to KEY map @MAP`. It ends the rule if the key is not in the map.
    DnatMap(Vec<Field>, &'static Set),
    /// `dnat to ADDRESS:PORT`.
    Dnat(SocketAddr),
    /// `masquerade fully-random`.
    Masquerade,
    /// `reject`, with ICMP port-unreachable.
    Reject,
    /// `reject with tcp reset`. It must follow a `meta l4proto tcp`.
    RejectWithTcpReset,
    /// `counter`.
    Counter,
    /// `xt match`: an iptables match extension.
    XtMatch(Extension),
    /// `xt target`: an iptables target extension.
    XtTarget(Extension),
    /// `accept`. Base chains with a later priority still see the packet.
    Accept,
    /// `drop`.
    Drop,
    /// `return`.
    Return,
    /// `jump CHAIN`.
    Jump(String),
    /// `goto CHAIN`.
    Goto(String),
}

impl Statement {
    fn text(&self, family: Family) -> String {
        let key = |key: &[Field]| key_text(family, key);
        match self {
            Self::AddrIn(side, network) => format!("{family} {side} {network}"),
            Self::AddrNotIn(side, network) => format!("{family} {side} != {network}"),
            Self::DaddrBits { mask, value } => {
                format!("{family} daddr & {} == {}", ending_in(family, *mask), ending_in(family, *value))
            }
            Self::FibTypeLocal(side) => format!("fib {side} type local"),
            Self::MetaProtocol => format!("meta protocol {family}"),
            Self::Iifname(interface) => format!("iifname {}", interface.text()),
            Self::IifnameNot(interface) => format!("iifname != {}", interface.text()),
            Self::OifnameNot(interface) => format!("oifname != {}", interface.text()),
            Self::Sport(port) => format!("th sport {port}"),
            Self::IiftypeNotLoopback => "meta iiftype != loopback".to_owned(),
            Self::OiftypeNotLoopback => "meta oiftype != loopback".to_owned(),
            Self::L4proto(protocol) => format!("meta l4proto {protocol}"),
            Self::Dport(port) => format!("th dport {port}"),
            Self::FibOifMissing => "fib saddr . iif oif missing".to_owned(),
            Self::Ct(CtState::New) => "ct state new".to_owned(),
            Self::Ct(CtState::EstablishedOrRelated) => "ct state established,related".to_owned(),
            Self::Ct(CtState::Invalid) => "ct state invalid".to_owned(),
            Self::Ct(CtState::Dnat) => "ct status dnat".to_owned(),
            Self::Ct(CtState::Confirmed) => "ct status confirmed".to_owned(),
            Self::Ct(CtState::Assured) => "ct status assured".to_owned(),
            Self::Ct(CtState::Related) => "ct state related".to_owned(),
            Self::CtStatus { value, mask } => format!("ct status & {mask:#x} == {value:#x}"),
            Self::CtProtocol(protocol) => format!("ct protocol {protocol}"),
            Self::NumgenOneIn(count) => format!("numgen random mod {count} == 0"),
            Self::Below(field, limit) => format!("{} < {limit}", key(std::slice::from_ref(field))),
            Self::MetaMarkAny(bits) => format!("meta mark & {bits:#x} != 0"),
            Self::Lookup(fields, set) => format!("{} @{}", key(fields), set.name),
            Self::MetaMarkSet(bits) => format!("meta mark set meta mark | {bits:#x}"),
            Self::MetaMarkClear(bits) => format!("meta mark set meta mark & {:#x}", !bits),
            Self::UpdateSet(fields, set, timeout) => {
                format!("update @{} {{ {} timeout {}s }}", set.name, key(fields), timeout.as_secs())
            }
            Self::CountIn(fields, set, timeout) => {
                format!("update @{} {{ {} timeout {}s counter }}", set.name, key(fields), timeout.as_secs())
            }
            Self::Count(fields, set) => format!("add @{} {{ {} counter }}", set.name, key(fields)),
            Self::Vmap(fields, map) => format!("{} vmap @{}", key(fields), map.name),
            Self::DnatMap(fields, map) => format!("dnat {family} to {} map @{}", key(fields), map.name),
            Self::Dnat(target) => format!("dnat to {target}"),
            Self::Masquerade => "masquerade fully-random".to_owned(),
            Self::Reject => "reject".to_owned(),
            Self::RejectWithTcpReset => "reject with tcp reset".to_owned(),
            Self::TcpFlags { value, mask } => format!("tcp flags & {mask:#x} == {value:#x}"),
            Self::CtMark { value, mask } => format!("ct mark & {mask:#x} == {value:#x}"),
            Self::CtMarkSet { value: 0, mask } => format!("ct mark set ct mark & {:#x}", !mask),
            Self::CtMarkSet { value, mask } => {
                format!("ct mark set ct mark & {:#x} | {value:#x}", !mask)
            }
            Self::MetaMarkAll(bits, are_set) => {
                format!("meta mark & {bits:#x} {} {bits:#x}", if *are_set { "==" } else { "!=" })
            }
            Self::Counter => "counter".to_owned(),
            Self::XtMatch(extension) => format!("xt match \"{}\"", extension.name),
            Self::XtTarget(extension) => format!("xt target \"{}\"", extension.name),
            Self::Accept => "accept".to_owned(),
            Self::Drop => "drop".to_owned(),
            Self::Return => "return".to_owned(),
            Self::Jump(chain) => format!("jump {chain}"),
            Self::Goto(chain) => format!("goto {chain}"),
        }
    }
}

/// A rule: statements that run in order until a match fails.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule(pub Vec<Statement>);

impl Rule {
    /// The rule as `nft` reads it.
    pub(super) fn text(&self, family: Family) -> String {
        self.0.iter().map(|statement| statement.text(family)).collect::<Vec<_>>().join(" ")
    }
}

impl<const N: usize> From<[Statement; N]> for Rule {
    fn from(statements: [Statement; N]) -> Self {
        Self(statements.into())
    }
}
