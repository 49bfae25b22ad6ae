//! Predicts what the host's firewall does to forwarded connections after DNAT.
//!
//! Only conditions on conntrack states and interface names are understood. Any other condition counts as one that
//! some connections meet and others do not.

pub(crate) mod legacy;
pub(crate) mod nft;
mod predict;

pub use legacy::in_legacy;
pub use nft::in_nftables;
pub use predict::{Filter, Ignore, Prediction};
