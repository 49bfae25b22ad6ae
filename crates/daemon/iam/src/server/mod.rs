//! `nodegate iam-server`, which assumes roles on behalf of the agents, so that workers need no right to.
//!
//! It trusts an agent with nothing but the names of pods on that agent's own node. `handler` checks each request,
//! `listener` accepts connections, and `publisher` makes the certificates and tells agents of them.

mod daemon;
mod handler;
mod keys;
mod listener;
mod publisher;
mod slots;

pub use daemon::run_server;
