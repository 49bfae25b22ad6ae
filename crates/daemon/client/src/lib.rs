//! The client for Kubernetes API servers: identity, choice of server, and list and watch.
//!
//! A daemon reads its credentials with [`Identity::resolve`]. [`Client::start`] then keeps a connection to the best
//! healthy server, and [`Client::watch`] follows one kind of object across failures of any server.
//!
//! An operator's command uses [`Identity::for_operator`] and a [`Session`] instead. [`Outbound`] reaches other
//! services, with the same rules for proxies and certificates.

mod backoff;
mod client;
mod denials;
mod failure;
mod identity;
mod machine;
mod pool;
mod race;
mod self_review;
mod session;
mod transport;
mod watch;
mod wire;

pub use backoff::{Backoff, between};
pub use client::{Client, Options, RequestCount, Statistics};
pub use failure::Failure;
pub use identity::{
    Identity, IdentityError, IdentitySources, Kube2iamSources, OperatorContext, OperatorSources,
};
pub use machine::{host_name, local_addresses};
pub use race::race;
pub use session::{Execution, Session};
pub use transport::{Connection, Outbound};
pub use watch::{Consistency, Event, ListPart, Query};
#[cfg(fuzzing)]
pub use wire::{Encoding, Reader, WatchEvent, refusal};
