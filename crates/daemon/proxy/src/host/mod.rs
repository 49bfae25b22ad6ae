//! What the proxy needs of the machine.

pub mod features;
pub mod settings;
