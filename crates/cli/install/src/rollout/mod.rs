//! Brings a cluster to a plan's goal, or failing that back to where it was.
//!
//! `run` has the order of the steps. `preflight` checks the nodes, `cluster` changes objects before and after the
//! nodes are updated, and `node` updates one node.

mod cluster;
mod helper_pod;
mod node;
mod pod_failure;
mod preflight;
mod run;
mod state;

pub use run::run;
