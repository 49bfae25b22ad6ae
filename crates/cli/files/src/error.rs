//! Why the files cannot be used.

use std::io;
use std::path::PathBuf;

/// Names the file, the cause and the fix. It is safe to print to a terminal, and quotes no value but a kind.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("{}", printable(.0))]
    Unreadable(yaml::Error),
    #[error("{}: cannot be listed: {cause}; check its permissions", printable(.folder.display()))]
    UnreadableFolder { folder: PathBuf, cause: io::Error },
    #[error("{}: is more than {limit} folders deep; name a folder further in", printable(.folder.display()))]
    FolderTooDeep { folder: PathBuf, limit: usize },
    #[error("{}: holds no Kubernetes object; give manifests, or the output of `kubectl get -o yaml`", printable(.name))]
    Empty { name: String },
    #[error(
        "the files hold no Kubernetes object, only a kustomization or patches; give the output of `kubectl kustomize FOLDER`"
    )]
    OnlyPatches,
    #[error(
        "{}: holds more than the limit of {objects} objects, or of {} MiB with aliases expanded; give only the namespaces that you need",
        printable(.name), .bytes >> 20
    )]
    TooManyObjects { name: String, objects: usize, bytes: usize },
    #[error("{}: line {line}: {}", printable(.name), printable(.problem))]
    Malformed { name: String, line: usize, problem: Problem },
    #[error("{}: {}", printable(.name), printable(.cause))]
    Field { name: String, cause: yaml::FieldError },
}

/// Why a document, or an item of a list, is not a Kubernetes object.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Problem {
    #[error(
        "this is not a Kubernetes object, as it has no kind; add one such as `kind: Service`, or get the objects with `kubectl get -o yaml`"
    )]
    NoKind,
    #[error("there is no kind {found:?}; write {meant}")]
    MisspeltKind { found: String, meant: &'static str },
    #[error("there is no kind {0:?}; a kind has only ASCII letters and digits")]
    InvalidKind(String),
    #[error("{0} comes twice in one object; put a line of --- between objects")]
    DuplicateKey(String),
}

// `#[from]` would make the cause a source too, and a report would then print it twice, once unescaped.
impl From<yaml::Error> for Error {
    fn from(error: yaml::Error) -> Self {
        Self::Unreadable(error)
    }
}

fn printable(text: impl ToString) -> String {
    terminal::printable(&text.to_string())
}
