//! The definitions of sets and maps.

use std::borrow::Cow;

use super::code::set as code;
use super::field::key_text;
use super::{Field, Side};
use crate::Family;
use netlink::wire::{Attributes, Writer};

const ANONYMOUS: u32 = 0x1;
const MAP: u32 = 0x8;
const TIMEOUT: u32 = 0x10;
const DYNAMIC: u32 = 0x20;
const VERDICT_TYPE: u32 = 0xffff_ff00;
/// The type that `nft` declares for a bare number in a key. Old releases such as 0.9.8 abort when they list it, so
/// this crate declares [`MARK_TYPE`] instead, which they can print. Later releases go by the `typeof` user data.
const INTEGER_TYPE: u32 = 4;
const MARK_TYPE: u32 = 19;
/// The size limit that the kernel gives a dynamic set that declares none. It is left undeclared, because declaring
/// it would allocate the whole 2 MiB hash table, which the kernel would then scan for expired keys every second.
const DYNAMIC_SIZE: u32 = 65_535;
const SMALL_SIZE: u32 = 512;
const ADDR_PORT: &[Field] = &[Field::Address(Side::Destination), Field::Dport];

/// A named set or map. One definition serves both families.
#[derive(Debug, PartialEq, Eq)]
pub struct Set {
    /// The name as `nft` reads it. See also [`Self::kernel_name`].
    pub name: &'static str,
    /// The fields of its keys: at most five, which is all that `nft` can print.
    pub key: &'static [Field],
    /// Whether it is a map, and of what.
    pub kind: SetKind,
}

/// The kinds of sets and maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetKind {
    /// A plain set.
    Plain,
    /// A map to an address and port, for `dnat`.
    AddrPortMap,
    /// A map to `jump` verdicts, for `vmap`. Adding to it makes the kernel validate the whole table again.
    VerdictMap,
    /// A set with `flags dynamic,timeout`, which rules fill with `update`. It holds up to 65,535 keys.
    Dynamic,
    /// The same, for up to 512 keys. It is quick to list, whatever packets do.
    SmallDynamic,
}

impl SetKind {
    /// How many keys rules can add. `None` for a set that they never add to.
    pub fn dynamic_size(self) -> Option<usize> {
        match self {
            Self::Dynamic => Some(DYNAMIC_SIZE as usize),
            Self::SmallDynamic => Some(SMALL_SIZE as usize),
            Self::Plain | Self::AddrPortMap | Self::VerdictMap => None,
        }
    }

    /// Whether packets decide what is in the set.
    pub fn is_dynamic(self) -> bool {
        self.dynamic_size().is_some()
    }
}

/// The properties of a set that the kernel enforces. Two definitions are the same if these are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SetSpec {
    flags: u32,
    key_type: u32,
    key_len: u32,
    data_type: u32,
    size: u32,
}

impl SetSpec {
    pub fn decode(set: Attributes<'_>) -> Self {
        let number = |kind| set.number(kind).unwrap_or(0);
        let size = set.nested(code::DESCRIPTION).number(code::DESCRIPTION_SIZE).unwrap_or(0);
        Self {
            flags: number(code::FLAGS),
            key_type: with_marks_for_integers(number(code::KEY_TYPE)),
            key_len: number(code::KEY_LEN),
            data_type: number(code::DATA_TYPE),
            size: if size == 0 && number(code::FLAGS) & DYNAMIC != 0 { DYNAMIC_SIZE } else { size },
        }
    }

    /// Whether the set is part of one rule, and is deleted with it.
    pub fn is_anonymous(self) -> bool {
        self.flags & ANONYMOUS != 0
    }
}

impl Set {
    /// The set's name in the kernel: `name`, with a trailing space if the key holds a bare number.
    ///
    /// The space keeps `nft list ruleset | nft -f -` working, which matters because the saved file may be the
    /// host's firewall, and one error fails all of it. Loading such a set over the existing one would fail for
    /// three reasons: `nft` declares a different key type, `nft` 1.0.6 cannot use `dnat` with a map that the same
    /// file did not create, and the kernel refuses an element whose value has changed since. `nft` prints the space
    /// but drops it when reading, so the file creates a separate copy of the set instead.
    pub fn kernel_name(&self) -> Cow<'static, str> {
        if self.needs_typeof() { format!("{} ", self.name).into() } else { self.name.into() }
    }

    pub(super) fn spec(&self, family: Family) -> SetSpec {
        let (flags, data_type, size) = match self.kind {
            SetKind::Plain => (0, 0, 0),
            SetKind::AddrPortMap => (MAP, type_number(family, ADDR_PORT), 0),
            SetKind::VerdictMap => (MAP, VERDICT_TYPE, 0),
            SetKind::Dynamic => (TIMEOUT | DYNAMIC, 0, DYNAMIC_SIZE),
            SetKind::SmallDynamic => (TIMEOUT | DYNAMIC, 0, SMALL_SIZE),
        };
        SetSpec {
            flags,
            key_type: type_number(family, self.key),
            key_len: len(family, self.key),
            data_type,
            size,
        }
    }

    pub(super) fn encode(&self, family: Family, id: u32, writer: &mut Writer) {
        let spec = self.spec(family);
        writer.text(code::NAME, &self.kernel_name()).number(code::ID, id).number(code::FLAGS, spec.flags);
        writer.number(code::KEY_TYPE, spec.key_type).number(code::KEY_LEN, spec.key_len);
        match self.kind {
            SetKind::Plain | SetKind::Dynamic => &mut *writer,
            SetKind::SmallDynamic => {
                writer.nested(code::DESCRIPTION, |it| _ = it.number(code::DESCRIPTION_SIZE, spec.size))
            }
            SetKind::AddrPortMap => {
                writer.number(code::DATA_TYPE, spec.data_type).number(code::DATA_LEN, len(family, ADDR_PORT))
            }
            SetKind::VerdictMap => writer.number(code::DATA_TYPE, spec.data_type),
        };
        if self.needs_typeof() {
            let (key_typeof, data_typeof) = (3, 4);
            let mut entries = udata(key_typeof, &typeof_udata(family, self.key));
            if self.kind == SetKind::AddrPortMap {
                entries.extend(udata(data_typeof, &typeof_udata(family, ADDR_PORT)));
            }
            writer.raw(code::USER_DATA, &entries);
        }
    }

    /// Whether the set must be declared with `typeof`, because `nft` has no type name for a bare number.
    fn needs_typeof(&self) -> bool {
        self.key.iter().any(|field| datatype(Family::Ipv4, *field).1.is_none())
    }

    pub(super) fn keyword(&self) -> &'static str {
        if matches!(self.kind, SetKind::AddrPortMap | SetKind::VerdictMap) { "map" } else { "set" }
    }

    pub(super) fn definition(&self, family: Family) -> String {
        let describe = |fields: &[Field]| {
            if self.needs_typeof() {
                return key_text(family, fields);
            }
            fields.iter().filter_map(|field| datatype(family, *field).1).collect::<Vec<_>>().join(" . ")
        };
        let rest = match self.kind {
            SetKind::Plain => String::new(),
            SetKind::AddrPortMap => format!(" : {}", describe(ADDR_PORT)),
            SetKind::VerdictMap => " : verdict".to_owned(),
            SetKind::Dynamic => "; flags dynamic,timeout".to_owned(),
            SetKind::SmallDynamic => format!("; size {SMALL_SIZE}; flags dynamic,timeout"),
        };
        format!("{} {}{rest};", if self.needs_typeof() { "typeof" } else { "type" }, describe(self.key))
    }
}

