//! The elements of sets and maps.

use std::fmt::{self, Debug, Formatter};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use arcstr::ArcStr;

use super::code::{self, data, element};
use super::expression::{read_verdict, write_value, write_verdict};
use super::set::udata;
use super::{Field, Set};
use crate::verdict::Verdict;
use crate::{Family, Protocol};
use netlink::wire::{self, Attributes, Writer};

/// The size of the kernel's registers, and so of any key.
const MAX_KEY_LEN: usize = 64;
/// The longest comment that `nft` accepts, and so can load again from its own listing.
const MAX_COMMENT_LEN: usize = 128;
const UDATA_COMMENT: u8 = 0;
const CATCH_ALL: u32 = 0x2;

/// The key of an element, built field by field. Keys sort by their bytes, so numbers do not sort by value.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    bytes: [u8; MAX_KEY_LEN],
    len: u8,
}

impl Default for Key {
    fn default() -> Self {
        Self { bytes: [0; MAX_KEY_LEN], len: 0 }
    }
}

impl Key {
    pub(super) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        (bytes.len() <= MAX_KEY_LEN).then(|| Self::default().append(bytes))
    }

    /// Appends an address.
    pub fn address(self, address: IpAddr) -> Self {
        self.append(&wire::address_bytes(address))
    }

    /// Appends a transport protocol.
    pub fn protocol(self, protocol: Protocol) -> Self {
        self.byte(protocol as u8)
    }

    /// Appends a port.
    pub fn port(self, port: u16) -> Self {
        self.append(&port.to_be_bytes())
    }

    /// Appends the value of a [`Field::Numgen`] or [`Field::Constant`].
    pub fn number(self, number: u32) -> Self {
        self.append(&number.to_ne_bytes())
    }

    /// Appends two numbers: the high half, and the low one.
    pub fn long_number(self, number: u64) -> Self {
        self.number((number >> 32) as u32).number(number as u32)
    }

    /// Appends the value of a [`Field::HeaderByte`].
    pub fn byte(self, byte: u8) -> Self {
        self.append(&[byte])
    }

    fn append(mut self, field: &[u8]) -> Self {
        self.bytes[usize::from(self.len)..][..field.len()].copy_from_slice(field);
        self.len += field.len().next_multiple_of(4) as u8;
        self
    }

    /// The key as the kernel has it.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }

    /// Whether its first fields are those of `prefix`.
    pub fn starts_with(&self, prefix: &Self) -> bool {
        self.bytes().starts_with(prefix.bytes())
    }

    /// Reads the fields back, in the order in which they were appended.
    pub fn read(&self) -> KeyReader<'_> {
        KeyReader(self.bytes())
    }

    /// Its last field, as a number.
    pub fn last_number(&self) -> Option<u32> {
        self.bytes().last_chunk().map(|word| u32::from_ne_bytes(*word))
    }

    pub(super) fn text(&self, family: Family, set: &Set) -> String {
        let mut reader = self.read();
        let mut text = |field: &Field| match field {
            Field::L4proto => reader.protocol().map(|it| it.to_string()),
            Field::Dport | Field::Sport | Field::OriginalDport => reader.port().map(|it| it.to_string()),
            Field::Numgen(_) | Field::Constant(_) => reader.number().map(|it| it.to_string()),
            Field::HeaderByte(_) => reader.word().map(|[byte, ..]| byte.to_string()),
            _ => reader.address(family).map(|it| it.to_string()),
        };
        set.key
            .iter()
            .map(|field| text(field).unwrap_or_else(|| "?".to_owned()))
            .collect::<Vec<_>>()
            .join(" . ")
    }
}

impl Debug for Key {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "Key({:02x?})", self.bytes())
    }
}

/// Takes the fields of a [`Key`] from its front. Each method gives `None` if the next is not of its kind.
pub struct KeyReader<'a>(&'a [u8]);

