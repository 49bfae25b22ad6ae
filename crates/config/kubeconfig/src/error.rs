//! Why a kubeconfig cannot be used. No message quotes a credential.

/// A kubeconfig that cannot be used. The message starts with the file's name.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file cannot be read, is not YAML or JSON, or has a field of the wrong type.
    #[error(transparent)]
    Yaml(#[from] yaml::Error),
    /// The file is well-formed, but no context can be chosen from it.
    #[error("{name} {problem}")]
    Invalid {
        /// The file's name, or the names of merged files joined by colons.
        name: String,
        /// What is wrong with the file.
        problem: Problem,
    },
}

/// What is wrong with a well-formed file. Each message continues a sentence that starts with the file's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Problem {
    #[error(
        "is a KubeProxyConfiguration, not a kubeconfig: --config takes that file, and --kubeconfig or \
         clientConnection.kubeconfig takes the one with the server and credentials"
    )]
    ProxyConfiguration,
    #[error("is a {0:?} object, not a kubeconfig; name a file of kind Config")]
    WrongKind(String),
    #[error("is empty; fill it in, or name no kubeconfig")]
    Empty,
    #[error("has no current-context; set it to one of its contexts, which are {0:?}")]
    NoCurrentContext(Vec<String>),
    #[error("refers to the {kind} {name:?} but does not define it; add it, or use one of {defined:?}")]
    Undefined { kind: &'static str, name: String, defined: Vec<String> },
}
