//! The validated configuration of the agent and of the server.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use crate::metadata_path::AllowedPath;
use crate::{Base, Interfaces, PatternFormat, SessionSettings};

/// The flags, validated and grouped by the part of the agent that uses them.
pub struct Settings {
    /// How to reach the API servers.
    pub api: ApiSettings,
    /// `--node`.
    pub node: Option<String>,
    /// `--startup-taint`.
    pub startup_taint: Option<String>,
    /// `--state-dir`.
    pub state_dir: PathBuf,
    /// How to find the pod that sent a request.
    pub callers: CallerSettings,
    /// How to choose a pod's role.
    pub roles: RoleSettings,
    /// The servers that credentials come from. Without them, the agent calls STS itself.
    pub servers: Option<ServerAccess>,
    /// For how long results from STS last.
    pub lifetimes: Lifetimes,
    /// Which packets to redirect to the agent.
    pub redirect: Redirect,
    /// `--boot-report`.
    pub boot_report: Option<PathBuf>,
    /// Whether the binary was started as `kube2iam`, and so probably has no readiness probe.
    pub is_named_kube2iam: bool,
    /// The metadata service that requests are forwarded to: the first `--metadata-addr`.
    pub upstream: SocketAddr,
    /// `--metrics-port`.
    pub metrics_port: u16,
    /// `--allow-route`.
    pub allowed_paths: Vec<AllowedPath>,
    /// `--require-imdsv2`.
    pub tokens: TokenRequirement,
    /// `--rate-limit`.
    pub rate_limit: u32,
    /// `--debug`.
    pub serves_debug: bool,
    /// Values that are accepted because kube2iam accepts them, but are probably mistakes.
    pub warnings: Vec<String>,
}

impl Settings {
    /// The port for pods and health checks, and the port for metrics.
    pub fn ports(&self) -> (u16, u16) {
        (self.redirect.port, self.metrics_port)
    }
}

/// How an agent finds its servers, and proves who it is to them.
#[derive(Clone, Debug)]
pub struct ServerAccess {
    /// `--iam-server-namespace`.
    pub namespace: String,
    /// `--iam-server-token-file`.
    pub token_file: PathBuf,
}

/// The flags of `nodegate iam-server`, validated.
pub struct ServerSettings {
    /// How to reach the API servers.
    pub api: ApiSettings,
    /// `--node`.
    pub node: String,
    /// `--state-dir`.
    pub state_dir: PathBuf,
    /// How to find the pod that an agent asks about.
    pub callers: CallerSettings,
    /// How to choose a pod's role.
    pub roles: RoleSettings,
    /// For how long results from STS last.
    pub lifetimes: Lifetimes,
    /// The metadata service: the first `--metadata-addr`.
    pub upstream: SocketAddr,
    /// `--namespace`.
    pub namespace: String,
    /// `--agent-service-account`.
    pub agent_account: String,
    /// `--host-ip`.
    pub host_ips: Vec<IpAddr>,
    /// `--listen-port`.
    pub port: u16,
    /// `--status-port`.
    pub status_port: u16,
    /// `--sts-rate`.
    pub sts_rate: u32,
    /// `--key-rotation`.
    pub key_rotation: Duration,
}

/// The API servers and the credentials for them. It does not implement `Debug`, because it holds a token.
#[derive(Clone)]
pub struct ApiSettings {
    /// `--kubeconfig`.
    pub kubeconfig: Option<PathBuf>,
    /// `--api-server`.
    pub servers: Vec<String>,
    /// `--api-token`.
    pub token: Option<String>,
    /// `--insecure`.
    pub is_insecure: bool,
    /// `--api-discovery`.
    pub discovers_servers: bool,
}

