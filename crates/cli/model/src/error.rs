//! Why objects could not be read or written.

use std::sync::Arc;

use client::Failure;

/// Why objects could not be read or written. The message names the cause, and the fix where there is one.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The kubeconfig cannot be used.
    #[error(transparent)]
    Kubeconfig(Arc<client::IdentityError>),
    /// The server answered with an error status.
    #[error("{message}")]
    Status {
        /// The HTTP status code.
        code: u16,
        /// The server's explanation.
        message: String,
    },
    /// The request got no answer.
    #[error("{}", describe(.server, .cause))]
    Connection {
        /// The server's URL.
        server: String,
        /// What failed.
        cause: Failure,
    },
    /// The answer is not the kind of object that was asked for.
    #[error("{server} does not answer {path} as a Kubernetes API server does; check the kubeconfig")]
    UnexpectedAnswer {
        /// The server's URL.
        server: String,
        /// The request's path.
        path: String,
    },
    /// No request can be made for this name or object.
    #[error("cannot make the request: {0}")]
    Request(Arc<kube::core::request::Error>),
    /// The thread that makes requests could not be started.
    #[error("cannot start: {0}; check the limits on processes and open files")]
    Runtime(Arc<std::io::Error>),
    /// A file cannot be read, or an object in it is invalid.
    #[error(transparent)]
    File(Arc<files::Error>),
    /// The files lack this object. It may still exist in the cluster.
    #[error("the files hold no {0}")]
    NotInFiles(String),
    /// The cluster lacks this object, or it is empty.
    #[error("the cluster has no {0}")]
    NotInCluster(String),
}

impl Error {
    /// The HTTP status code, if the server answered.
    pub fn code(&self) -> Option<u16> {
        if let Self::Status { code, .. } = self { Some(*code) } else { None }
    }
}

impl From<files::Error> for Error {
    fn from(error: files::Error) -> Self {
        Self::File(error.into())
    }
}

impl From<kube::core::request::Error> for Error {
    fn from(error: kube::core::request::Error) -> Self {
        Self::Request(error.into())
    }
}

fn describe(server: &str, cause: &Failure) -> String {
    match cause {
        Failure::Transport(_) => {
            format!("cannot reach {server}: {cause}; check that it is up, and that the context is right")
        }
        Failure::Credentials(_) => cause.to_string(),
        _ => format!("cannot talk to {server}: {cause}"),
    }
}
