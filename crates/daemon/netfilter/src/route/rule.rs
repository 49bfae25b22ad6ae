//! Routing rules for one destination, as `ip rule` shows them.

use std::fmt;
use std::net::IpAddr;

use rustix::io::Errno;

use super::Routing;
use crate::{Error, Family, Protocol};
use netlink::wire::{CREATE, DUMP, EXCLUSIVE, Header, Message, Writer, address_bytes, read_address};

const NEW: u16 = 32;
const DELETE: u16 = 33;
const GET: u16 = 34;

const DESTINATION: u16 = 1;
const INPUT: u16 = 3;
const TARGET: u16 = 4;
const PRIORITY: u16 = 6;
const ORIGIN: u16 = 21;
const TRANSPORT: u16 = 22;
const PORTS: u16 = 24;

const GOTO: u8 = 2;
const NOP: u8 = 3;
const PROHIBIT: u8 = 8;
/// `RTPROT_KERNEL`. systemd-networkd removes every rule that it did not write, unless it has this protocol.
const KERNEL: u8 = 2;

/// What a rule does with a packet that it matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// `goto`: continue at the first rule with this priority. While there is none, the rule is ignored.
    Goto(u32),
    /// `nop`: do nothing.
    Nop,
    /// `prohibit`: reject the packet.
    Prohibit,
}

/// A routing rule with `protocol kernel`. It displays as the arguments of `ip rule add`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// Lower runs earlier.
    pub priority: u32,
    /// The packet's destination.
    pub destination: IpAddr,
    /// The TCP destination port to match, if any.
    pub port: Option<u16>,
    /// The input interface to match, if any. `lo` matches this machine's own packets.
    pub input: Option<String>,
    /// What to do with a matching packet.
    pub action: Action,
}

impl Rule {
    /// Returns `None` for a rule that this type cannot represent.
    pub(crate) fn decode(message: &Message<'_>) -> Option<Self> {
        let (fixed, attributes) = message.split::<12>()?;
        let destination = read_address(attributes.raw(DESTINATION)?)?;
        let action = match fixed[7] {
            GOTO => Action::Goto(attributes.native(TARGET)?),
            NOP => Action::Nop,
            PROHIBIT => Action::Prohibit,
            _ => return None,
        };
        let is_for_one = usize::from(fixed[1]) == 8 * Family::of(destination).address_len() && fixed[2] == 0;
        (is_for_one && attributes.array(ORIGIN) == Some([KERNEL])).then(|| Self {
            priority: attributes.native(PRIORITY).unwrap_or(0),
            destination,
            port: attributes
                .raw(PORTS)
                .and_then(|range| range.first_chunk())
                .map(|it| u16::from_ne_bytes(*it)),
            input: attributes.text(INPUT).map(str::to_owned),
            action,
        })
    }

    fn encode(&self, request: &mut Writer) {
        request
            .raw(DESTINATION, &address_bytes(self.destination))
            .raw(PRIORITY, &self.priority.to_ne_bytes())
            .raw(ORIGIN, &[KERNEL]);
        if let Some(port) = self.port {
            request.raw(TRANSPORT, &[Protocol::Tcp as u8]).raw(PORTS, [port.to_ne_bytes(); 2].as_flattened());
        }
        if let Some(name) = &self.input {
            request.text(INPUT, name);
        }
        if let Action::Goto(target) = self.action {
            request.raw(TARGET, &target.to_ne_bytes());
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "priority {} to {}", self.priority, self.destination)?;
        self.port.iter().try_for_each(|port| write!(f, " ipproto 6 dport {port}"))?;
        self.input.iter().try_for_each(|name| write!(f, " iif {name}"))?;
        match self.action {
            Action::Goto(target) => write!(f, " goto {target}"),
            Action::Nop => f.write_str(" nop"),
            Action::Prohibit => f.write_str(" prohibit"),
        }?;
        f.write_str(" protocol kernel")
    }
}

impl Routing {
    /// The rules of both families that have the form of a [`Rule`], each family's in order.
    pub fn rules(&mut self) -> Result<Vec<Rule>, Error> {
        let mut rules = Vec::new();
        let read = |listed: &Message<'_>| rules.extend(Rule::decode(listed));
        let outcome = self.socket.request(Header::new(GET, DUMP, &[0; 12]), |_| {}, read);
        outcome.map(|()| rules).map_err(Error::during("list the routing rules"))
    }

    /// Adds a rule, unless it exists.
    pub fn add_rule(&mut self, rule: &Rule) -> Result<(), Error> {
        match self.change_rule((NEW, CREATE | EXCLUSIVE), rule) {
            Ok(()) | Err(Errno::EXIST) => Ok(()),
            Err(errno) => Err(Error { action: format!("add the routing rule `{rule}`"), errno }),
        }
    }

    /// Deletes a rule, if it exists.
    pub fn delete_rule(&mut self, rule: &Rule) -> Result<(), Error> {
        match self.change_rule((DELETE, 0), rule) {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(errno) => Err(Error { action: format!("delete the routing rule `{rule}`"), errno }),
        }
    }

    fn change_rule(&mut self, (kind, flags): (u16, u16), rule: &Rule) -> Result<(), Errno> {
        let (family, mut fixed) = (Family::of(rule.destination), [0; 12]);
        (fixed[0], fixed[1]) = (family.number(), 8 * family.address_len() as u8);
        fixed[7] = match rule.action {
            Action::Goto(_) => GOTO,
            Action::Nop => NOP,
            Action::Prohibit => PROHIBIT,
        };
        self.socket.request(Header::new(kind, flags, &fixed), |request| rule.encode(request), |_| {})
    }
}
