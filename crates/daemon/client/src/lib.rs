//! A daemon's way to the API servers: who it is, which server it talks to, and list and watch.
//!
//! [`Identity::resolve`] reads the credentials, [`Client::start`] keeps a connection to the best server
//! that is well, and [`Client::watch`] follows a kind of object across failures of any of them.
//! An operator's command has [`Identity::for_operator`] and a [`Session`] instead. [`Outbound`] reaches
//! other services by the same rules for proxies and certificates.

mod access;
mod backoff;
mod client;
mod failure;
mod identity;
mod machine;
mod pool;
mod race;
mod session;
mod transport;
mod watch;
mod wire;

pub use backoff::{Backoff, between};
pub use client::{Client, Options, RequestCount, Statistics};
pub use failure::Failure;
pub use identity::{
    Identity, IdentityError, IdentitySources, Kube2iamSources, OperatorContext, OperatorSources, ServerUrl,
};
pub use machine::{host_name, local_addresses};
pub use session::{Call, Execution, Session};
pub use transport::{Connection, Outbound};
pub use watch::{Event, Query};
#[doc(hidden)]
pub use wire::read_arbitrary;
