//! The command line: kube2iam's 32 flags, and those that nodegate adds.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Arg, ArgAction};
use tracing::Level;

use crate::metadata_path::AllowedPath;
use crate::values::{boolean, duration, log_level, parse_endpoint, token_requirement};
use crate::{DEFAULT_NAMESPACE_KEY, DEFAULT_ROLE_KEY, DEFAULT_STATE_DIR, SessionNaming, TokenRequirement};

const API: &str = "Kubernetes";
const ROLES: &str = "Roles";
const REDIRECT: &str = "Redirect";
const SERVING: &str = "Serving";
const IGNORED: &str = "Accepted for compatibility with kube2iam, with no effect";

/// Give each pod its own AWS role; takes kube2iam's flags
// It does not implement `Debug`, because it holds a token.
#[derive(clap::Parser)]
#[command(name = "kube2iam", args_override_self = true, disable_version_flag = true, mut_args = go_style_switch)]
pub struct Options {
    /// A kubeconfig, the first choice of identity
    #[arg(long, value_name = "FILE", help_heading = API)]
    pub(crate) kubeconfig: Option<String>,
    /// API servers to try first; may be repeated, or a list
    #[arg(long, value_name = "URL", value_delimiter = ',', help_heading = API)]
    pub(crate) api_server: Vec<String>,
    /// A bearer token for --api-server, the second choice; the last is the pod's ServiceAccount
    #[arg(long, value_name = "TOKEN", allow_hyphen_values = true, help_heading = API)]
    pub(crate) api_token: Option<String>,
    /// Do not verify the API server, unless the identity is the pod's ServiceAccount
    #[arg(long, help_heading = API)]
    pub(crate) insecure: bool,
    /// Look for further API servers in the cluster
    #[arg(long, default_value_t = true, help_heading = API)]
    pub(crate) api_discovery: bool,
    /// This node's name [default: the node of the agent's own pod]
    #[arg(long, value_name = "NAME", help_heading = API)]
    pub(crate) node: Option<String>,
    /// Remove the taint with this key from the node, once ready
    #[arg(long, value_name = "KEY", help_heading = API)]
    pub(crate) startup_taint: Option<String>,
    /// For how long pods keep their roles while no API server answers [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = duration, help_heading = API)]
    pub(crate) max_staleness: Option<Duration>,
    /// The folder for state that must survive a restart
    #[arg(long, value_name = "FOLDER", default_value = DEFAULT_STATE_DIR, help_heading = API)]
    pub(crate) state_dir: PathBuf,

