//! Framing of rtnetlink requests and replies.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, PoisonError};

use rustix::io::retry_on_intr;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with};

const HEADER_LEN: usize = 16;
const NLMSG_ERROR: u16 = 2;
const NLM_F_REQUEST: u16 = 0x1;
const NLM_F_ACK: u16 = 0x4;
const NLM_F_EXCL: u16 = 0x200;
const NLM_F_CREATE: u16 = 0x400;
const ALIGNMENT: usize = 4;

/// A fixed header followed by attributes: the body of a request, or the value of a nested attribute.
#[derive(Default)]
pub(crate) struct Body(Vec<u8>);

impl Body {
    pub(crate) fn new(header: &[&[u8]]) -> Self {
        Self(header.concat())
    }

    pub(crate) fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        self.0.extend((4 + value.len() as u16).to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(ALIGNMENT), 0);
        self
    }

    pub(crate) fn number(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_ne_bytes())
    }

    pub(crate) fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    pub(crate) fn nested(self, kind: u16, value: Body) -> Self {
        self.bytes(kind, &value.0)
    }
}

/// A routing socket. It acts on the namespace that it was opened in, one request at a time.
#[derive(Debug)]
pub(crate) struct Rtnetlink(Mutex<OwnedFd>);

impl Rtnetlink {
    pub(crate) fn open() -> io::Result<Self> {
        let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
        Ok(Self(Mutex::new(socket)))
    }

    /// Creates something that must not exist yet.
    pub(crate) fn create(&self, kind: u16, body: Body) -> io::Result<()> {
        self.exchange(kind, NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL, body).map(drop)
    }

    pub(crate) fn change(&self, kind: u16, body: Body) -> io::Result<()> {
        self.exchange(kind, NLM_F_ACK, body).map(drop)
    }

    /// Returns the start of the reply's body, enough for its fixed header.
    pub(crate) fn get(&self, kind: u16, body: Body) -> io::Result<Vec<u8>> {
        self.exchange(kind, 0, body)
    }

    fn exchange(&self, kind: u16, flags: u16, Body(body): Body) -> io::Result<Vec<u8>> {
        let length = (HEADER_LEN + body.len()) as u32;
        let flags = flags | NLM_F_REQUEST;
        // Each request has exactly one reply and the lock pairs them, so no sequence number is needed.
        let request = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body];
        let socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        send(&*socket, &request.concat(), SendFlags::empty())?;

        let mut reply = [0; 64];
        retry_on_intr(|| recv(&*socket, &mut reply, RecvFlags::empty()))?;
        let body = &reply[HEADER_LEN..];
        let status = i32::from_ne_bytes([body[0], body[1], body[2], body[3]]);
        if u16::from_ne_bytes([reply[4], reply[5]]) == NLMSG_ERROR && status != 0 {
            return Err(io::Error::from_raw_os_error(-status));
        }
        Ok(body.to_vec())
    }
}
