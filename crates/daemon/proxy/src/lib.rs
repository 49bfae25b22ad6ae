//! The Service proxy: routes to nftables transactions, repair, health and metrics.
//!
//! Watches and HTTP run on one asynchronous thread. Each job that blocks on the kernel has a thread of its own,
//! so that none delays a change of routes: the engine, the janitor, the listener to nftables, and the takeover.

mod daemon;
mod engine;
mod events;
mod hand_back;
mod health;
mod janitor;
mod metrics;
mod node_name;
mod one_shot;
mod reload;
mod takeover;
mod web;

pub use daemon::run;
pub use hand_back::hand_back;
pub use one_shot::{cleanup, init_only};

/// The release of kube-proxy whose behaviour is kept.
pub const KUBE_PROXY_VERSION: &str = "v1.34.3";

/// Why the proxy cannot run. Each message names the cause and the mend.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It has no identity.
    #[error(transparent)]
    Identity(#[from] client::IdentityError),
    /// The kernel refused a request.
    #[error("{0}{hint}", hint = .0.privilege_hint())]
    Kernel(#[from] netfilter::Error),
    /// The kernel cannot run the rules.
    #[error(transparent)]
    Features(#[from] host::features::Error),
    /// The machine lacks something, or a setting cannot be used on it.
    #[error("{0}")]
    Unsuitable(String),
    /// A thread or the runtime could not be started.
    #[error("cannot start: {0}; check the limits on processes and open files")]
    Resources(#[from] std::io::Error),
}

fn spawn_thread(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.to_owned()).spawn(work).map(drop)
}
