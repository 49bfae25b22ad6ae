//! Node daemons: recognising one in a workload, and working out what it makes of its flags and files.

mod command;
mod files;
mod identity;
mod mounts;
mod program;
mod recognition;
mod resolved;
mod script;
mod servers;
#[cfg(test)]
mod tests;
mod variables;

pub use command::Launch;
pub use files::{Fetch, File, Unresolved};
pub use identity::Identity;
pub use mounts::Mounted;
pub use program::Program;
pub use recognition::Daemon;
pub use resolved::{PerNodeFlags, Resolved};
pub use servers::{HOST_VARIABLE, PORT_VARIABLE, Server, ServerOrigin, Servers};
pub use variables::{ExpandError, KnownArguments, SAMPLE_NODE_ADDRESS, Variables, has_variable};
