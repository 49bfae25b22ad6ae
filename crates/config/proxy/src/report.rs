//! The warnings and errors of loading.

use std::fmt;

/// Something that does not stop the proxy. Displays as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    /// The class of the warning.
    pub kind: WarningKind,
    /// The place, the setting, what was done about it and how to fix it.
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
    /// A field written as an older release wanted it, which is still understood.
    OldShape,
    /// An unknown key that resembles a known one.
    Typo,
    /// An unknown key or version that may come from a newer release.
    Unknown,
    /// A feature gate that means nothing to nodegate.
    UnknownGate,
    /// A key, or a whole configuration, that appears twice.
    Duplicate,
    /// A flag that is ignored because there is a file.
    Overridden,
    /// A valid setting that has no effect.
    Unhonoured,
}

/// Why there is no usable configuration. Displays as one line for each problem.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The command line is malformed.
    #[error("{}", lines(.0))]
    Usage(Vec<UsageError>),
    /// The file is not readable YAML or JSON.
    #[error(transparent)]
    Unreadable(#[from] yaml::Error),
    /// The file holds no proxy configuration.
    #[error("{file} {explanation}")]
    WrongKind {
        /// The file's name.
        file: String,
        /// What the file is instead, and what to do.
        explanation: String,
    },
    /// Every invalid value: first those in the file, by line, and then those in flags.
    #[error("{}", lines(.0))]
    Invalid(Vec<Problem>),
}

impl Error {
    /// Whether the command line is at fault, rather than the file.
    pub fn is_in_flags(&self) -> bool {
        match self {
            Self::Usage(_) => true,
            Self::Invalid(problems) => problems.first().is_some_and(|problem| problem.flag.is_some()),
            Self::Unreadable(_) | Self::WrongKind { .. } => false,
        }
    }
}

/// An invalid value.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    /// The file, line and field, or the flag; then the value, and what it must be.
    pub message: String,
    /// The flag's name without dashes, if the value came from a flag.
    pub flag: Option<String>,
}

/// A word of the command line that cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum UsageError {
    #[error("the argument {} is not UTF-8", quoted(.0))]
    NotUtf8(String),
    #[error("unexpected argument {}; only flags are accepted, and a file is named with --config", quoted(.0))]
    Positional(String),
    #[error("unexpected argument '{0}'; a switch takes its value after an equals sign, as in --name={0}")]
    DetachedBoolean(String),
    #[error("unknown flag {}; {fix}", excerpt(.spelling))]
    UnknownFlag { spelling: String, fix: String },
    #[error("--{flag} needs a value: --{flag}={placeholder}")]
    MissingValue { flag: &'static str, placeholder: &'static str },
    #[error("--{flag} is {}, but must be {expected}", quoted(.value))]
    InvalidValue { flag: &'static str, value: String, expected: &'static str },
}

fn lines(errors: &[impl ToString]) -> String {
    errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n")
}

/// A user's text, made short and safe to print.
pub(crate) fn excerpt(text: &str) -> String {
    const LONGEST: usize = 100;
    let start: String = text.chars().take(LONGEST).collect();
    format!("{}{}", start.escape_debug(), if start.len() < text.len() { "..." } else { "" })
}

/// An [`excerpt`] in quotes. They are single ones, because the log escapes double ones.
pub(crate) fn quoted(text: &str) -> String {
    format!("'{}'", excerpt(text))
}
