//! The flags as data, for shell completion.

use crate::flags::FLAGS;

/// A flag that `--help` shows.
#[derive(Clone, Copy, Debug)]
pub struct ListedFlag {
    /// Its name, without dashes.
    pub name: &'static str,
    /// What stands for its value, such as `FILE`. A switch has none.
    pub placeholder: Option<&'static str>,
    /// Its line of help.
    pub help: &'static str,
}

/// Every flag that `--help` shows.
pub fn listed_flags() -> impl Iterator<Item = ListedFlag> {
    FLAGS.iter().filter(|flag| !flag.help.is_empty()).map(|flag| ListedFlag {
        name: flag.name,
        placeholder: Some(flag.placeholder()).filter(|placeholder| !placeholder.is_empty()),
        help: flag.help,
    })
}
