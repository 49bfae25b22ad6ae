//! The Service proxy: keeps the node's nftables rules in step with the cluster, and serves health and metrics.
//!
//! `daemon` wires the parts together. Watches and HTTP run on one async thread. Each job that blocks on the kernel has
//! its own thread, so that none delays a change of routes:
//!
//! - `engine` turns changes into transactions, and repairs nodegate's tables.
//! - `reload` reads the configuration file.
//! - `cleaner` deletes stale conntrack and session affinity entries.
//! - `sweeper` deletes the entries of connections that can never be answered, and judges the health of endpoints.
//! - `counter` reads how many connections each Service has had.
//! - `loads` counts open connections, for `least-connections`.
//! - `monitor` reports other processes' changes to nftables.
//! - `takeover` maintains the rules in shared tables, and replaces kube-proxy's.

mod cleaner;
mod counter;
mod daemon;
mod engine;
mod error;
mod events;
mod hand_back;
mod health;
mod input;
mod loads;
mod metrics;
mod monitor;
mod node_faults;
mod node_name;
mod one_shot;
mod ownership;
mod reload;
mod sweeper;
mod takeover;
mod thread;
mod watches;
mod web;

pub use daemon::run;
pub use error::Error;
pub use hand_back::hand_back;
pub use metrics::KUBE_PROXY_VERSION;
pub use one_shot::{cleanup, init_only};
