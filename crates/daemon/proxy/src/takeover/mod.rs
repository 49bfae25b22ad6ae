//! The thread that maintains nodegate's rules in the shared tables, and takes the node over from kube-proxy.
//!
//! A kube-proxy that still runs on the node is called a rival, as in the `RivalProxy` Event. Its rules are up to date,
//! so they are left alone. Once it stops they go stale, and nodegate replaces them, but never before its own tables
//! are complete. `state` lists the states and transitions.

mod ipvs;
mod rival;
mod signals;
mod state;
mod worker;

pub use signals::{Edit, Signal, Takeover};
pub use worker::{Parts, start};
