//! Short-lived pods on chosen nodes, for the commands that must act on a node or look at one.
//!
//! Such a pod is bound straight to its node and has no priority class, so it never displaces another: the kubelet of a
//! full node refuses it. Each is a [`Temporary`], which is deleted when it is dropped or the command is interrupted. A
//! [`Runner`] also gives its pods an owner that the cluster deletes by itself, in case the command is killed.

mod args;
pub mod failure;
mod owner;
mod runner;
mod temporary;
mod wait;

pub use args::Args;
pub use failure::Failure;
pub use runner::{Network, Runner, RunningPod};
pub use temporary::{Temporary, on_interrupt};
pub use wait::{PodError, Waiter, poll_delay};
