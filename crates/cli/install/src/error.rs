//! Why a command stopped.

use std::fmt::{self, Display};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a command did not do all that it was asked. Each message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A request failed.
    #[error(transparent)]
    Api(#[from] model::Error),
    /// The daemon could not run with these settings.
    #[error(transparent)]
    Settings(#[from] manifests::Error),
    /// The file of `--config` cannot be read.
    #[error(transparent)]
    Config(#[from] yaml::Error),
    /// Going on would do harm, or is not possible. Nothing is rolled back.
    #[error("{0}")]
    Stopped(String),
    /// A pod failed on a node, which causes a rollback.
    #[error("{0}")]
    Failed(Failure),
    /// Another run has changed the record.
    #[error("another install or uninstall has started since this one, and carries on in its place")]
    Superseded,
}

impl Error {
    pub(crate) fn stopped(message: impl Display) -> Self {
        Self::Stopped(message.to_string())
    }

    pub(crate) fn failed(summary: impl Display) -> Self {
        Self::Failed(Failure::new(summary, ""))
    }
}

/// What went wrong with a pod, and the end of its log.
#[derive(Debug)]
pub struct Failure {
    pub(crate) summary: String,
    log: Vec<String>,
}

impl Failure {
    pub(crate) const LOG_LINES: usize = 5;

    pub(crate) fn new(summary: impl Display, log: &str) -> Self {
        let mut log: Vec<_> =
            log.lines().map(str::trim).filter(|line| !line.is_empty()).map(str::to_owned).collect();
        Self { summary: summary.to_string(), log: log.split_off(log.len().saturating_sub(Self::LOG_LINES)) }
    }

    /// The error in which `pod` is the subject of the summary.
    pub(crate) fn of(self, node: &str, pod: impl Display) -> Error {
        Error::Failed(Self { summary: format!("{node}: {pod} {}", self.summary), ..self })
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let saying = if self.log.is_empty() { "" } else { ", saying:\n" };
        write!(f, "{}{saying}{}", self.summary, self.log.join("\n"))
    }
}
