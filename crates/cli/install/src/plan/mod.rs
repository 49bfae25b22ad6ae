//! Works out what a command would do. A plan is a pure function of a snapshot and the flags.

mod arguments;
mod changed_settings;
mod edits;
mod iam_server;
mod install;
mod node_ports;
mod owners;
mod predecessor;
mod roles;
mod rollback;
mod scheduler;
mod servers;
mod settings;
mod stages;
mod state;
mod sweep;
#[cfg(test)]
mod tests;
mod uninstall;

pub use install::install;
pub use rollback::rollback;
pub use settings::current_settings;
pub use state::{Change, ForwardCheck, Plan};
pub use uninstall::uninstall;
