//! Blocking netlink sockets and the netlink wire format, for `netfilter` and `netns`.
//!
//! Replies are read in place and visited as they arrive, so a dump of any size needs only one datagram's memory.

pub mod peers;
mod socket;
pub mod wire;

pub use socket::{Socket, errno};
