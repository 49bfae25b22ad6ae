//! The crate's error type.

use rustix::io::Errno;

/// The kernel refused a request, or could not be asked.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {action}: {errno}")]
pub struct Error {
    /// The request, as a verb phrase. For a transaction it is the `nft` text of the operation that failed.
    pub action: String,
    /// The kernel's reason.
    pub errno: Errno,
}

impl Error {
    /// What to add to the message when the refusal is about privilege.
    pub fn privilege_hint(&self) -> &'static str {
        match self.errno {
            Errno::PERM | Errno::ACCESS => {
                "; this needs the capability CAP_NET_ADMIN: run it as root, and in a pod add NET_ADMIN to \
                 securityContext.capabilities"
            }
            Errno::PROTONOSUPPORT => "; the kernel lacks CONFIG_NETFILTER_NETLINK (module nfnetlink)",
            _ => "",
        }
    }

    /// For `map_err`: names the request that an error number belongs to.
    pub(crate) fn during(action: impl std::fmt::Display) -> impl FnOnce(Errno) -> Self {
        move |errno| Self { action: action.to_string(), errno }
    }
}
