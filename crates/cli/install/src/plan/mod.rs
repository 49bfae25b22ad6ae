//! Works out what a command would do. A plan is a pure function of a snapshot and the flags.

mod arguments;
mod install;
mod owners;
mod predecessor;
mod roles;
mod servers;
mod settings;
mod state;
#[cfg(test)]
mod tests;
mod uninstall;

pub use install::install;
pub use state::{Change, ForwardCheck, Plan};
pub use uninstall::uninstall;
