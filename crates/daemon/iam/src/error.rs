//! The errors that stop the agent, the server or a one-shot command.

use std::io;
use std::path::PathBuf;

use netfilter::Errno;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a daemon cannot run, or a command failed. Each message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum Error {
    #[error(transparent)]
    Identity(#[from] client::IdentityError),
    #[error("{0}{hint}", hint = kernel_hint(.0))]
    Kernel(#[from] netfilter::Error),
    #[error("cannot start: {0}; check the limits on processes and open files")]
    Resources(#[from] io::Error),
    #[error("cannot listen on port {port}: {cause}; stop what holds it, such as kube2iam, or change {flag}")]
    Listen { port: u16, flag: &'static str, cause: io::Error },
    #[error(
        "another nodegate IAM agent is running on this node, and a node needs only one; delete one of their DaemonSets \
         or units"
    )]
    SecondAgent,
    #[error("{name}: {cause}")]
    Setting { name: &'static str, cause: BoxError },
    #[error("--default-role: {0:?} is not a role's ARN; write one, or add --base-role-arn")]
    DefaultRole(String),
    #[error("cannot make a TLS key: {0}")]
    Certificate(BoxError),
    #[error("cannot read {item}: {cause}; check --metadata-addr, or set {alternative}")]
    Discovery { item: &'static str, cause: BoxError, alternative: &'static str },
    #[error("cannot discover the base ARN: {0}; set --base-role-arn")]
    BaseDiscovery(#[from] iam_config::InvalidBase),
    #[error(
        "cannot tell which node this is: the identity is not a pod's, and no host-network pod has this machine's \
         address; pass --node, in a pod from spec.nodeName"
    )]
    UnknownNode,
    /// The binary runs as `kube2iam`, and `--namespace-restrictions` is absent.
    #[error(
        "nodegate restricts roles by namespace unless told otherwise, and kube2iam does not, so choose: annotate the \
         namespaces as `nodegate doctor` prints and pass --namespace-restrictions, or let every pod have any role \
         with --namespace-restrictions=false. Until then this node's pods get no credentials"
    )]
    RestrictionsNotChosen,
    #[error(
        "pods that were already running have lost their roles, which their namespaces do not allow: {0}; allow \
         them as `nodegate doctor` advises, delete those pods, or pass --namespace-restrictions=false"
    )]
    LostRoles(String),
    #[error("the node does not run systemd; have it run `nodegate iam --init-only` at each boot")]
    NoSystemd,
    #[error("the node keeps /etc in memory, and forgets it when it reboots")]
    VolatileEtc,
    #[error("{0} added no routing rules at this boot; see `journalctl -u {0}` on the node")]
    UnitFailed(&'static str),
    #[error("cannot write to the node's /etc/systemd/system: {0}")]
    WriteUnit(io::Error),
    #[error("cannot remove {0}: {1}")]
    RemoveUnit(PathBuf, io::Error),
}

/// The fix to append to an error from the kernel.
fn kernel_hint(error: &netfilter::Error) -> &'static str {
    match error.errno {
        Errno::NOENT | Errno::OPNOTSUPP | Errno::AFNOSUPPORT => {
            "; the kernel needs CONFIG_IP_MULTIPLE_TABLES and the modules nf_tables, nft_nat, nft_chain_nat, \
             nft_fib_ipv4 and nft_reject_ipv4, and their IPv6 counterparts"
        }
        _ => error.privilege_hint(),
    }
}
