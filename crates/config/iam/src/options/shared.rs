//! The flags that the agent and the server have in common.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Arg, ArgAction};
use tracing::Level;

use crate::values::{boolean, duration, log_level, session_naming, tag_value};
use crate::{DEFAULT_NAMESPACE_KEY, DEFAULT_ROLE_KEY, DEFAULT_STATE_DIR, Scope, SessionNaming};

pub const API: &str = "Kubernetes";
const ROLES: &str = "Roles";
const SESSIONS: &str = "Sessions";

// It does not implement `Debug`, because it holds a token.
#[derive(clap::Args)]
#[group(skip)]
pub struct ApiOptions {
    /// A kubeconfig, the first choice of identity
    #[arg(long, value_name = "FILE", help_heading = API)]
    pub kubeconfig: Option<String>,
    /// API servers to try first; may be repeated, or a list
    #[arg(long, value_name = "URL", value_delimiter = ',', help_heading = API)]
    pub api_server: Vec<String>,
    /// A bearer token for --api-server, the second choice; the last is the pod's ServiceAccount
    #[arg(long, value_name = "TOKEN", allow_hyphen_values = true, help_heading = API)]
    pub api_token: Option<String>,
    /// Do not verify the API server, unless the identity is the pod's ServiceAccount
    #[arg(long, help_heading = API)]
    pub insecure: bool,
    /// Look for further API servers in the cluster
    #[arg(long, default_value_t = true, help_heading = API)]
    pub api_discovery: bool,
    /// This node's name [default: the node of its own pod]
    #[arg(long, value_name = "NAME", help_heading = API)]
    pub node: Option<String>,
    /// For how long pods keep their roles while no API server answers [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = duration, help_heading = API)]
    pub max_staleness: Option<Duration>,
    /// The folder for state that must survive a restart
    #[arg(long, value_name = "FOLDER", default_value = DEFAULT_STATE_DIR, help_heading = API)]
    pub state_dir: PathBuf,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct RoleOptions {
    /// Give a pod the role in its ServiceAccount's annotation eks.amazonaws.com/role-arn
    #[arg(long, default_value_t = true, help_heading = ROLES)]
    pub service_account_roles: bool,
    /// Let a pod's own annotation name its role, ahead of its ServiceAccount's
    #[arg(long, default_value_t = true, help_heading = ROLES)]
    pub pod_roles: bool,
    /// The prefix that turns a role name into an ARN
    #[arg(long, value_name = "ARN", help_heading = ROLES)]
    pub base_role_arn: Option<String>,
    /// The role of pods that name none
    #[arg(long, value_name = "ROLE", help_heading = ROLES)]
    pub default_role: Option<String>,
    /// Take the base ARN from the node's instance profile
    #[arg(long, help_heading = ROLES)]
    pub auto_discover_base_arn: bool,
    /// Take the base ARN from the instance profile, and make the node's role the default
    #[arg(long, help_heading = ROLES)]
    pub auto_discover_default_role: bool,
    /// The pod annotation that names the role
    #[arg(long, value_name = "KEY", default_value = DEFAULT_ROLE_KEY, help_heading = ROLES)]
    pub iam_role_key: String,
    /// The pod annotation that holds the external ID
    #[arg(long, value_name = "KEY", default_value = "iam.amazonaws.com/external-id", help_heading = ROLES)]
    pub iam_external_id: String,
    /// The namespace annotation that lists the allowed roles
    #[arg(long, value_name = "KEY", default_value = DEFAULT_NAMESPACE_KEY, help_heading = ROLES)]
    pub namespace_key: String,
    /// Give pods only the roles that their namespace allows [default: true]
    #[arg(long, value_name = "BOOL", value_parser = boolean, help_heading = ROLES)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub namespace_restrictions: Option<bool>,
    /// How allowed roles are written: glob or regexp
    #[arg(long, value_name = "FORMAT", default_value = "glob", help_heading = ROLES)]
    pub namespace_restriction_format: String,
    /// Half the lifetime that STS is asked for
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = duration, help_heading = ROLES)]
    pub iam_role_session_ttl: Duration,
    /// For how long, at least, an error from STS is cached
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = duration, help_heading = ROLES)]
    pub iam_role_error_ttl: Duration,
    /// A role to assume first, which then assumes the pods' roles
    #[arg(long, value_name = "ROLE", help_heading = ROLES)]
    pub hub_role: Option<String>,

    /// The role session name in CloudTrail: node for HASH-ROLE, pod for NAMESPACE@POD, or kiam-NAME as it is
    #[arg(long, value_name = "NAMING", default_value = "node", value_parser = session_naming, help_heading = SESSIONS)]
    pub iam_role_session_name: SessionNaming,
    /// Tag sessions with EKS's keys; trust policies must allow sts:TagSession
    #[arg(long, value_name = "SCOPE", value_enum, default_value_t, help_heading = SESSIONS)]
    pub session_tags: Scope,
    /// With --session-tags, the value of the tag eks-cluster-name
    #[arg(long, value_name = "NAME", value_parser = tag_value, help_heading = SESSIONS)]
    pub cluster_name: Option<String>,
    /// With --session-tags, the value of the tag eks-cluster-arn
    #[arg(long, value_name = "ARN", value_parser = tag_value, help_heading = SESSIONS)]
    pub cluster_arn: Option<String>,
    /// Set the source identity to NAMESPACE@NAME; trust policies must allow sts:SetSourceIdentity
    #[arg(long, value_name = "SCOPE", value_enum, default_value_t, help_heading = SESSIONS)]
    pub source_identity: Scope,
    /// Send the external ID PREFIX/NAMESPACE/SERVICEACCOUNT, and refuse pods that name another
    #[arg(long, value_name = "PREFIX", help_heading = SESSIONS)]
    pub external_id_prefix: Option<String>,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct LogOptions {
    /// error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info", value_parser = log_level, help_heading = "Options")]
    log_level: Level,
    /// text or json
    #[arg(long, value_name = "FORMAT", default_value = "text", help_heading = "Options")]
    log_format: String,
    /// Log at debug level, which adds each request
    #[arg(long, help_heading = "Options")]
    verbose: bool,
}

impl LogOptions {
    /// Libraries stay silent at every level, because the AWS SDK logs whole requests.
    pub fn settings(&self) -> logging::Settings {
        let is_json = self.log_format.eq_ignore_ascii_case("json");
        logging::Settings {
            format: if is_json { logging::Format::Json } else { logging::Format::Text },
            verbosity: 5,
            least_severity: Some(if self.verbose { Level::DEBUG } else { self.log_level }),
            ..logging::Settings::default()
        }
    }
}

/// Makes a switch behave as in Go: it also takes `=true` and `=false`, but never a value in a separate word.
pub fn go_style_switch(flag: Arg) -> Arg {
    if !matches!(flag.get_action(), ArgAction::SetTrue) {
        return flag;
    }
    let flag = if flag.get_default_values().is_empty() { flag.default_value("false") } else { flag };
    let is_off = flag.get_default_values() == ["false"];
    flag.action(ArgAction::Set)
        .value_parser(boolean)
        .value_name("BOOL")
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .hide_default_value(is_off)
}
