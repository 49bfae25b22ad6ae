//! Gives each pod its own AWS role, by standing in for the EC2 metadata service.
//!
//! `redirect` brings a pod's request to `web`. `callers` turns its source address into a pod, with the help of
//! `sandbox`. `metadata` turns its path into a route, `roles` the pod into a role that it may have, and
//! `credentials` that role into keys. Whatever is in doubt at any step is refused.
//!
//! All runs on one asynchronous thread, apart from two that wait for the kernel's news.

mod callers;
mod credentials;
mod daemon;
mod health;
mod limit;
mod metadata;
mod metrics;
mod node;
mod prefetch;
mod redirect;
mod report;
mod roles;
mod sandbox;
mod transition;
mod web;

pub use daemon::run;
pub use redirect::{cleanup, guard_boot, hand_back, init_only, rules_text, user_data};
// TEMPORARY: until the operator's commands use `iam_config`.
pub use iam_config::{
    Action, AllowedRoles, Base, BootReport, CILIUM_CONFIG, DEFAULT_STATE_DIR, HOST_ETC, NamespaceAnnotations,
    Objection, Options, PERMITTED_KEY, PatternFormat, RESTRICTS_BY_DEFAULT, Settings,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const COMMIT: &str = or_unknown(option_env!("NODEGATE_COMMIT"));
const BUILD_DATE: &str = or_unknown(option_env!("NODEGATE_BUILD_DATE"));
use iam_config::CLUSTER_ROLE;

const fn or_unknown(text: Option<&'static str>) -> &'static str {
    if let Some(text) = text { text } else { "unknown" }
}

/// The answer to `--version`, in kube2iam's form.
pub fn version_line() -> String {
    format!("Version: {VERSION} - Commit: {COMMIT} - Date: {BUILD_DATE}")
}

/// Why the daemon cannot run. Each message names the cause and the mend.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The flags are invalid.
    #[error(transparent)]
    Settings(#[from] iam_config::Problems),
    /// The flags do not fit together.
    #[error("{}", .0.join("; "))]
    Flags(Vec<String>),
    /// Under kube2iam's name, it has not been told whether to restrict roles.
    #[error(
        "nodegate restricts roles by namespace unless told otherwise, and kube2iam does not, so choose: annotate the \
         namespaces as `nodegate doctor` prints and pass --namespace-restrictions, or let every pod have any role \
         with --namespace-restrictions=false. Until then this node's pods get no credentials"
    )]
    Undecided,
    /// Under kube2iam's name, running pods would lose their roles, and no probe would halt the rollout.
    #[error("{0}")]
    LostRoles(String),
    /// The node's boots cannot be guarded, or their guard cannot be removed.
    #[error("{0}")]
    Boot(String),
    /// It has no identity.
    #[error(transparent)]
    Identity(#[from] client::IdentityError),
    /// The kernel refused a request.
    #[error("{0}{hint}", hint = redirect::hint(.0))]
    Kernel(#[from] netfilter::Error),
    /// Something that was to be discovered cannot be.
    #[error("{0}")]
    Discovery(String),
    /// A port cannot be opened.
    #[error("cannot listen on port {port}: {cause}; stop what holds it, such as kube2iam, or change {flag}")]
    Listen {
        /// The port.
        port: u16,
        /// The flag that chose it.
        flag: &'static str,
        /// The kernel's reason.
        cause: std::io::Error,
    },
    /// A thread or the runtime could not be started.
    #[error("cannot start: {0}; check the limits on processes and open files")]
    Resources(#[from] std::io::Error),
}

/// 32-bit FNV-1a, which kube2iam uses for session names. It is for labels, never for decisions.
fn short_hash(text: &str) -> u32 {
    text.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}
