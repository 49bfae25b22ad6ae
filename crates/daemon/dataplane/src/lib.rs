//! Turns routes into nftables transactions that hold only what changed.
//!
//! The proxy calls [`Dataplane::reconcile`] at start-up, [`Dataplane::apply`] for each change of routes,
//! [`Dataplane::set_layout`] when the node's settings change, and [`Dataplane::repair`] after another program's edit.
//! Every call blocks; nothing here is async.
//!
//! The chains in [`layout`] depend only on the node's settings: add a new rule there. Services and endpoints are
//! elements of the sets and maps in [`sets`], which `entries` derives from a route.

mod affinity;
mod all_sets;
mod batcher;
mod chain_steps;
pub mod counters;
mod ejection;
mod entries;
pub mod from_config;
mod frontend_chain;
mod hash;
pub mod installed;
pub mod layout;
mod pick;
mod read;
mod reconcile;
mod record;
mod repair;
mod round_robin;
pub mod sets;
mod slots;
mod source_hash;
mod support;
mod tables;
pub mod trace;
mod traffic_sets;
mod unblock;
mod versions;

pub use affinity::EndpointId;
pub use batcher::{Kernel, Written};
pub use hash::{draw, stable_hash};
pub use layout::{Layout, PodTraffic, Sharing};
pub use read::{
    Coverage, TableSnapshot, adopt_copies, are_blank, has_services, may_hold_more, read_service_networks,
    read_tables,
};
pub use repair::Suspects;
pub use tables::{Dataplane, OnRefusal};
pub use unblock::unblock;
pub use versions::Versions;