impl KeyReader<'_> {
    /// An address.
    pub fn address(&mut self, family: Family) -> Option<IpAddr> {
        wire::read_address(self.0.split_off(..family.address_len())?)
    }

    /// A transport protocol.
    pub fn protocol(&mut self) -> Option<Protocol> {
        Protocol::from_number(self.word()?[0])
    }

    /// A port.
    pub fn port(&mut self) -> Option<u16> {
        self.word().map(|[high, low, ..]| u16::from_be_bytes([high, low]))
    }

    /// A number.
    pub fn number(&mut self) -> Option<u32> {
        self.word().map(u32::from_ne_bytes)
    }

    /// What [`Key::long_number`] appended.
    pub fn long_number(&mut self) -> Option<u64> {
        Some(u64::from(self.number()?) << 32 | u64::from(self.number()?))
    }

    fn word(&mut self) -> Option<[u8; 4]> {
        self.0.split_off(..4)?.try_into().ok()
    }
}

/// What a map gives for a key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    /// No value, as in a set. Also stands for a listed value of a type that this crate never writes.
    None,
    /// An address and port.
    AddrPort(SocketAddr),
    /// A chain to jump to.
    Jump(String),
}

impl Value {
    pub(super) fn target_key(target: SocketAddr) -> Key {
        Key::default().address(target.ip()).port(target.port())
    }

    pub(super) fn read_target(bytes: &[u8]) -> Option<SocketAddr> {
        let (address, &[high, low, ..]) = bytes.split_last_chunk::<4>()?;
        Some(SocketAddr::new(wire::read_address(address)?, u16::from_be_bytes([high, low])))
    }
}

/// A member of a set or map.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Element {
    /// The key. It is empty for a catch-all element (`*`), which matches every packet.
    pub key: Key,
    /// The value, in a map.
    pub value: Value,
    comment: Option<ArcStr>,
    seconds_left: u32,
}

impl Element {
    /// An element with no comment.
    pub fn new(key: Key, value: Value) -> Self {
        Self { key, value, comment: None, seconds_left: 0 }
    }

    /// Adds a comment. It is truncated, and characters that `nft` could not load again become `?`.
    pub fn with_comment(mut self, comment: &ArcStr) -> Self {
        let is_plain = |character: char| matches!(character, ' '..='~') && !matches!(character, '"' | '\\');
        self.comment = Some(if comment.len() <= MAX_COMMENT_LEN && comment.chars().all(is_plain) {
            comment.clone()
        } else {
            let plain = comment.chars().map(|character| if is_plain(character) { character } else { '?' });
            plain.take(MAX_COMMENT_LEN).collect::<String>().into()
        });
        self
    }

    /// Makes it expire, in a [dynamic](super::SetKind::Dynamic) set.
    pub fn with_timeout(self, seconds: u32) -> Self {
        Self { seconds_left: seconds, ..self }
    }

    /// The seconds until it expires, rounded up, as of when it was listed. 0 if it does not expire.
    pub fn seconds_left(&self) -> u32 {
        self.seconds_left
    }

    /// Its comment.
    pub fn comment(&self) -> Option<&str> {
        self.comment.as_deref()
    }

    pub(super) fn text(&self, family: Family, set: &Set) -> String {
        let comment = self.comment().map(|comment| format!(" comment \"{comment}\"")).unwrap_or_default();
        let value = match &self.value {
            Value::None => String::new(),
            Value::AddrPort(target) => format!(" : {} . {}", target.ip(), target.port()),
            Value::Jump(chain) => format!(" : jump {chain}"),
        };
        let timeout =
            if self.seconds_left > 0 { format!(" timeout {}s", self.seconds_left) } else { String::new() };
        format!("{}{timeout}{comment}{value}", self.key.text(family, set))
    }

