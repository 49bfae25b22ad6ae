//! Keeps pods from the real metadata service, and sends their requests to the agent.
//!
//! Each layer still works when those above it in this table are gone:
//!
//! | Module | What it installs | What that survives |
//! |---|---|---|
//! | `rules` | nftables rules: DNAT to the agent, and a reject (the guard) for whatever the DNAT misses | The agent's exit |
//! | `policy_routing` | Routing rules that prohibit the metadata address | A flush of nftables too |
//! | `boot` | A systemd unit that adds the routing rules before any pod starts | A reboot too |
//!
//! `pins` adds rules against address spoofing on a bridge, which are needed only while the agent serves. `reconciler`
//! repairs the rules, and `coverage` reports the pods that they cannot cover.

mod boot;
mod cilium;
mod commands;
mod coverage;
mod hand_back;
mod kernel;
mod pins;
mod policy_routing;
mod reconciler;
mod rules;
mod tables;

pub use boot::{guard_boot, user_data};
pub use commands::{cleanup, init_only, rules_text};
pub use coverage::watch_coverage;
pub use hand_back::hand_back;
pub use pins::Pins;
pub use reconciler::Reconciler;
