//! The netlink wire format: messages that hold trees of attributes. See netlink(7).

use std::net::IpAddr;
use std::ops::Deref;

use rustix::io::Errno;

const REQUEST: u16 = 0x1;
pub(crate) const ACKNOWLEDGE: u16 = 0x4;
/// `NLM_F_NONREC`: a deletion fails if the object is not empty.
pub const NOT_RECURSIVE: u16 = 0x100;
/// `NLM_F_EXCL`: fail if the object exists.
pub const EXCLUSIVE: u16 = 0x200;
/// `NLM_F_DUMP`: list all objects.
pub const DUMP: u16 = 0x300;
/// `NLM_F_CREATE`: create the object if it does not exist.
pub const CREATE: u16 = 0x400;
/// `NLM_F_APPEND`: add at the end of the list.
pub const APPEND: u16 = 0x800;
/// `NLA_F_NESTED`: the attribute holds other attributes. Conntrack requires the flag; nftables ignores it.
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
#[derive(Clone, Copy)]
pub struct Header<'a> {
    /// The message type.
    pub kind: u16,
    /// `NLM_F_*` flags. `NLM_F_REQUEST` is always added.
    pub flags: u16,
    /// The number by which replies refer to the message.
    pub sequence: u32,
    /// The protocol's own fixed header, such as `nfgenmsg` or `ifinfomsg`.
    pub fixed: &'a [u8],
}

impl<'a> Header<'a> {
    /// A header with sequence number 0.
    pub fn new(kind: u16, flags: u16, fixed: &'a [u8]) -> Self {
        Self { kind, flags, sequence: 0, fixed }
    }
}

impl Writer {
    /// Everything written so far.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Appends a message.
    pub fn message(&mut self, header: Header<'_>, attributes: impl FnOnce(&mut Self)) {
        let start = self.bytes.len();
        self.last_message = start;
        self.bytes.extend([0; 4]);
        self.bytes.extend(header.kind.to_ne_bytes());
        self.bytes.extend((header.flags | REQUEST).to_ne_bytes());
        self.bytes.extend(header.sequence.to_ne_bytes());
        self.bytes.extend([0; 4]);
        self.bytes.extend(header.fixed);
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

    /// Appends an attribute whose content `fill` writes. The content must be under 64 KiB.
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

    /// Appends bytes that are no attribute, such as a fixed header nested in one.
    pub fn extend(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    /// Appends an attribute that holds these bytes.
    pub fn raw(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        self.nested(kind, |writer| writer.bytes.extend_from_slice(value))
    }

    /// Appends a NUL-terminated string attribute.
    pub fn text(&mut self, kind: u16, value: &str) -> &mut Self {
        self.nested(kind, |writer| writer.bytes.extend(value.bytes().chain([0])))
    }

    /// Appends a number in network byte order, as netfilter has them.
    pub fn number(&mut self, kind: u16, value: u32) -> &mut Self {
        self.raw(kind, &value.to_be_bytes())
    }
}

/// One message from the kernel.
pub struct Message<'a> {
    /// The message type.
    pub kind: u16,
    /// Its `NLM_F_*` flags.
    pub flags: u16,
    /// The sequence number of the request that it answers.
    pub sequence: u32,
    body: &'a [u8],
}

impl<'a> Message<'a> {
    /// The address family, which is the first byte of every fixed header.
    pub fn family(&self) -> u8 {
        self.body.first().copied().unwrap_or(0)
    }

    /// The attributes of a netfilter or generic netlink message.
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

    /// The error that this message reports, if any.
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
            flags: u16::from_ne_bytes([header[6], header[7]]),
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
    /// The type and value of each attribute.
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

    /// The value of the first attribute of this type.
    pub fn raw(self, kind: u16) -> Option<&'a [u8]> {
        self.iter().find(|(found, _)| *found == kind).map(|(_, value)| value)
    }

    /// The attributes nested in one attribute. Empty if it is absent.
    pub fn nested(self, kind: u16) -> Self {
        Self(self.raw(kind).unwrap_or_default())
    }

    /// A string attribute, if it is UTF-8.
    pub fn text(self, kind: u16) -> Option<&'a str> {
        std::str::from_utf8(self.raw(kind)?.split(|byte| *byte == 0).next()?).ok()
    }

    /// An attribute of exactly `N` bytes.
    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.raw(kind)?.try_into().ok()
    }

    /// A number in network byte order, as netfilter has them.
    pub fn number(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_be_bytes)
    }

    /// A number in the machine's own byte order, as routing messages have them.
    pub fn native(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_ne_bytes)
    }
}

/// The bytes of an address in network order.
pub fn address_bytes(address: IpAddr) -> impl Deref<Target = [u8]> {
    /// Avoids an allocation, since this runs for every endpoint.
    struct Octets([u8; 16], usize);
    impl Deref for Octets {
        type Target = [u8];
        fn deref(&self) -> &[u8] {
            &self.0[..self.1]
        }
    }
    match address {
        IpAddr::V4(address) => Octets((u128::from(address.to_bits()) << 96).to_be_bytes(), 4),
        IpAddr::V6(address) => Octets(address.octets(), 16),
    }
}

/// The text before the first NUL.
pub fn c_string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

/// The address that exactly fills `bytes`.
pub fn read_address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(kind: u16, fixed: &[u8], attributes: impl FnOnce(&mut Writer)) -> Vec<u8> {
        let mut writer = Writer::default();
        writer.message(Header { kind, flags: CREATE, sequence: 7, fixed }, attributes);
        writer.bytes
    }

    #[test]
    #[cfg(target_endian = "little")]
    fn a_message_has_its_length_flags_and_padding() {
        let bytes = message(0x0a00, &[2, 0, 0, 0], |it| _ = it.text(1, "ab").number(2, 5));
        let header = [36, 0, 0, 0, 0, 0x0a, 1, 4, 7, 0, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0];
        assert_eq!(bytes, [&header[..], &[7, 0, 1, 0, b'a', b'b', 0, 0], &[8, 0, 2, 0, 0, 0, 0, 5]].concat());
    }

    #[test]
    fn nested_attributes_are_read_back_without_their_flag() {
        let bytes = message(16, &[0; 4], |it| _ = it.nested(3 | NESTED, |it| _ = it.text(1, "eth0")));
        let read = messages(&bytes).next().unwrap();
        assert_eq!((read.kind, read.sequence, read.attributes().nested(3).text(1)), (16, 7, Some("eth0")));
    }

    #[test]
    fn an_acknowledgement_is_no_error() {
        let error =
            |code: i32| messages(&message(ERROR, &code.to_ne_bytes(), |_| {})).next().unwrap().error();
        assert_eq!([error(0), error(-2), error(i32::MIN)], [None, Some(Errno::NOENT), None]);
    }

    #[test]
    fn a_truncated_message_is_not_read() {
        let bytes = message(16, &[0; 4], |it| _ = it.number(1, 1));
        assert!((0..bytes.len()).all(|len| messages(&bytes[..len]).next().is_none()));
    }

    #[test]
    fn a_length_of_zero_ends_the_reading() {
        assert_eq!((messages(&[0; 64]).count(), Attributes(&[0; 64]).iter().count()), (0, 0));
    }

    #[test]
    fn addresses_of_both_families_are_read_back() {
        for address in ["198.18.0.1", "2001:db8::1"].map(|text| text.parse().unwrap()) {
            assert_eq!(read_address(&address_bytes(address)), Some(address));
        }
    }
}
