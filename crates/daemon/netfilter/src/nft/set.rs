//! The definitions of sets and maps.

use std::borrow::Cow;

use super::code::set as code;
use super::rule::key_text;
use super::{Field, Side};
use crate::Family;
use crate::wire::{Attributes, Writer};

const ANONYMOUS: u32 = 0x1;
const MAP: u32 = 0x8;
const TIMEOUT: u32 = 0x10;
const DYNAMIC: u32 = 0x20;
const VERDICT_TYPE: u32 = 0xffff_ff00;
/// `nft` declares a bare number as an integer, on which old releases such as 0.9.8 abort. We declare a mark, which
/// they can print, and later releases go by the `typeof` note instead.
const INTEGER_TYPE: u32 = 4;
const MARK_TYPE: u32 = 19;
/// The kernel gives this limit to a set without one as soon as a rule fills it. Declaring it would also allocate
/// the whole hash table, 2 MiB, and have the kernel search that for expired keys every second.
const RECENT_SIZE: u32 = 65_535;
const TARGET: &[Field] = &[Field::Address(Side::Destination), Field::Port];

/// A named set or map. One definition serves both families.
#[derive(Debug, PartialEq, Eq)]
pub struct Set {
    /// Its name as `nft` reads it.
    pub name: &'static str,
    /// The fields of its keys: at most five, which is all that `nft` can print.
    pub key: &'static [Field],
    /// What it holds besides keys.
    pub kind: SetKind,
}

/// What a set holds besides keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetKind {
    /// Nothing.
    Plain,
    /// An address and port for each.
    Targets,
    /// A chain for each. Adding to such a map makes the kernel check the whole table again.
    Chains,
    /// A timeout for each. Packets fill it, up to 65,535 keys.
    Recent,
}

/// What the kernel enforces of a definition, and so what two must share to be the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    flags: u32,
    key_type: u32,
    key_len: u32,
    data_type: u32,
    size: u32,
}

impl Shape {
    pub fn decode(set: Attributes<'_>) -> Self {
        let number = |kind| set.number(kind).unwrap_or(0);
        let size = set.nested(code::DESCRIPTION).number(code::DESCRIPTION_SIZE).unwrap_or(0);
        Self {
            flags: number(code::FLAGS),
            key_type: with_marks_for_integers(number(code::KEY_TYPE)),
            key_len: number(code::KEY_LEN),
            data_type: number(code::DATA_TYPE),
            size: if size == 0 && number(code::FLAGS) & DYNAMIC != 0 { RECENT_SIZE } else { size },
        }
    }

    /// Whether it belongs to one rule, and goes when that does.
    pub fn is_anonymous(self) -> bool {
        self.flags & ANONYMOUS != 0
    }
}

impl Set {
    /// Its name in the kernel, which ends in a space if its key holds a bare number.
    ///
    /// `nft` cannot load its own listing of such a set while the set exists, and then loads none of the file, which
    /// may be the host's firewall. It declares another type than [`MARK_TYPE`], 1.0.6 cannot translate by a map that
    /// it did not create in the same file, and the kernel refuses a slot that has another endpoint by now. `nft`
    /// prints the space but does not read it, so the file makes a copy of the set instead.
    pub fn kernel_name(&self) -> Cow<'static, str> {
        if self.needs_typeof() { format!("{} ", self.name).into() } else { self.name.into() }
    }

    pub(super) fn shape(&self, family: Family) -> Shape {
        let (flags, data_type, size) = match self.kind {
            SetKind::Plain => (0, 0, 0),
            SetKind::Targets => (MAP, type_number(family, TARGET), 0),
            SetKind::Chains => (MAP, VERDICT_TYPE, 0),
            SetKind::Recent => (TIMEOUT | DYNAMIC, 0, RECENT_SIZE),
        };
        Shape {
            flags,
            key_type: type_number(family, self.key),
            key_len: len(family, self.key),
            data_type,
            size,
        }
    }

    pub(super) fn encode(&self, family: Family, id: u32, writer: &mut Writer) {
        let shape = self.shape(family);
        writer.text(code::NAME, &self.kernel_name()).number(code::ID, id).number(code::FLAGS, shape.flags);
        writer.number(code::KEY_TYPE, shape.key_type).number(code::KEY_LEN, shape.key_len);
        match self.kind {
            SetKind::Plain | SetKind::Recent => &mut *writer,
            SetKind::Targets => {
                writer.number(code::DATA_TYPE, shape.data_type).number(code::DATA_LEN, len(family, TARGET))
            }
            SetKind::Chains => writer.number(code::DATA_TYPE, shape.data_type),
        };
        if self.needs_typeof() {
            let (key_typeof, data_typeof) = (3, 4);
            let mut notes = note(key_typeof, &typeof_note(family, self.key));
            if self.kind == SetKind::Targets {
                notes.extend(note(data_typeof, &typeof_note(family, TARGET)));
            }
            writer.raw(code::USER_DATA, &notes);
        }
    }

    /// `nft` has no type name for a bare number, so it needs the expression to print one rightly.
    fn needs_typeof(&self) -> bool {
        self.key.iter().any(|field| datatype(Family::Ipv4, *field).1.is_none())
    }

    pub(super) fn keyword(&self) -> &'static str {
        if matches!(self.kind, SetKind::Targets | SetKind::Chains) { "map" } else { "set" }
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
            SetKind::Targets => format!(" : {}", describe(TARGET)),
            SetKind::Chains => " : verdict".to_owned(),
            SetKind::Recent => "; flags dynamic,timeout".to_owned(),
        };
        format!("{} {}{rest};", if self.needs_typeof() { "typeof" } else { "type" }, describe(self.key))
    }
}

