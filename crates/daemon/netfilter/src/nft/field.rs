//! The expressions from which a set's key is concatenated.

use std::fmt::{self, Display, Formatter};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU32;

use ipnet::IpNet;

use crate::Family;

/// A packet's source or destination.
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

/// One expression in the key with which a packet is looked up in a set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// `ip saddr` or `ip daddr`.
    Address(Side),
    /// `ip saddr & NETMASK`: the first address of the source's network with this prefix length.
    SourceNetworkStart(u8),
    /// `ip saddr | HOSTMASK`: the last address of the source's network with this prefix length.
    SourceNetworkEnd(u8),
    /// `meta l4proto`.
    L4proto,
    /// `th dport`.
    Dport,
    /// `th sport`.
    Sport,
    /// `ct original ip daddr`: where the connection's first packet was addressed.
    OriginalDaddr,
    /// `ct original proto-dst`. It must follow a `meta l4proto`.
    OriginalDport,
    /// `numgen random mod N`.
    Numgen(u32),
    /// `numgen random mod MODULUS offset OFFSET`.
    #[allow(missing_docs)]
    Random { modulus: u32, offset: u32 },
    /// `numgen inc mod MODULUS offset OFFSET`. Each rule counts by itself, atomically, and starts again when it is written.
    #[allow(missing_docs)]
    Counter { modulus: u32, offset: u32 },
    /// `jhash ip saddr mod MODULUS seed SEED offset OFFSET`.
    #[allow(missing_docs)]
    SourceHash { modulus: u32, seed: NonZeroU32, offset: u32 },
    /// `numgen random mod 1 offset N`, which is always N. A concatenation cannot hold a literal.
    Constant(u32),
    /// `@nh,OFFSET,8`: the byte at this offset in the IP header.
    HeaderByte(u8),
}

impl Field {
    /// The field's size in a key, where each field is padded to a multiple of four bytes.
    pub(super) fn padded_len(self, family: Family) -> usize {
        match self {
            Self::Address(_)
            | Self::OriginalDaddr
            | Self::SourceNetworkStart(_)
            | Self::SourceNetworkEnd(_) => family.address_len(),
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
        Field::L4proto => "meta l4proto".to_owned(),
        Field::Dport => "th dport".to_owned(),
        Field::Sport => "th sport".to_owned(),
        Field::OriginalDaddr => format!("ct original {family} daddr"),
        Field::OriginalDport => "ct original proto-dst".to_owned(),
        Field::Numgen(modulus) => format!("numgen random mod {modulus}"),
        Field::Random { modulus, offset } => format!("numgen random mod {modulus} offset {offset}"),
        Field::Counter { modulus, offset } => format!("numgen inc mod {modulus} offset {offset}"),
        Field::SourceHash { modulus, seed, offset } => {
            format!("jhash {family} saddr mod {modulus} seed {seed:#x} offset {offset}")
        }
        Field::Constant(value) => format!("numgen random mod 1 offset {value}"),
        Field::HeaderByte(offset) => format!("@nh,{},8", u32::from(offset) * 8),
    };
    key.iter().map(text).collect::<Vec<_>>().join(" . ")
}
