//! The crate's error type.

use std::io;

/// Why a namespace could not be made or changed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The process is unprivileged, and the machine does not let it have a user namespace.
    #[error(
        "cannot create private namespaces: unprivileged user namespaces are not allowed here. Run this with \
         sudo, or allow them with sysctl: kernel.apparmor_restrict_unprivileged_userns=0 on Ubuntu, \
         kernel.unprivileged_userns_clone=1 on older Debian, user.max_user_namespaces above 0 anywhere. \
         A container needs --privileged"
    )]
    Forbidden(#[source] io::Error),
    /// The kernel refused one step.
    #[error("cannot {action}")]
    Failed {
        /// The step, as a verb phrase.
        action: String,
        /// The kernel's answer.
        source: io::Error,
    },
}

/// Names the step that a system call belongs to.
pub(crate) trait Context<T> {
    fn while_trying_to(self, action: impl ToString) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn while_trying_to(self, action: impl ToString) -> Result<T, Error> {
        self.map_err(|source| Error::Failed { action: action.to_string(), source: source.into() })
    }
}
