//! The netlink wire format: messages that hold trees of attributes.

use std::net::IpAddr;

use rustix::io::Errno;

pub const REQUEST: u16 = 0x1;
pub const ACKNOWLEDGE: u16 = 0x4;
/// On a deletion: fail, rather than delete what is inside too.
pub const NOT_RECURSIVE: u16 = 0x100;
pub const EXCLUSIVE: u16 = 0x200;
pub const DUMP: u16 = 0x300;
pub const CREATE: u16 = 0x400;
pub const APPEND: u16 = 0x800;
/// Marks an attribute as holding others. Conntrack insists on it; nftables neither needs nor echoes it.
pub const NESTED: u16 = 0x8000;

const ERROR: u16 = 2;
const DONE: u16 = 3;
const HEADER_LEN: usize = 16;
const NETFILTER_HEADER_LEN: usize = 4;
const TYPE_MASK: u16 = 0x3fff;

/// Builds consecutive messages in one buffer.
#[derive(Default)]
pub struct Writer {
    bytes: Vec<u8>,
    last_message: usize,
}

/// What precedes a message's attributes.
#[derive(Clone, Copy, Default)]
pub struct Header {
    pub kind: u16,
    pub flags: u16,
    pub sequence: u32,
    pub family: u8,
    pub resource: u16,
}

impl Writer {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn message(&mut self, header: Header, attributes: impl FnOnce(&mut Self)) {
        let [high, low] = header.resource.to_be_bytes();
        self.message_with(header, &[header.family, 0, high, low], attributes);
    }

    /// A message in which `fixed` precedes the attributes, in place of netfilter's header.
    pub fn message_with(&mut self, header: Header, fixed: &[u8], attributes: impl FnOnce(&mut Self)) {
        let start = self.bytes.len();
        self.last_message = start;
        self.bytes.extend([0; 4]);
        self.bytes.extend(header.kind.to_ne_bytes());
        self.bytes.extend((header.flags | REQUEST).to_ne_bytes());
        self.bytes.extend(header.sequence.to_ne_bytes());
        self.bytes.extend([0; 4]);
        self.bytes.extend(fixed);
        attributes(self);
        let len = (self.bytes.len() - start) as u32;
        self.bytes[start..start + 4].copy_from_slice(&len.to_ne_bytes());
    }

    /// Asks the kernel to confirm the message that was written last.
    pub fn acknowledge_last(&mut self) {
        let flags = &mut self.bytes[self.last_message + 6..][..2];
        let with_request = u16::from_ne_bytes([flags[0], flags[1]]) | ACKNOWLEDGE;
        flags.copy_from_slice(&with_request.to_ne_bytes());
    }

    /// An attribute whose content, under 64 KiB, `fill` writes.
    pub fn nested(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) -> &mut Self {
        let start = self.bytes.len();
        self.bytes.extend([0; 2]);
        self.bytes.extend(kind.to_ne_bytes());
        fill(self);
        let len = u16::try_from(self.bytes.len() - start).expect("callers bound their attributes");
        self.bytes[start..start + 2].copy_from_slice(&len.to_ne_bytes());
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        self
    }

    pub fn raw(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        self.nested(kind, |writer| writer.bytes.extend_from_slice(value))
    }

    pub fn text(&mut self, kind: u16, value: &str) -> &mut Self {
        self.nested(kind, |writer| writer.bytes.extend(value.bytes().chain([0])))
    }

    pub fn number(&mut self, kind: u16, value: u32) -> &mut Self {
        self.raw(kind, &value.to_be_bytes())
    }
}

/// One message from the kernel.
pub struct Message<'a> {
    pub kind: u16,
    pub sequence: u32,
    body: &'a [u8],
}

impl<'a> Message<'a> {
    pub fn family(&self) -> u8 {
        self.body.first().copied().unwrap_or(0)
    }

    pub fn attributes(&self) -> Attributes<'a> {
        Attributes(self.body.get(NETFILTER_HEADER_LEN..).unwrap_or_default())
    }

    /// The header of `N` bytes that a routing message has, and the attributes after it.
    pub fn split<const N: usize>(&self) -> Option<(&'a [u8; N], Attributes<'a>)> {
        self.body.split_first_chunk().map(|(fixed, rest)| (fixed, Attributes(rest)))
    }

    /// Whether this ends a reply, as an acknowledgement, an error or the end of a dump does.
    pub fn is_last(&self) -> bool {
        matches!(self.kind, ERROR | DONE)
    }

    pub fn error(&self) -> Option<Errno> {
        let code = i32::from_ne_bytes(*self.body.first_chunk()?);
        (self.is_last() && (-4095..0).contains(&code)).then(|| Errno::from_raw_os_error(-code))
    }
}

/// The messages in a datagram, up to the first that is malformed.
pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let header: &[u8; HEADER_LEN] = datagram.first_chunk()?;
        let len = u32::from_ne_bytes(*header.first_chunk()?) as usize;
        let message = Message {
            kind: u16::from_ne_bytes([header[4], header[5]]),
            sequence: u32::from_ne_bytes(*header[8..].first_chunk()?),
            body: datagram.get(HEADER_LEN..len)?,
        };
        datagram = datagram.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// A run of attributes, read up to the first that is malformed.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn iter(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let &[len_0, len_1, kind_0, kind_1] = rest.first_chunk()?;
            let len = usize::from(u16::from_ne_bytes([len_0, len_1]));
            let value = rest.get(4..len)?;
            rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
            Some((u16::from_ne_bytes([kind_0, kind_1]) & TYPE_MASK, value))
        })
    }

    /// The members of a list.
    pub fn members(self) -> impl Iterator<Item = Self> {
        self.iter().map(|(_, value)| Self(value))
    }

    pub fn raw(self, kind: u16) -> Option<&'a [u8]> {
        self.iter().find(|(found, _)| *found == kind).map(|(_, value)| value)
    }

    /// The attributes within one; none when it is absent.
    pub fn nested(self, kind: u16) -> Self {
        Self(self.raw(kind).unwrap_or_default())
    }

    pub fn text(self, kind: u16) -> Option<&'a str> {
        std::str::from_utf8(self.raw(kind)?.split(|byte| *byte == 0).next()?).ok()
    }

    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.raw(kind)?.try_into().ok()
    }

    pub fn number(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_be_bytes)
    }

    /// A number in the machine's own byte order, as routing messages have them.
    pub fn native(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_ne_bytes)
    }
}

/// An address in network order, in the first 4 or all 16 bytes.
pub fn address_bytes(address: IpAddr) -> ([u8; 16], usize) {
    match address {
        IpAddr::V4(address) => ((u128::from(address.to_bits()) << 96).to_be_bytes(), 4),
        IpAddr::V6(address) => (address.octets(), 16),
    }
}

/// The address that exactly fills `bytes`.
pub fn read_address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}
