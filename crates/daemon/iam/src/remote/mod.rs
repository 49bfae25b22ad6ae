//! How an agent gets credentials from a server.
//!
//! Each replica writes its addresses and its self-signed certificates to one ConfigMap, the `directory`. Agents watch
//! that, so there is no authority, no Secret and no Service, and a private key never leaves the server's memory.

pub mod directory;
mod replica;
mod servers;
pub mod simulation;
pub mod wire;

pub use servers::Servers;
