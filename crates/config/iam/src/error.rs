//! Why a command line is invalid.

use crate::{Action, InvalidBase, InvalidInterfaces};

/// Why [`parse`](crate::parse) failed. It displays as one line for each problem.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The arguments ask for `--help`.
    #[error("--help prints the usage and exits")]
    Help,
    /// A flag is unknown, or its value is malformed.
    #[error("{}", without_usage(.0))]
    Syntax(clap::Error),
    /// The flags parse, but cannot be used.
    #[error("{}", .problems.join("\n"))]
    Invalid {
        /// What the flags ask for.
        action: Action,
        /// What is wrong with them.
        problems: Problems,
    },
}

/// clap's message and its tip, if any, on one line.
fn without_usage(error: &clap::Error) -> String {
    let text = error.to_string().replace(|c: char| c.is_control() && c != '\n', "?");
    let is_message = |line: &&str| !line.starts_with("Usage:") && !line.starts_with("For more information");
    let lines = text.lines().take_while(is_message).map(str::trim).filter(|line| !line.is_empty());
    Vec::from_iter(lines).join("; ").trim_start_matches("error: ").to_owned()
}

/// Everything that validation found, so that one run reports it all. It displays on one line.
#[derive(Debug, Default, thiserror::Error)]
#[error("{}", self.join("; "))]
pub struct Problems(pub Vec<Problem>);

impl Problems {
    pub(crate) fn add_if(&mut self, is_wrong: bool, problem: Problem) {
        self.0.extend(is_wrong.then_some(problem));
    }

    /// Returns the value, or records the error.
    pub(crate) fn check<T>(&mut self, result: Result<T, impl Into<Problem>>) -> Option<T> {
        result.map_err(|problem| self.0.push(problem.into())).ok()
    }

    fn join(&self, separator: &str) -> String {
        Vec::from_iter(self.0.iter().map(ToString::to_string)).join(separator)
    }
}

/// One invalid value or combination of flags.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum Problem {
    #[error("--iam-role-session-ttl must be from 7m30s to 6h, since STS is asked for twice as long")]
    SessionTtlOutOfRange,
    #[error("--backoff-max-elapsed-time must be 5m or less")]
    PodWaitTooLong,
    #[error("--app-port and --metrics-port must be from 1 to 65535")]
    ZeroPort,
    #[error("--host-ip: {0:?} is not an address that pods can reach; pass the node's own")]
    InvalidHostIp(String),
    #[error("the redirect needs --host-ip; in a pod, take it from status.hostIPs or status.podIP")]
    MissingHostIp,
    #[error("--host-ip takes at most one address of each IP family")]
    TooManyHostIps,
    #[error("--host-interface: {0}")]
    Interfaces(#[from] InvalidInterfaces),
    #[error(
        "--host-interface: a routing rule cannot match a prefix, so --print-user-data needs each exempt interface by \
         its whole name, as in !docker0"
    )]
    ExemptPrefixInUserData,
    #[error("--auto-discover-base-arn cannot go with --base-role-arn; drop one")]
    ConflictingBase,
    #[error("--auto-discover-default-role cannot go with --default-role; drop one")]
    ConflictingDefaultRole,
    #[error("--container-credentials needs --host-ip; in a pod, take it from status.hostIPs or status.podIP")]
    ContainerCredentialsWithoutHostIp,
    #[error(
        "--auto-discover-default-role cannot go with a credentials server, whose own role would give pods every \
         other; name a role with --default-role"
    )]
    NodeRoleWithServer,
    #[error(
        "with --hub-role, --iam-role-session-ttl must be 30m or less, since STS limits a chained session to 1h"
    )]
    ChainedSessionTooLong,
    #[error("--pod-roles=false and --service-account-roles=false leave no way to name a role; drop one")]
    NoRoleSource,
    #[error("--external-id-prefix must be up to 256 letters, digits and _+=,.@:/-")]
    InvalidExternalIdPrefix,
    #[error(
        "--cluster-name and --cluster-arn are the values of session tags; add --session-tags=service-account"
    )]
    ClusterWithoutTags,
    #[error(
        "the server needs --node and --host-ip; in a pod, take them from spec.nodeName and status.podIPs"
    )]
    UnknownServerNode,
    #[error("--hub-role is not a role's ARN; write one, or a role's name with a base ARN")]
    InvalidHubRole,
    #[error("--listen-port and --status-port must differ, and be from 1 to 65535")]
    InvalidServerPorts,
    #[error("--key-rotation must be from 1s to 48h")]
    KeyRotationOutOfRange,
    #[error("--base-role-arn: {0}")]
    Base(#[from] InvalidBase),
}
