//! The fixed chains, which depend on the node's settings and never on a Service.
//!
//! A new connection passes the chains of `translation` (DNAT), `filter` and `masquerade` (SNAT), in that order.

mod build;
mod claim;
mod counting;
mod filter;
mod handshake;
mod masquerade;
pub mod priority;
mod settings;
mod translation;

use netfilter::Family;
use netfilter::nft::Chain;

pub use build::all_addresses;
pub use claim::Claim;
pub(crate) use filter::UNALLOCATED_CHAIN;
pub use filter::{LOOPBACK_GUARD_CHAIN, loopback_guard};
pub use settings::{Layout, PodTraffic, Sharing};
pub use translation::SERVICES_CHAIN;
pub(crate) use translation::{API_SERVERS_CHAIN, api_server_bypass};

impl Layout {
    /// Every fixed chain of one family's table.
    pub fn chains(&self, family: Family) -> Vec<Chain> {
        [self.translation(family), self.masquerading(family), self.filtering(family)].concat()
    }
}
