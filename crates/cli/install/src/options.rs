//! The commands' flags.

use std::path::PathBuf;
use std::time::Duration;

use model::Component;

/// What `nodegate install` takes.
#[derive(Debug, Default, clap::Args)]
#[command(mut_arg("image", |it| it.help("The image, in a registry that the nodes can reach [default: the one in use]")))]
pub struct InstallOptions {
    #[command(flatten)]
    pub(crate) choices: manifests::Args,
    /// Undo an earlier --node-selector or --toleration
    #[arg(long, conflicts_with_all = ["node_selector", "tolerations"])]
    pub(crate) all_nodes: bool,
    /// The proxy's KubeProxyConfiguration, in place of the one in use
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// Change one field of the proxy's configuration, or one flag of the IAM agent; may be repeated
    #[arg(long = "set", value_name = "FIELD=VALUE", value_parser = assignment)]
    pub(crate) assignments: Vec<(String, String)>,
    /// Go on although nodePortAddresses holds none of the addresses that some Nodes list
    #[arg(long)]
    pub(crate) ignore_node_port_addresses: bool,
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

impl InstallOptions {
    /// Whether any flag says how the daemon is to run, apart from its image and its nodes.
    pub(crate) fn has_settings(&self) -> bool {
        let manifests::Args { image, component, node_selector, tolerations, .. } = self.choices.clone();
        let without_settings =
            manifests::Args { image, component, node_selector, tolerations, ..Default::default() };
        self.choices != without_settings
            || self.config.is_some()
            || !self.assignments.is_empty()
            || !self.arguments.is_empty()
    }
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (field, value) =
        text.split_once('=').filter(|(field, _)| !field.is_empty()).ok_or("write FIELD=VALUE")?;
    Ok((field.trim_start_matches('-').to_owned(), value.to_owned()))
}

/// What `nodegate rollback` takes.
#[derive(Debug, clap::Args)]
pub struct RollbackOptions {
    /// The daemon [default: those that the last run changed]
    #[arg(long, value_enum)]
    pub(crate) component: Option<Component>,
    #[command(flatten)]
    pub(crate) rollout: RolloutOptions,
}

/// What `nodegate to-helm` takes.
#[derive(Debug, clap::Args)]
pub struct HelmOptions {
    /// The daemon; one release runs one
    #[arg(long, value_enum, default_value_t = Component::Proxy)]
    pub(crate) component: Component,
    /// The name that the Helm release will have [default: nodegate-proxy or nodegate-iam]
    #[arg(long, value_name = "NAME")]
    pub(crate) release: Option<String>,
    /// Only print the values, as for Argo CD, and leave the objects as they are
    #[arg(long)]
    pub(crate) dry_run: bool,
    #[command(flatten)]
    pub(crate) access: model::Access,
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
    /// Bring the old daemon back with the settings that it had, without those that were changed since
    #[arg(long)]
    pub(crate) original_settings: bool,
    #[command(flatten, next_help_heading = "Rules left by a nodegate that is gone")]
    pub(crate) pods: node_pods::Args,
    #[command(flatten)]
    pub(crate) rollout: RolloutOptions,
}

/// The flags of every command that changes nodes.
#[derive(Debug, Default, clap::Args)]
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
    /// Send no test traffic before and after each node changes
    #[arg(long)]
    pub no_check: bool,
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
