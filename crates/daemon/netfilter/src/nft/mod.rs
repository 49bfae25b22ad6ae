//! nftables: rules and sets as values, atomic transactions, and what the kernel holds.
//!
//! Everything here but iptables' extensions prints as the text that `nft -f` reads, and is encoded the way `nft`
//! would, so that a host's `nft list ruleset` shows it truthfully.

mod batch;
mod compile;
mod connection;
mod element;
mod forward;
mod monitor;
mod redirect;
mod rule;
mod set;
mod snapshot;
mod transaction;

use std::borrow::Cow;
use std::fmt;

pub use connection::Connection;
pub use element::{Element, Key, KeyReader, Value};
pub use monitor::{Author, Change, Monitor, Mute};
pub use rule::{Field, FlowState, Interface, Rule, Side, Statement};
pub use set::{Set, SetKind};
pub use snapshot::{ListedChain, ListedRule, Listing, Snapshot, StoredElements, Verdict};
pub use transaction::{Chain, ChainKind, Hook, HookPoint, Operation, Transaction};

use crate::Family;
use crate::wire::Message;

/// The name of a table.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Table {
    /// The packets that it sees.
    pub family: Family,
    /// Its name within the family.
    pub name: Cow<'static, str>,
    is_for_bridges: bool,
}

/// The number of the family `bridge`.
const BRIDGE: u8 = 7;

impl Table {
    /// Names a table, which need not exist.
    pub const fn new(family: Family, name: &'static str) -> Self {
        Self { family, name: Cow::Borrowed(name), is_for_bridges: false }
    }

    /// Names a table of the family `bridge`. Each of its rules must start with [`Statement::OfFamily`].
    pub const fn for_bridges(family: Family, name: &'static str) -> Self {
        Self { family, name: Cow::Borrowed(name), is_for_bridges: true }
    }

    fn family_number(&self) -> u8 {
        if self.is_for_bridges { BRIDGE } else { self.family.number() }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_for_bridges {
            true => write!(f, "bridge {}", self.name),
            false => write!(f, "{} {}", self.family, self.name),
        }
    }
}

/// The kernel's numbers for messages (`NFT_MSG_*`) and their attributes (`NFTA_*`).
mod code {
    pub const SUBSYSTEM: u16 = 10;
    const fn message(number: u16) -> u16 {
        SUBSYSTEM << 8 | number
    }

    /// Every message about an object names its table in this attribute.
    pub const TABLE: u16 = 1;

    pub mod table {
        pub const NEW: u16 = super::message(0);
        pub const GET: u16 = super::message(1);
        pub const DELETE: u16 = super::message(2);
        pub const FLAGS: u16 = 2;
        pub const USER_DATA: u16 = 6;
    }
    pub mod chain {
        pub const NEW: u16 = super::message(3);
        pub const GET: u16 = super::message(4);
        pub const DELETE: u16 = super::message(5);
        pub const NAME: u16 = 3;
        pub const HOOK: u16 = 4;
        pub const POLICY: u16 = 5;
        pub const TYPE: u16 = 7;
        pub const HOOK_NUMBER: u16 = 1;
        pub const HOOK_PRIORITY: u16 = 2;
    }
    pub mod rule {
        pub const NEW: u16 = super::message(6);
        pub const GET: u16 = super::message(7);
        pub const DELETE: u16 = super::message(8);
        pub const CHAIN: u16 = 2;
        pub const HANDLE: u16 = 3;
        pub const EXPRESSIONS: u16 = 4;
        pub const COMPAT: u16 = 5;
        pub const POSITION: u16 = 6;
        pub const COMPAT_PROTOCOL: u16 = 1;
        pub const COMPAT_FLAGS: u16 = 2;
        pub const EXPRESSION_NAME: u16 = 1;
        pub const EXPRESSION_DATA: u16 = 2;
    }
    pub mod set {
        pub const NEW: u16 = super::message(9);
        pub const GET: u16 = super::message(10);
        pub const DELETE: u16 = super::message(11);
        pub const NAME: u16 = 2;
        pub const FLAGS: u16 = 3;
        pub const KEY_TYPE: u16 = 4;
        pub const KEY_LEN: u16 = 5;
        pub const DATA_TYPE: u16 = 6;
        pub const DATA_LEN: u16 = 7;
        pub const DESCRIPTION: u16 = 9;
        pub const ID: u16 = 10;
        pub const USER_DATA: u16 = 13;
        pub const DESCRIPTION_SIZE: u16 = 1;
    }
    pub mod element {
        pub const NEW: u16 = super::message(12);
        pub const GET: u16 = super::message(13);
        pub const DELETE: u16 = super::message(14);
        pub const LIST: u16 = 3;
        pub const KEY: u16 = 1;
        pub const DATA: u16 = 2;
        pub const FLAGS: u16 = 3;
        pub const TIMEOUT: u16 = 4;
        pub const EXPIRATION: u16 = 5;
        pub const USER_DATA: u16 = 6;
    }
    pub mod generation {
        pub const NEW: u16 = super::message(15);
        pub const GET: u16 = super::message(16);
        pub const ID: u16 = 1;
        pub const PROCESS_ID: u16 = 2;
        pub const PROCESS_NAME: u16 = 3;
    }
    pub mod data {
        pub const VALUE: u16 = 1;
        pub const VERDICT: u16 = 2;
        pub const VERDICT_CODE: u16 = 1;
        pub const VERDICT_CHAIN: u16 = 2;
        pub const DROP: i32 = 0;
        pub const ACCEPT: i32 = 1;
        pub const JUMP: i32 = -3;
        pub const GOTO: i32 = -4;
        pub const RETURN: i32 = -5;
    }
    /// The type of each member of a list.
    pub const MEMBER: u16 = 1;
}

pub(crate) fn read_arbitrary(message: &Message<'_>) {
    let attributes = message.attributes();
    let _ = (ListedChain::decode(attributes), ListedRule::decode(attributes), set::Shape::decode(attributes));
    let _ = (forward::decode(attributes), redirect::decode(Family::Ipv4, attributes));
    let _ = element::read_comment(attributes.0);
    monitor::Pending::default().note(message);
    let mut stored = StoredElements::default();
    element::decode_list(attributes).for_each(|element| stored.push(&element));
    stored.sort();
    stored.remaining().for_each(drop);
}
