//! The agent's command line: kube2iam's 32 flags, and those that nodegate adds.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::shared::{API, ApiOptions, LogOptions, RoleOptions, go_style_switch};
use crate::metadata_path::AllowedPath;
use crate::values::{duration, parse_endpoint, token_requirement};
use crate::{SERVER_TOKEN_PATH, TokenRequirement};

const SERVERS: &str = "Credentials servers";
const REDIRECT: &str = "Redirect";
const SERVING: &str = "Serving";
const IGNORED: &str = "Accepted for compatibility with kube2iam, with no effect";

/// Give each pod its own AWS role; takes kube2iam's flags
// It does not implement `Debug`, because it holds a token.
#[derive(clap::Parser)]
#[command(name = "kube2iam", args_override_self = true, disable_version_flag = true, mut_args = go_style_switch)]
pub struct Options {
    #[command(flatten)]
    pub(crate) api: ApiOptions,
    /// Remove the taint with this key from the node, once ready
    #[arg(long, value_name = "KEY", help_heading = API)]
    pub(crate) startup_taint: Option<String>,
    #[command(flatten)]
    pub(crate) roles: RoleOptions,

    /// Get credentials from the `nodegate iam-server` pods of this namespace, and never from STS
    #[arg(long, value_name = "NAME", help_heading = SERVERS)]
    pub(crate) iam_server_namespace: Option<String>,
    /// The pod's token for those servers, whose audience is nodegate-iam-server
    #[arg(long, value_name = "FILE", default_value = SERVER_TOKEN_PATH, help_heading = SERVERS)]
    pub(crate) iam_server_token_file: PathBuf,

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

    /// Also serve EKS Pod Identity's protocol, which identifies a pod by its token
    #[arg(long, help_heading = SERVING)]
    pub(crate) container_credentials: bool,
    /// The addresses at which pods ask by that protocol
    #[arg(long, value_name = "IP", value_delimiter = ',', default_value = "169.254.170.23,fd00:ec2::23")]
    #[arg(value_parser = parse_endpoint, help_heading = SERVING)]
    pub(crate) container_credentials_addr: Vec<SocketAddr>,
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

    #[command(flatten)]
    log: LogOptions,
    /// Print the version and exit
    #[arg(long, help_heading = "Options")]
    version: bool,

    #[arg(skip)]
    pub(crate) is_named_kube2iam: bool,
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

    /// The log settings.
    pub fn logging(&self) -> logging::Settings {
        self.log.settings()
    }
}
