//! Why a command stopped.

use std::fmt::Display;

use node_pods::Failure;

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
    /// `--set` is wrong.
    #[error("--set: {0}")]
    Edit(#[from] proxy_config::EditError),
    /// A flag is missing, which only the cluster could show.
    #[error("{0}")]
    Usage(&'static str),
    /// A node cannot take a short-lived pod. Nothing is rolled back.
    #[error(
        "{node} has no room for a short-lived pod ({cause}); make room for one, or name the node with --skip-node"
    )]
    NoRoom {
        /// The node's name.
        node: String,
        /// What the kubelet said.
        cause: String,
    },
    /// Going on would do harm, or is not possible. Nothing is rolled back.
    #[error("{0}")]
    Stopped(String),
    /// A pod or a check failed on a node, which causes a rollback.
    #[error("{0}")]
    Failed(Failure),
    /// Another run has changed the record.
    #[error("another install or uninstall has started since this one, and carries on in its place")]
    Superseded,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl Error {
    pub(crate) fn stopped(message: impl Display) -> Self {
        Self::Stopped(message.to_string())
    }

    pub(crate) fn failed(summary: impl Display) -> Self {
        Self::Failed(Failure::new(summary, ""))
    }
}
