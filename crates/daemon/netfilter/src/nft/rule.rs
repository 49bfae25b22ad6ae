//! Rules, and their text.

use std::fmt::{self, Display, Formatter};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use ipnet::IpNet;

use super::Set;
use super::compile::{compile, fingerprint};
use crate::iptables::Extension;
use crate::wire::{Attributes, Writer};
use crate::{Family, Protocol};

/// One end of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Side {
    Source,
    Destination,
}

impl Side {
    /// Where the address starts in the IP header.
    pub fn header_offset(self, family: Family) -> u8 {
        match self {
            Self::Source => family.choose(12, 8),
            Self::Destination => family.choose(16, 24),
        }
    }
}

impl Display for Side {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Source { "saddr" } else { "daddr" })
    }
}

/// One part of the key with which a packet is looked up in a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// An address of the packet.
    Address(Side),
    /// The first address of the source's network with this prefix length.
    SourceNetworkStart(u8),
    /// The last address of the source's network with this prefix length.
    SourceNetworkEnd(u8),
    /// The transport protocol.
    Protocol,
    /// The destination port.
    Port,
    /// The source port.
    SourcePort,
    /// A random number below this one.
    Random(u32),
    /// This number. A key cannot hold a literal, so it is written as a random choice among one.
    Constant(u32),
    /// The byte at this offset in the IP header.
    HeaderByte(u8),
}

impl Field {
    /// The bytes that it takes in a key, where each field is padded to a multiple of four.
    pub(super) fn padded_len(self, family: Family) -> usize {
        match self {
            Self::Address(_) | Self::SourceNetworkStart(_) | Self::SourceNetworkEnd(_) => {
                family.address_len()
            }
            _ => 4,
        }
    }
}

/// A network with this prefix length, for its masks.
pub(super) fn masks(family: Family, prefix_len: u8) -> IpNet {
    let zero = family.choose([0u8; 4].into(), [0u8; 16].into());
    IpNet::new(zero, prefix_len).unwrap_or_else(|_| IpNet::from(zero))
}

/// The address whose bytes are all zero but for the last.
pub(super) fn ending_in(family: Family, byte: u8) -> IpAddr {
    family.choose(Ipv4Addr::from_bits(byte.into()).into(), Ipv6Addr::from_bits(byte.into()).into())
}

pub(super) fn key_text(family: Family, key: &[Field]) -> String {
    let text = |field: &Field| match *field {
        Field::Address(side) => format!("{family} {side}"),
        Field::SourceNetworkStart(len) => format!("{family} saddr & {}", masks(family, len).netmask()),
        Field::SourceNetworkEnd(len) => format!("{family} saddr | {}", masks(family, len).hostmask()),
        Field::Protocol => "meta l4proto".to_owned(),
        Field::Port => "th dport".to_owned(),
        Field::SourcePort => "th sport".to_owned(),
        Field::Random(modulus) => format!("numgen random mod {modulus}"),
        Field::Constant(value) => format!("numgen random mod 1 offset {value}"),
        Field::HeaderByte(offset) => format!("@nh,{},8", u32::from(offset) * 8),
    };
    key.iter().map(text).collect::<Vec<_>>().join(" . ")
}

/// Network interfaces, by name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    name: String,
    is_prefix: bool,
}

impl Interface {
    /// The interface with this name or, with `is_prefix`, all whose name starts so. `None` if no
    /// interface can be called that, or `nft` would print it as something else.
    pub fn new(name: &str, is_prefix: bool) -> Option<Self> {
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"\"\\*/:".contains(&byte);
        ((1..=15).contains(&name.len()) && name.bytes().all(is_plain))
            .then(|| Self { name: name.to_owned(), is_prefix: is_prefix && name.len() < 15 })
    }

    /// Whether the interface with this name is one of them.
    pub fn matches(&self, name: &str) -> bool {
        if self.is_prefix { name.starts_with(&self.name) } else { name == self.name }
    }

