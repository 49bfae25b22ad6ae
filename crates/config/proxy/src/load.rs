//! The steps from a file and flags to a [`Config`], in order.

use std::path::Path;

use crate::config::Config;
use crate::draft::Draft;
use crate::flags::Argument;
use crate::report::{Error, Warning, WarningKind};

/// A usable configuration.
#[derive(Clone, Debug, PartialEq)]
pub struct Loaded {
    /// The effective settings.
    pub config: Config,
    /// What the operator should know about the settings.
    pub warnings: Vec<Warning>,
}

impl Loaded {
    /// The warnings as a daemon logs them: one message each, except that all overridden flags and all
    /// unsupported settings share the last message.
    pub fn log_messages(&self) -> Vec<String> {
        let has_no_effect =
            |it: &&Warning| matches!(it.kind, WarningKind::Overridden | WarningKind::Unhonoured);
        let (without_effect, others): (Vec<_>, Vec<_>) = self.warnings.iter().partition(has_no_effect);
        let mut messages: Vec<_> = others.iter().map(ToString::to_string).collect();
        if !without_effect.is_empty() {
            let list: Vec<_> = without_effect.iter().map(ToString::to_string).collect();
            messages.push(format!("Some settings have no effect: {}", list.join(" | ")));
        }
        messages
    }
}

/// Loads a file with no flags, as `nodegate config check` does.
pub fn check(path: &Path) -> Result<Loaded, Error> {
    check_bytes(&yaml::read_file(path)?, &path.display().to_string())
}

/// Like [`check`], for a file that is already in memory. Messages call the file `name`.
pub fn check_bytes(bytes: &[u8], name: &str) -> Result<Loaded, Error> {
    load(Draft::from_file(bytes, name)?, &[])
}

/// `draft` holds the file's settings, or the defaults if there is no file.
pub(crate) fn load(mut draft: Draft, arguments: &[Argument]) -> Result<Loaded, Error> {
    draft.apply_flags(arguments);
    draft.complete(arguments);
    draft.warn_about_gates();
    draft.warn_about_unhonoured();
    let config = draft.validate();
    draft.into_result(config).map(|(config, warnings)| Loaded { config, warnings })
}
