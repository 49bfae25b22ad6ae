//! The kernel's numbers for nftables messages (`NFT_MSG_*`) and their attributes (`NFTA_*`), from
//! `linux/netfilter/nf_tables.h`.

/// `NFPROTO_INET`, the family of tables that see both IP versions.
pub const INET: u8 = 1;
/// `NFPROTO_BRIDGE`.
pub const BRIDGE: u8 = 7;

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
    pub const FLAG_DORMANT: u32 = 1;
    pub const HANDLE: u16 = 4;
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
    pub const COUNT: u16 = 20;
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
    pub const EXPRESSION: u16 = 7;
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
