//! Turns routes into nftables transactions that hold only what changed.
//!
//! The proxy calls [`Dataplane::reconcile`] at start-up and to repair the tables, [`Dataplane::apply`] for each change
//! of routes, and [`Dataplane::set_layout`] when the node's settings change. Every call blocks; nothing here is async.
//!
//! The chains in [`layout`] depend only on the node's settings: add a new rule there. Services and endpoints are
//! elements of the sets and maps in [`sets`], which `entries` derives from a route.

mod affinity;
mod batcher;
mod entries;
pub mod from_config;
pub mod installed;
pub mod layout;
mod pick;
mod read;
mod reconcile;
pub mod sets;
mod slots;
mod tables;
mod unblock;

pub use affinity::{EndpointId, stable_hash};
pub use batcher::{Kernel, Written};
pub use layout::{Layout, PodTraffic, Sharing};
pub use read::{TableSnapshot, adopt_copies, read_tables};
pub use tables::{Dataplane, OnRefusal};
pub use unblock::unblock;
