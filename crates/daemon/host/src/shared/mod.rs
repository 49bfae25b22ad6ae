//! The tables that nodegate shares with kube-proxy and other programs: those of both iptables back ends, and the
//! nftables table `kube-proxy`.
//!
//! Only this module knows which rules in them belong to nodegate, to kube-proxy or to neither. The takeover, the
//! hand-back, `--cleanup` and the node report all use it. To add a shared rule, see `rules`.

mod actions;
mod back_ends;
mod detect;
mod edits;
mod kube_proxy_table;
pub(crate) mod names;
mod rules;

pub use actions::{Repair, remove, remove_ipvs_filter, repair, take_over, yield_to_kube_proxy};
pub use back_ends::BackEnds;
pub use detect::{
    RuleLocation, find_kube_proxy_rules, kube_proxy_legacy_fingerprint, looks_like_kube_proxy,
    loopback_is_guarded, may_affect_shared_rules,
};
pub use kube_proxy_table::NAME as KUBE_PROXY_TABLE;
pub use rules::Settings;
