//! The command lines of the agent and of the server, as typed.

mod agent;
mod server;
mod shared;

pub use agent::{Action, Options};
pub use server::ServerOptions;
pub(crate) use shared::{ApiOptions, RoleOptions};