    /// The prefix that turns a role name into an ARN
    #[arg(long, value_name = "ARN", help_heading = ROLES)]
    pub(crate) base_role_arn: Option<String>,
    /// The role of pods that name none
    #[arg(long, value_name = "ROLE", help_heading = ROLES)]
    pub(crate) default_role: Option<String>,
    /// Take the base ARN from the node's instance profile
    #[arg(long, help_heading = ROLES)]
    pub(crate) auto_discover_base_arn: bool,
    /// Take the base ARN from the instance profile, and make the node's role the default
    #[arg(long, help_heading = ROLES)]
    pub(crate) auto_discover_default_role: bool,
    /// The pod annotation that names the role
    #[arg(long, value_name = "KEY", default_value = DEFAULT_ROLE_KEY, help_heading = ROLES)]
    pub(crate) iam_role_key: String,
    /// The pod annotation that holds the external ID
    #[arg(long, value_name = "KEY", default_value = "iam.amazonaws.com/external-id", help_heading = ROLES)]
    pub(crate) iam_external_id: String,
    /// The namespace annotation that lists the allowed roles
    #[arg(long, value_name = "KEY", default_value = DEFAULT_NAMESPACE_KEY, help_heading = ROLES)]
    pub(crate) namespace_key: String,
    /// Give pods only the roles that their namespace allows [default: true]
    #[arg(long, value_name = "BOOL", value_parser = boolean, help_heading = ROLES)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(crate) namespace_restrictions: Option<bool>,
    /// How allowed roles are written: glob or regexp
    #[arg(long, value_name = "FORMAT", default_value = "glob", help_heading = ROLES)]
    pub(crate) namespace_restriction_format: String,
    /// Half the lifetime that STS is asked for
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = duration, help_heading = ROLES)]
    pub(crate) iam_role_session_ttl: Duration,
    /// For how long, at least, an error from STS is cached
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = duration, help_heading = ROLES)]
    pub(crate) iam_role_error_ttl: Duration,
    /// What the role session name identifies in CloudTrail
    #[arg(long, value_name = "SCOPE", value_enum, default_value_t, help_heading = ROLES)]
    pub(crate) iam_role_session_name: SessionNaming,

    /// Redirect pods to the agent, in nftables; without it they are only blocked from the metadata service
    #[arg(long, help_heading = REDIRECT)]
    pub(crate) iptables: bool,
    /// This node's address, or one of each IP family, to redirect to
    #[arg(long, value_name = "IP", value_delimiter = ',', help_heading = REDIRECT)]
    pub(crate) host_ip: Vec<String>,
    /// The interfaces that pods are behind, such as cali+, cni0,eni+ or !eth0; + is all
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "+", help_heading = REDIRECT)]
    pub(crate) host_interface: Vec<String>,
    /// The metadata service's addresses; all are redirected, and requests are forwarded to the first
    #[arg(long, value_name = "IP", value_delimiter = ',', default_value = "169.254.169.254")]
    #[arg(value_parser = parse_endpoint, help_heading = REDIRECT)]
    pub(crate) metadata_addr: Vec<SocketAddr>,
    /// Drop requests whose source address is not behind the interface or bridge port that they came by
    #[arg(long, default_value_t = true, help_heading = REDIRECT)]
    pub(crate) verify_source: bool,
    /// Stay ready although pods of this namespace cannot be guarded; may be repeated, or a list
    #[arg(long, value_name = "NAME", value_delimiter = ',', help_heading = REDIRECT)]
    pub(crate) trusted_namespace: Vec<String>,
    /// Install the redirect and exit
    #[arg(long, help_heading = REDIRECT)]
    init_only: bool,
    /// Remove the redirect and exit; pods then reach the node's role
    #[arg(long, conflicts_with = "init_only", help_heading = REDIRECT)]
    cleanup: bool,
    /// Print the redirect as `nft -f` reads it, and exit
    #[arg(long, conflicts_with_all = ["init_only", "cleanup"], help_heading = REDIRECT)]
    print_rules: bool,
    /// Install a systemd unit that blocks pods from the metadata service at each boot, and exit
    #[arg(long, conflicts_with_all = ["init_only", "cleanup", "print_rules"], help_heading = REDIRECT)]
    guard_boot: bool,
    /// With --guard-boot, write the outcome to this file, and exit with 0 whatever it is
    #[arg(long, value_name = "FILE", help_heading = REDIRECT)]
    pub(crate) boot_report: Option<PathBuf>,
    /// Print a script that does what --guard-boot does on a node's first boot, and exit
    #[arg(long, conflicts_with_all = ["init_only", "cleanup", "print_rules", "guard_boot"], help_heading = REDIRECT)]
    print_user_data: bool,

    /// The port for pods and health checks, on all addresses
    #[arg(long, value_name = "PORT", default_value_t = 8181, help_heading = SERVING)]
    pub(crate) app_port: u16,
    /// The port for /metrics
    #[arg(long, value_name = "PORT", default_value_t = 8181, help_heading = SERVING)]
    pub(crate) metrics_port: u16,
    /// For how long a request waits for its pod to become known
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = duration, help_heading = SERVING)]
    pub(crate) backoff_max_elapsed_time: Duration,
    /// Let pods read a hidden path, such as user-data or meta-data/tags/*; may be repeated
    #[arg(long, value_name = "PATH", help_heading = SERVING)]
    pub(crate) allow_route: Vec<AllowedPath>,
    /// Refuse requests that carry no IMDSv2 token; new-pods exempts the pods that ran without the flag
    #[arg(long, value_name = "BOOL|new-pods", default_value = "false", value_parser = token_requirement)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true", help_heading = SERVING)]
    pub(crate) require_imdsv2: TokenRequirement,
    /// Requests a second from each address, with bursts of four times as many; 0 lifts the limit
    #[arg(long, value_name = "RATE", default_value_t = 500, help_heading = SERVING)]
    pub(crate) rate_limit: u32,
    /// Serve /debug/store
    #[arg(long, help_heading = SERVING)]
    pub(crate) debug: bool,

    /// No resync is needed: changes arrive by watch
    #[arg(long, value_name = "DURATION", value_parser = duration, help_heading = IGNORED)]
    cache_resync_period: Option<Duration>,
    /// No polling is needed: the watch wakes a waiting request
    #[arg(long, value_name = "DURATION", value_parser = duration, help_heading = IGNORED)]
    backoff_max_interval: Option<Duration>,
    /// Duplicate addresses are always resolved
    #[arg(long, help_heading = IGNORED)]
    resolve_duplicate_cache_ips: bool,
    /// The regional endpoint is always used
    #[arg(long, help_heading = IGNORED)]
    use_regional_sts_endpoint: bool,

    /// error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info", value_parser = log_level, help_heading = "Options")]
    log_level: Level,
    /// text or json
    #[arg(long, value_name = "FORMAT", default_value = "text", help_heading = "Options")]
    log_format: String,
    /// Log at debug level, which adds each request
    #[arg(long, help_heading = "Options")]
    verbose: bool,
    /// Print the version and exit
    #[arg(long, help_heading = "Options")]
    version: bool,

    #[arg(skip)]
    pub(crate) is_named_kube2iam: bool,
}

/// Makes a switch behave as in Go: it also takes `=true` and `=false`, but never a value in a separate word.
fn go_style_switch(flag: Arg) -> Arg {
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

/// What the flags ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Action {
    Serve,
    InitOnly,
    Cleanup,
    PrintRules,
    GuardBoot,
    PrintUserData,
    Version,
}

impl Options {
    /// Records that the binary was started as `kube2iam`.
    pub fn named_kube2iam(self) -> Self {
        Self { is_named_kube2iam: true, ..self }
    }

    /// What the flags ask for.
    pub fn action(&self) -> Action {
        match self {
            Self { version: true, .. } => Action::Version,
            Self { cleanup: true, .. } => Action::Cleanup,
            Self { print_rules: true, .. } => Action::PrintRules,
            Self { print_user_data: true, .. } => Action::PrintUserData,
            Self { guard_boot: true, .. } => Action::GuardBoot,
            Self { init_only: true, .. } => Action::InitOnly,
            _ => Action::Serve,
        }
    }

    /// The log settings. Libraries stay silent at every level, because the AWS SDK logs whole requests.
    pub fn logging(&self) -> logging::Settings {
        let is_json = self.log_format.eq_ignore_ascii_case("json");
        logging::Settings {
            format: if is_json { logging::Format::Json } else { logging::Format::Text },
            verbosity: 5,
            least_severity: Some(if self.verbose { Level::DEBUG } else { self.log_level }),
            ..logging::Settings::default()
        }
    }
}
