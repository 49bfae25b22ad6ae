//! What the commands that an operator runs have in common.

mod access;
mod api;
pub mod daemons;
pub mod files;
pub mod json;
pub mod kubeadm;
pub mod kubeconfig;
mod parallel;
pub mod placement;
pub mod roles;
pub mod servers;
pub mod terminal;

pub use access::{Access, parse_time_limit};
pub use api::{Api, ApiError, label_selector, segment, with_query};
pub use client::Execution;
pub use parallel::{parallel, parallel_up_to};