/// The number and name of `nft`'s type for a field.
fn datatype(family: Family, field: Field) -> (u32, Option<&'static str>) {
    match field {
        Field::Address(_)
        | Field::OriginalDaddr
        | Field::SourceNetworkStart(_)
        | Field::SourceNetworkEnd(_) => family.choose((7, Some("ipv4_addr")), (8, Some("ipv6_addr"))),
        Field::L4proto => (12, Some("inet_proto")),
        Field::Dport | Field::Sport | Field::OriginalDport => (13, Some("inet_service")),
        Field::Numgen(_)
        | Field::Random { .. }
        | Field::Counter { .. }
        | Field::SourceHash { .. }
        | Field::Constant(_)
        | Field::HeaderByte(_) => (MARK_TYPE, None),
    }
}

fn type_number(family: Family, fields: &[Field]) -> u32 {
    fields.iter().fold(0, |packed, field| packed << 6 | datatype(family, *field).0)
}

/// Replaces [`INTEGER_TYPE`] in a concatenated type, so that a set which `nft` saved and restored compares equal.
fn with_marks_for_integers(packed: u32) -> u32 {
    let fields = (0..5).rev().map(|index| packed >> (6 * index) & 0x3f);
    fields.fold(0, |packed, field| packed << 6 | if field == INTEGER_TYPE { MARK_TYPE } else { field })
}

fn len(family: Family, fields: &[Field]) -> u32 {
    fields.iter().map(|field| field.padded_len(family) as u32).sum()
}

/// Encodes one type-length-value entry of user data, which the kernel stores for `nft` without reading it.
pub(super) fn udata(kind: u8, value: &[u8]) -> Vec<u8> {
    [&[kind, value.len() as u8], value].concat()
}

/// Encodes a concatenation as `nft` does in the user data for `typeof`. The numbers are `nft`'s internal ids of
/// expressions, protocols and header fields.
fn typeof_udata(family: Family, fields: &[Field]) -> Vec<u8> {
    let (payload, meta, concatenation, numgen) = (7u32, 9, 13, 23);
    let expression = |kind: u32, body: &[u8]| [udata(0, &kind.to_ne_bytes()), udata(1, body)].concat();
    let numbered =
        |parts: Vec<Vec<u8>>| (0..).zip(parts).flat_map(|(index, part)| udata(index, &part)).collect();
    let part = |field: &Field| {
        let (kind, arguments): (u32, Vec<u32>) = match *field {
            Field::Address(Side::Destination) | Field::OriginalDaddr => {
                (payload, family.choose([12, 12], [13, 9]).into())
            }
            Field::Address(Side::Source) | Field::SourceNetworkStart(_) | Field::SourceNetworkEnd(_) => {
                (payload, family.choose([12, 11], [13, 8]).into())
            }
            Field::L4proto => (meta, vec![16]),
            Field::Dport | Field::OriginalDport => (payload, vec![11, 2]),
            Field::Sport => (payload, vec![11, 1]),
            Field::Numgen(modulus) => (numgen, vec![1, modulus, 0]),
            // Only the type matters, and these are all numbers.
            Field::Random { .. } | Field::Counter { .. } | Field::SourceHash { .. } => {
                (numgen, vec![1, 1, 0])
            }
            Field::Constant(value) => (numgen, vec![1, 1, value]),
            Field::HeaderByte(offset) => (payload, vec![0, 0, 2, u32::from(offset) * 8, 8]),
        };
        let body: Vec<u8> =
            numbered(arguments.iter().map(|argument| argument.to_ne_bytes().into()).collect());
        expression(kind, &body)
    };
    expression(concatenation, &numbered(fields.iter().map(part).collect()))
}