/// How a request's source address is traced to a pod.
#[derive(Clone, Debug)]
pub struct CallerSettings {
    /// The annotations to read.
    pub keys: AnnotationKeys,
    /// For how long a request waits for the watch to deliver its pod.
    pub wait: Duration,
    /// For how long cached pods are trusted while no API server answers. `None` is no limit.
    pub max_staleness: Option<Duration>,
    /// Whether namespaces are watched.
    pub namespaces: NamespaceWatch,
    /// `--service-account-roles`.
    pub watches_accounts: bool,
    /// The namespaces whose pods may bypass the redirect without making the agent unready.
    pub trusted_namespaces: Vec<String>,
}

/// The keys of the annotations that flags can rename.
#[derive(Clone, Debug)]
pub struct AnnotationKeys {
    /// The pod annotation that names the role.
    pub role: String,
    /// The pod annotation that holds the external ID.
    pub external_id: String,
    /// The namespace annotation that lists the allowed roles.
    pub allowed_roles: String,
}

/// Whether the agent watches namespaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NamespaceWatch {
    /// Restrictions are on, so a pod is served only once its namespace is known.
    Required,
    /// Only `/debug/store` shows them, so the permission to list them may be missing.
    Optional,
    /// Nothing uses them.
    Off,
}

/// The flags about roles.
#[derive(Clone, Debug)]
pub struct RoleSettings {
    /// The prefix that turns a role name into an ARN.
    pub base: Discoverable<Base>,
    /// The role of pods that name none.
    pub default: Discoverable<Option<String>>,
    /// `None` if any pod may have any role.
    pub restrictions: Option<Restrictions>,
    /// `--pod-roles`.
    pub allows_pod_roles: bool,
    /// Whether static pods get roles. A server gives them none, because a kubelet can make one up in any namespace.
    pub serves_static_pods: bool,
    /// `--hub-role`.
    pub hub: Option<String>,
    /// What STS is told about a pod.
    pub session: SessionSettings,
}

/// A value that is either given or discovered at start-up.
#[derive(Clone, Debug)]
pub enum Discoverable<T> {
    /// From the flags.
    Given(T),
    /// To be read from the metadata service.
    Discover,
}

/// Namespace restrictions, when they are on.
#[derive(Clone, Copy, Debug)]
pub struct Restrictions {
    /// `--namespace-restriction-format`.
    pub format: PatternFormat,
    /// Whether `--namespace-restrictions` is absent. kube2iam with the same flags would then restrict nothing.
    pub is_by_default: bool,
}

/// For how long the results of AssumeRole last.
#[derive(Clone, Copy, Debug)]
pub struct Lifetimes {
    /// The session duration that STS is asked for.
    pub session: Duration,
    /// The least time for which a failure is cached.
    pub failure: Duration,
}

/// Which pods must send an IMDSv2 token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenRequirement {
    /// Tokens are optional.
    NoPod,
    /// All pods but those that already ran under an agent which required no token.
    NewPods,
    /// Tokens are always required.
    EveryPod,
}

/// Which requests are redirected, and where to.
#[derive(Clone, Debug)]
pub struct Redirect {
    /// The metadata service's addresses, sorted.
    pub metadata: Vec<SocketAddr>,
    /// The addresses of the container-credentials protocol. It is off if there is none.
    pub container_credentials: Vec<SocketAddr>,
    /// The node's addresses to redirect to: at most one of each IP family.
    pub host_ips: Vec<IpAddr>,
    /// `--app-port`.
    pub port: u16,
    /// `--host-interface`.
    pub interfaces: Interfaces,
    /// `--verify-source`.
    pub verifies_source: bool,
    /// Whether the agent installs the DNAT rules. If not, it only blocks the metadata service, and another program
    /// must redirect.
    pub installs_dnat: bool,
}

impl Redirect {
    /// Where pods may send requests: each redirected address, and the agent's port at each `--host-ip`.
    pub fn frontend_addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.metadata
            .iter()
            .chain(&self.container_credentials)
            .copied()
            .chain(self.host_ips.iter().map(|ip| SocketAddr::new(*ip, self.port)))
    }
}
