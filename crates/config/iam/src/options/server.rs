//! The server's command line.

use std::net::SocketAddr;
use std::time::Duration;

use super::shared::{ApiOptions, LogOptions, RoleOptions, go_style_switch};
use crate::CLUSTER_ROLE;
use crate::values::{duration, parse_endpoint};

const SERVING: &str = "Serving";

/// Assume pods' AWS roles for the IAM agents, so that workers need not
#[derive(clap::Parser)]
#[command(name = "iam-server", args_override_self = true, mut_args = go_style_switch)]
#[command(mut_arg("node", |it| it.help("This node's name, which is required")))]
pub struct ServerOptions {
    #[command(flatten)]
    pub(crate) api: ApiOptions,
    #[command(flatten)]
    pub(crate) roles: RoleOptions,

    /// The namespace of the agents, and of the ConfigMap nodegate-iam-server
    #[arg(long, value_name = "NAME", default_value = "kube-system", help_heading = SERVING)]
    pub(crate) namespace: String,
    /// The agents' ServiceAccount, the only one that is served
    #[arg(long, value_name = "NAME", default_value = CLUSTER_ROLE, help_heading = SERVING)]
    pub(crate) agent_service_account: String,
    /// This node's address, or one of each IP family, at which agents reach the server
    #[arg(long, value_name = "IP", value_delimiter = ',', help_heading = SERVING)]
    pub(crate) host_ip: Vec<String>,
    /// The port for agents, on all addresses
    #[arg(long, value_name = "PORT", default_value_t = 8182, help_heading = SERVING)]
    pub(crate) listen_port: u16,
    /// The port for /readyz, /state and /metrics, on all addresses
    #[arg(long, value_name = "PORT", default_value_t = 8183, help_heading = SERVING)]
    pub(crate) status_port: u16,
    /// The most calls to STS a second; all replicas share the account's quota of 600
    #[arg(long, value_name = "RATE", default_value_t = 150, help_heading = SERVING)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub(crate) sts_rate: u32,
    /// How often the TLS key is replaced
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = duration, help_heading = SERVING)]
    pub(crate) key_rotation: Duration,
    /// The metadata service's addresses; the server's own credentials come from the first
    #[arg(long, value_name = "IP", value_delimiter = ',', default_value = "169.254.169.254")]
    #[arg(value_parser = parse_endpoint, help_heading = SERVING)]
    pub(crate) metadata_addr: Vec<SocketAddr>,

    #[command(flatten)]
    log: LogOptions,
}

impl ServerOptions {
    /// The log settings.
    pub fn logging(&self) -> logging::Settings {
        self.log.settings()
    }
}
