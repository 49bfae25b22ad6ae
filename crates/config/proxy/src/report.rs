//! What loading has to tell the operator.

use std::fmt;

use crate::Config;

/// A usable configuration.
#[derive(Clone, Debug, PartialEq)]
pub struct Loaded {
    /// The effective settings.
    pub config: Config,
    /// What the operator should know about them.
    pub warnings: Vec<Warning>,
}

impl Loaded {
    /// The warnings as a daemon logs them: one message each, except that every overridden flag and
    /// every setting that cannot be honoured share the last one.
    pub fn log_messages(&self) -> Vec<String> {
        let (not_applied, others): (Vec<_>, Vec<_>) = self
            .warnings
            .iter()
            .partition(|warning| matches!(warning.kind, WarningKind::Overridden | WarningKind::Unhonoured));
        let mut messages: Vec<_> = others.iter().map(ToString::to_string).collect();
        if !not_applied.is_empty() {
            let list: Vec<_> = not_applied.iter().map(ToString::to_string).collect();
            messages.push(format!("Some settings have no effect: {}", list.join(" | ")));
        }
        messages
    }
}

/// Something that does not stop the proxy. Displays as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    /// The class of the warning.
    pub kind: WarningKind,
    /// The place, the setting, what was done about it and how to mend it.
    pub message: String,
    /// The flag's name without dashes, if the warning is about a flag rather than the file.
    pub flag: Option<String>,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// The classes of [`Warning`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WarningKind {
    /// A field, flag or mode that kube-proxy has removed.
    Retired,
    /// Written for another release, but understood.
    OldShape,
    /// An unknown key that resembles a known one.
    Typo,
    /// An unknown key or version that may come from a newer release.
    Unknown,
    /// A feature gate that means nothing to nodegate.
    UnknownGate,
    /// A key, or a whole configuration, that appears twice.
    Duplicate,
    /// A flag that loses to the file.
    Overridden,
    /// A valid setting that has no effect.
    Unhonoured,
}

/// Why there is no usable configuration. Displays as one line for each problem.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The command line is malformed.
    #[error("{}", .0.join("\n"))]
    Usage(Vec<String>),
    /// The file is not readable YAML or JSON.
    #[error(transparent)]
    Unreadable(#[from] yaml::Error),
    /// The file holds no proxy configuration.
    #[error("{file} {explanation}")]
    WrongKind {
        /// The file's name.
        file: String,
        /// What it is instead, and what to do.
        explanation: String,
    },
    /// Every invalid value, each with its file, line and field, or its flag.
    #[error("{}", .0.join("\n"))]
    Invalid(Vec<String>),
}

impl Error {
    /// Whether the command line is at fault, rather than the file.
    pub fn is_in_flags(&self) -> bool {
        match self {
            Self::Usage(_) => true,
            Self::Invalid(problems) => problems.iter().all(|problem| problem.starts_with("--")),
            Self::Unreadable(_) | Self::WrongKind { .. } => false,
        }
    }
}

/// A user's text, made short and safe to print.
pub(crate) fn excerpt(text: &str) -> String {
    const LONGEST: usize = 100;
    let start: String = text.chars().take(LONGEST).collect();
    format!("{}{}", start.escape_debug(), if start.len() < text.len() { "..." } else { "" })
}

/// Single quotes, because the log escapes double ones.
pub(crate) fn quoted(text: &str) -> String {
    format!("'{}'", excerpt(text))
}
