//! The conntrack cleaner. When an endpoint goes, it deletes the UDP conntrack entries and the session affinity entries
//! that would keep sending clients there.
//!
//! Both take time in proportion to the traffic, so the cleaner has its own thread.

mod queue;
mod worker;

pub use queue::{Cleaner, Work};
pub use worker::start;
