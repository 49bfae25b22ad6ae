//! Hosts and the links between them.

mod dual_stack;
mod host;
mod lan;
mod node;
pub mod ranges;

pub use dual_stack::{DualStack, Family};
pub use host::Host;
pub use lan::Lan;
pub use node::{Node, Pod};