    /// An upper bound on the number of bytes that `encode` writes.
    pub(super) fn encoded_len(&self) -> usize {
        let value_len = match &self.value {
            Value::None => 0,
            Value::AddrPort(target) => 12 + Family::of(target.ip()).address_len(),
            Value::Jump(chain) => 24 + chain.len(),
        };
        let timeout_len = if self.seconds_left > 0 { 12 } else { 0 };
        12 + self.key.bytes().len()
            + timeout_len
            + value_len
            + self.comment().map_or(0, |comment| 10 + comment.len())
    }

    pub(super) fn encode(&self, writer: &mut Writer) {
        encode_key(&self.key, writer, |writer| {
            match &self.value {
                Value::None => {}
                Value::AddrPort(target) => {
                    write_value(writer, element::DATA, Value::target_key(*target).bytes())
                }
                Value::Jump(chain) => write_verdict(writer, element::DATA, data::JUMP, Some(chain)),
            }
            if self.seconds_left > 0 {
                writer.raw(element::TIMEOUT, &(u64::from(self.seconds_left) * 1000).to_be_bytes());
            }
            if let Some(comment) = self.comment() {
                writer.raw(element::USER_DATA, &comment_udata(comment));
            }
        });
    }
}

pub(super) fn encode_key(key: &Key, writer: &mut Writer, rest: impl FnOnce(&mut Writer)) {
    writer.nested(code::MEMBER, |writer| {
        if key.bytes().is_empty() {
            writer.number(element::FLAGS, CATCH_ALL);
        } else {
            write_value(writer, element::KEY, key.bytes());
        }
        rest(writer);
    });
}

pub(crate) fn decode_list(message: Attributes<'_>) -> impl Iterator<Item = Element> {
    message.nested(element::LIST).members().filter_map(|member| {
        let key = Key::from_bytes(member.nested(element::KEY).raw(data::VALUE).unwrap_or_default())?;
        let value = member.nested(element::DATA);
        let value = match (read_verdict(value), value.raw(data::VALUE).and_then(Value::read_target)) {
            (Some(Verdict::Jump(chain)), _) => Value::Jump(chain.into()),
            (_, Some(target)) => Value::AddrPort(target),
            _ => Value::None,
        };
        let comment = member.raw(element::USER_DATA).and_then(read_comment).map(ArcStr::from);
        let milliseconds = member.array(element::EXPIRATION).map(u64::from_be_bytes);
        let seconds_left = milliseconds.map_or(0, |it| u32::try_from(it / 1000 + 1).unwrap_or(u32::MAX));
        Some(Element { key, value, comment, seconds_left })
    })
}

/// An element's counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counter {
    /// The element's key.
    pub key: Key,
    /// How many packets have met the element.
    pub packets: u64,
    /// The time until the element expires. Zero if it never does.
    pub time_left: Duration,
}

/// The counters of those elements that have one.
pub(super) fn decode_counters(message: Attributes<'_>) -> impl Iterator<Item = Counter> {
    let packets = 2;
    message.nested(element::LIST).members().filter_map(move |member| {
        let counter = member.nested(element::EXPRESSION).nested(code::rule::EXPRESSION_DATA);
        Some(Counter {
            key: Key::from_bytes(member.nested(element::KEY).raw(data::VALUE)?)?,
            packets: u64::from_be_bytes(counter.array(packets)?),
            time_left: Duration::from_millis(member.array(element::EXPIRATION).map_or(0, u64::from_be_bytes)),
        })
    })
}

pub(super) fn comment_udata(comment: &str) -> Vec<u8> {
    udata(UDATA_COMMENT, &[comment.as_bytes(), &[0]].concat())
}

/// Finds the comment among the entries of an object's user data.
pub(crate) fn read_comment(mut entries: &[u8]) -> Option<&str> {
    loop {
        let (&[kind, len], rest) = entries.split_first_chunk()?;
        let (value, rest) = rest.split_at_checked(len.into())?;
        if kind == UDATA_COMMENT {
            return std::str::from_utf8(value.strip_suffix(&[0])?).ok();
        }
        entries = rest;
    }
}
