//! The hook priorities of nodegate's base chains. A lower number runs earlier.
//!
//! iptables and kube-proxy do DNAT at -100, filter at 0 and do SNAT at 100.

/// The chains that put a [`Claim`](super::Claim) on connections to Services.
pub const CLAIM: i32 = -104;
/// Temporary chains that lead to kube-proxy's own rules while its nftables table is being taken over.
pub const BEFORE_CONFIRM: i32 = -103;
/// The chains that confirm a claim in nftables mode.
pub const CONFIRM: i32 = -102;
/// DNAT in nftables mode, where it precedes iptables.
pub const BEFORE_DESTINATION_NAT: i32 = -101;
pub(super) const AFTER_DESTINATION_NAT: i32 = -99;
pub(super) const BEFORE_FILTER: i32 = -1;
pub(super) const AFTER_FILTER: i32 = 1;
pub(super) const BEFORE_SOURCE_NAT: i32 = 99;
pub(super) const AFTER_SOURCE_NAT: i32 = 101;
