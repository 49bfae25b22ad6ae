//! Moves a cluster to nodegate, between its releases, and back.
//!
//! All three are one job: `plan` reads the cluster and settles on a goal, and `rollout` brings one node after
//! another to it. A rollback is the same with the earlier goal. All progress is kept in the cluster, in the
//! `record` and in a label on each node, so a run that is killed loses nothing.

mod console;
mod daemon_set;
mod gate;
mod kubeadm;
mod nodes;
mod objects;
mod options;
mod plan;
mod record;
mod rollout;

use ops::Api;
use ops::terminal::Style;

use console::say;
use options::Pace;
pub use options::{InstallOptions, UninstallOptions};
use plan::Plan;

/// Why a command did not do all that it was asked. Each message names the cause and the mend.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A request failed.
    #[error(transparent)]
    Api(#[from] ops::ApiError),
    /// Going on would do harm, or is not possible.
    #[error("{0}")]
    Stopped(String),
    /// A daemon did not come up on a node.
    #[error("{0}")]
    Failed(String),
    /// Another run has changed the record.
    #[error("another install or uninstall has started since this one, and carries on in its place")]
    Superseded,
}

impl From<manifests::Error> for Error {
    fn from(error: manifests::Error) -> Self {
        Self::Stopped(error.to_string())
    }
}

type Result<T, E = Error> = std::result::Result<T, E>;

/// Takes over from kube-proxy or kube2iam, or upgrades.
pub fn install(options: &InstallOptions) -> Result<()> {
    let api = connect(&options.pace)?;
    carry_out(&api, plan::install(&api, options)?, &options.pace)
}

/// Restores what [`install`] replaced.
pub fn uninstall(options: &UninstallOptions) -> Result<()> {
    let api = connect(&options.pace)?;
    carry_out(&api, plan::uninstall(&api, options)?, &options.pace)
}

fn connect(pace: &Pace) -> Result<Api> {
    let api = pace.access.connect()?;
    say(0, Style::Strong, format_args!("Cluster: {}, Kubernetes {}", api.description(), api.version()));
    Ok(api)
}

fn carry_out(api: &Api, mut plans: Vec<Plan>, pace: &Pace) -> Result<()> {
    plans.iter().for_each(|plan| plan.show(pace.dry_run));
    plans.retain(Plan::has_work);
    console::blank();
    plans.iter_mut().find_map(|plan| plan.obstacle.take()).map_or(Ok(()), Err)?;
    if plans.is_empty() || pace.dry_run {
        say(
            0,
            Style::Plain,
            if plans.is_empty() { "Nothing to do." } else { "Dry run: nothing was changed." },
        );
        return Ok(());
    }
    plan::check_rights(api, &plans)?;
    if !pace.yes {
        console::confirm(&format!("Change the cluster at {}?", api.server()))?;
    }
    rollout::run(api, plans, pace)
}