    /// Its name, unless it stands for several.
    pub fn exact_name(&self) -> Option<&str> {
        (!self.is_prefix).then_some(&self.name)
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

/// What connection tracking knows of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlowState {
    /// Its flow has had no reply yet.
    New,
    /// It belongs to a flow that has had a reply, or is an error about one.
    Known,
    /// It fits no flow.
    Invalid,
    /// Its flow's destination was translated.
    Translated,
}

/// A condition, which ends the rule when it fails, or an action.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Statement {
    /// A bridged frame holds a packet of the table's IP family.
    OfFamily,
    /// The address is within the network.
    Within(Side, IpNet),
    /// The address is outside the network.
    Outside(Side, IpNet),
    /// Some bits of the destination address's last byte have a value.
    EndsIn {
        /// Which bits.
        mask: u8,
        /// Their value.
        value: u8,
    },
    /// The address is one of this machine's.
    IsLocal(Side),
    /// The packet came in through the interface.
    From(Interface),
    /// The packet came in through another interface.
    NotFrom(Interface),
    /// The packet leaves through another interface.
    NotTo(Interface),
    /// The packet came in through an interface other than loopback.
    NotFromLoopback,
    /// The packet leaves through an interface other than loopback.
    NotToLoopback,
    /// The transport protocol is this one.
    Protocol(Protocol),
    /// The destination port is this one. It must follow a [`Protocol`](Self::Protocol).
    ToPort(u16),
    /// Likewise the source port.
    FromPort(u16),
    /// Some of the TCP flags have a value. It must follow a [`Protocol`](Self::Protocol).
    #[allow(missing_docs)]
    TcpFlags { value: u8, mask: u8 },
    /// A reply would not leave through the interface that the packet came in by.
    FailsReversePath,
    /// The packet's flow is in this state.
    Flow(FlowState),
    /// True at random, once in this many times.
    OneIn(u32),
    /// One of these bits is set in the packet mark.
    Marked(u32),
    /// These bits of the packet mark are all set or, with `false`, are not.
    AllMarked(u32, bool),
    /// Some bits of the connection mark have a value.
    #[allow(missing_docs)]
    ConnectionMark { value: u32, mask: u32 },
    /// Gives some bits of the connection mark a value.
    #[allow(missing_docs)]
    SetConnectionMark { value: u32, mask: u32 },
    /// The key is in the set.
    In(Vec<Field>, &'static Set),
    /// Sets these bits of the packet mark.
    Mark(u32),
    /// Clears these bits of the packet mark.
    Unmark(u32),
    /// Keeps the key in the set for this long from now. Fails when the set is full.
    Remember(Vec<Field>, &'static Set, Duration),
    /// Jumps to the chain that the map gives for the key, if any.
    Dispatch(Vec<Field>, &'static Set),
    /// Translates the destination to what the map gives for the key, if anything.
    TranslateBy(Vec<Field>, &'static Set),
    /// Translates the destination.
    Translate(SocketAddr),
    /// Translates the source to this machine's address and a random port.
    Masquerade,
    /// Answers that the port is unreachable.
    Reject,
    /// Answers with a TCP reset. It must follow a [`Protocol`](Self::Protocol).
    ResetTcp,
    /// Counts the packet.
    Count,
    /// One of iptables' matches.
    XtMatch(Extension),
    /// One of iptables' targets.
    XtTarget(Extension),
    /// Ends the hooked chain. Those of later priorities still run.
    Accept,
    /// Discards the packet.
    Drop,
    /// Leaves the chain.
    Return,
    /// Runs the chain, and goes on here if that decides nothing.
    Jump(String),
    /// Goes on in the chain.
    Goto(String),
}

impl Statement {
    fn text(&self, family: Family) -> String {
        let key = |key| key_text(family, key);
        match self {
            Self::Within(side, network) => format!("{family} {side} {network}"),
            Self::Outside(side, network) => format!("{family} {side} != {network}"),
            Self::EndsIn { mask, value } => {
                format!("{family} daddr & {} == {}", ending_in(family, *mask), ending_in(family, *value))
            }
            Self::IsLocal(side) => format!("fib {side} type local"),
            Self::OfFamily => format!("meta protocol {family}"),
            Self::From(interface) => format!("iifname {}", interface.text()),
            Self::NotFrom(interface) => format!("iifname != {}", interface.text()),
            Self::NotTo(interface) => format!("oifname != {}", interface.text()),
            Self::FromPort(port) => format!("th sport {port}"),
            Self::NotFromLoopback => "meta iiftype != loopback".to_owned(),
            Self::NotToLoopback => "meta oiftype != loopback".to_owned(),
            Self::Protocol(protocol) => format!("meta l4proto {protocol}"),
            Self::ToPort(port) => format!("th dport {port}"),
            Self::FailsReversePath => "fib saddr . iif oif missing".to_owned(),
            Self::Flow(FlowState::New) => "ct state new".to_owned(),
            Self::Flow(FlowState::Known) => "ct state established,related".to_owned(),
            Self::Flow(FlowState::Invalid) => "ct state invalid".to_owned(),
            Self::Flow(FlowState::Translated) => "ct status dnat".to_owned(),
            Self::OneIn(count) => format!("numgen random mod {count} == 0"),
            Self::Marked(bits) => format!("meta mark & {bits:#x} != 0"),
            Self::In(fields, set) => format!("{} @{}", key(fields), set.name),
            Self::Mark(bits) => format!("meta mark set meta mark | {bits:#x}"),
            Self::Unmark(bits) => format!("meta mark set meta mark & {:#x}", !bits),
            Self::Remember(fields, set, timeout) => {
                format!("update @{} {{ {} timeout {}s }}", set.name, key(fields), timeout.as_secs())
            }
            Self::Dispatch(fields, map) => format!("{} vmap @{}", key(fields), map.name),
            Self::TranslateBy(fields, map) => format!("dnat {family} to {} map @{}", key(fields), map.name),
            Self::Translate(target) => format!("dnat to {target}"),
            Self::Masquerade => "masquerade fully-random".to_owned(),
            Self::Reject => "reject".to_owned(),
            Self::ResetTcp => "reject with tcp reset".to_owned(),
            Self::TcpFlags { value, mask } => format!("tcp flags & {mask:#x} == {value:#x}"),
            Self::ConnectionMark { value, mask } => format!("ct mark & {mask:#x} == {value:#x}"),
            Self::SetConnectionMark { value: 0, mask } => format!("ct mark set ct mark & {:#x}", !mask),
            Self::SetConnectionMark { value, mask } => {
                format!("ct mark set ct mark & {:#x} | {value:#x}", !mask)
            }
            Self::AllMarked(bits, are_set) => {
                format!("meta mark & {bits:#x} {} {bits:#x}", if *are_set { "==" } else { "!=" })
            }
            Self::Count => "counter".to_owned(),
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

/// Statements that run in order until a condition fails.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule(pub Vec<Statement>);

impl Rule {
    /// The same as that of a listed rule that does just this.
    pub(crate) fn fingerprint(&self, family: Family) -> u64 {
        let mut expressions = Writer::default();
        compile(family, self, &mut expressions);
        fingerprint(Attributes(expressions.bytes()))
    }

    /// The rule as `nft` reads it.
    pub fn text(&self, family: Family) -> String {
        self.0.iter().map(|statement| statement.text(family)).collect::<Vec<_>>().join(" ")
    }
}

impl<const N: usize> From<[Statement; N]> for Rule {
    fn from(statements: [Statement; N]) -> Self {
        Self(statements.into())
    }
}
