//! The flags, and the settings that they amount to.

mod options;
mod settings;
mod values;

pub use options::{Action, Options};
pub use settings::Settings;
pub use values::endpoint;
