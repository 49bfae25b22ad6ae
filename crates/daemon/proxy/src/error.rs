//! The crate's error type.

/// Why the proxy cannot run. Each message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No credentials for the API server were found.
    #[error(transparent)]
    Identity(#[from] client::IdentityError),
    /// The kernel refused a request.
    #[error("{0}{hint}", hint = .0.privilege_hint())]
    Kernel(#[from] netfilter::Error),
    /// The kernel cannot run the rules.
    #[error(transparent)]
    Features(#[from] host::features::Error),
    /// Nothing says which Node this is.
    #[error("this machine has no host name; pass --hostname-override")]
    NoHostName,
    /// A status port cannot be opened, and `bindAddressHardFail` is set.
    #[error(transparent)]
    Listen(#[from] crate::web::ListenError),
    /// A thread or the runtime could not be started.
    #[error("cannot start: {0}; check the limits on processes and open files")]
    Resources(#[from] std::io::Error),
}
