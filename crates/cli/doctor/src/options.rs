//! The command's flags.

use std::path::PathBuf;
use std::time::Duration;

/// What to audit.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Options {
    /// Audit manifests instead of a cluster: files, folders, or - for standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1..)]
    #[arg(conflicts_with_all = ["kubeconfig", "context", "as_user"])]
    pub(crate) files: Vec<PathBuf>,
    /// Audit this machine instead of a cluster
    #[arg(long, conflicts_with_all = ["files", "daemon_sets", "kubeconfig", "context", "as_user"])]
    pub(crate) local: bool,
    /// Also run the checks of --local on every node, in a short-lived pod
    #[arg(long, conflicts_with_all = ["files", "local"])]
    pub(crate) nodes: bool,
    /// Audit this DaemonSet too; may be repeated
    #[arg(long = "daemonset", value_name = "[NAMESPACE/]NAME")]
    pub(crate) daemon_sets: Vec<String>,
    /// For how long a nodegate daemon may have been out of touch with the API
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = model::parse_timeout)]
    pub(crate) max_data_age: Duration,
    /// How many nodegate pods of each DaemonSet to ask for their state
    #[arg(long, value_name = "N", default_value_t = 200)]
    pub(crate) max_probes: u16,
    /// Whether to read no workloads but the node daemons.
    #[arg(skip)]
    pub(crate) reads_only_daemons: bool,
    #[command(flatten, next_help_heading = "With --nodes")]
    pub(crate) pods: node_pods::Args,
    /// How long a pod may take, which includes pulling the image
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = model::parse_timeout)]
    pub(crate) timeout: Duration,
    #[command(flatten)]
    pub(crate) access: model::Access,
}
