//! Brings a cluster to a plan's goal, or failing that back to where it was.
//!
//! `run` has the order of the steps. `preflight` checks the nodes, `cluster` changes objects before and after the
//! nodes are updated, and `node` updates one node, while `verify` compares its traffic before and after. `history` keeps
//! what a later rollback needs, and `sweep` removes the rules of a nodegate that is gone.

mod cluster;
mod helper_pod;
mod history;
mod ipvs;
mod node;
mod preflight;
mod run;
mod servers;
mod state;
mod sweep;
mod verify;

pub use run::run;