/// The number and name of `nft`'s type for a field.
fn datatype(family: Family, field: Field) -> (u32, Option<&'static str>) {
    match field {
        Field::Address(_) | Field::SourceNetworkStart(_) | Field::SourceNetworkEnd(_) => {
            family.choose((7, Some("ipv4_addr")), (8, Some("ipv6_addr")))
        }
        Field::Protocol => (12, Some("inet_proto")),
        Field::Port | Field::SourcePort => (13, Some("inet_service")),
        Field::Random(_) | Field::Constant(_) | Field::HeaderByte(_) => (MARK_TYPE, None),
    }
}

fn type_number(family: Family, fields: &[Field]) -> u32 {
    fields.iter().fold(0, |packed, field| packed << 6 | datatype(family, *field).0)
}

/// A set that `nft` has saved and restored is still the same set.
fn with_marks_for_integers(packed: u32) -> u32 {
    let fields = (0..5).rev().map(|index| packed >> (6 * index) & 0x3f);
    fields.fold(0, |packed, field| packed << 6 | if field == INTEGER_TYPE { MARK_TYPE } else { field })
}

fn len(family: Family, fields: &[Field]) -> u32 {
    fields.iter().map(|field| field.padded_len(family) as u32).sum()
}

/// One entry of the user data in which `nft` keeps what the kernel has no use for.
pub(super) fn note(kind: u8, value: &[u8]) -> Vec<u8> {
    [&[kind, value.len() as u8], value].concat()
}

/// Describes a concatenation the way `nft` does for `typeof`, with its numbers for expressions and headers.
fn typeof_note(family: Family, fields: &[Field]) -> Vec<u8> {
    let (payload, meta, concatenation, numgen) = (7u32, 9, 13, 23);
    let expression = |kind: u32, body: &[u8]| [note(0, &kind.to_ne_bytes()), note(1, body)].concat();
    let numbered =
        |parts: Vec<Vec<u8>>| (0..).zip(parts).flat_map(|(index, part)| note(index, &part)).collect();
    let part = |field: &Field| {
        let (kind, arguments): (u32, Vec<u32>) = match *field {
            Field::Address(Side::Destination) => (payload, family.choose([12, 12], [13, 9]).into()),
            Field::Address(Side::Source) | Field::SourceNetworkStart(_) | Field::SourceNetworkEnd(_) => {
                (payload, family.choose([12, 11], [13, 8]).into())
            }
            Field::Protocol => (meta, vec![16]),
            Field::Port => (payload, vec![11, 2]),
            Field::SourcePort => (payload, vec![11, 1]),
            Field::Random(modulus) => (numgen, vec![1, modulus, 0]),
            Field::Constant(value) => (numgen, vec![1, 1, value]),
            Field::HeaderByte(offset) => (payload, vec![0, 0, 2, u32::from(offset) * 8, 8]),
        };
        let body: Vec<u8> =
            numbered(arguments.iter().map(|argument| argument.to_ne_bytes().into()).collect());
        expression(kind, &body)
    };
    expression(concatenation, &numbered(fields.iter().map(part).collect()))
}
