//! The two commands' flags.

use std::path::PathBuf;
use std::time::Duration;

use model::Component;

/// What `nodegate install` takes.
#[derive(Debug, clap::Args)]
pub struct InstallOptions {
    #[command(flatten)]
    pub(crate) choices: manifests::Args,
    /// Undo an earlier --node-selector or --toleration
    #[arg(long, conflicts_with_all = ["node_selector", "tolerations"])]
    pub(crate) all_nodes: bool,
    /// The proxy's KubeProxyConfiguration, in place of the one in use
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// Go on in nftables mode although a node's FORWARD chain seems to drop Service traffic
    #[arg(long)]
    pub(crate) ignore_forward_policy: bool,
    /// The system that made the old DaemonSet has been told to leave it alone
    #[arg(long)]
    pub(crate) owner_disabled: bool,
    #[command(flatten)]
    pub(crate) rollout: RolloutOptions,
    /// Flags for the daemon, in place of any of the same name that are in use
    #[arg(last = true, value_name = "DAEMON FLAGS", help_heading = None)]
    pub(crate) arguments: Vec<String>,
}

/// What `nodegate uninstall` takes.
#[derive(Debug, clap::Args)]
pub struct UninstallOptions {
    /// The daemon [default: all that are installed]
    #[arg(long, value_enum)]
    pub(crate) component: Option<Component>,
    /// Leave nodegate's rules on the nodes, as when its image can no longer be run
    #[arg(long)]
    pub(crate) keep_rules: bool,
    #[command(flatten)]
    pub(crate) rollout: RolloutOptions,
}

/// The flags of both commands.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Rollout")]
pub struct RolloutOptions {
    /// Show the plan and the server's diff, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Do not ask
    #[arg(short, long)]
    pub yes: bool,
    /// The node to go first [default: the first worker that is ready]
    #[arg(long, value_name = "NODE")]
    pub canary: Option<String>,
    /// For how long its pod must stay ready before the rest follow
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = model::parse_timeout)]
    pub canary_wait: Duration,
    /// How many nodes to change at a time [default: a tenth of them, up to 50]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..=200))]
    pub parallel: Option<u16>,
    /// How long each step on a node may take
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = model::parse_timeout)]
    pub timeout: Duration,
    /// A broken node, which then changes last and is not checked or waited for; may be repeated
    #[arg(long = "skip-node", value_name = "NODE", value_delimiter = ',')]
    pub skipped_nodes: Vec<String>,
    #[command(flatten)]
    pub access: model::Access,
}

impl RolloutOptions {
    /// How many of `total` nodes may change at once.
    pub fn parallelism(&self, total: usize) -> usize {
        self.parallel.map_or((total / 10).clamp(1, 50), usize::from)
    }
}
