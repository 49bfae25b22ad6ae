//! Moves a cluster to nodegate, between its releases, and back.
//!
//! `install`, `rollback` and `uninstall` take the same steps:
//!
//! 1. `snapshot` reads the cluster.
//! 2. `plan` works out a goal from the snapshot, with no I/O.
//! 3. `preview` has the server dry-run the plan, and shows it.
//! 4. `rollout` brings one node after another to the goal. A rollback is a rollout to the earlier goal.
//!
//! All progress is kept in the cluster, in the `record` and in a label on each node. A run that is killed can be resumed.

mod console;
mod daemon_set;
mod error;
mod handover;
mod helm;
mod kiam;
mod kubeadm;
mod leftovers;
mod nodes;
mod objects;
mod options;
mod plan;
mod pods;
mod preview;
mod progress;
mod record;
mod record_store;
mod rollout;
mod secrets;
mod snapshot;

use model::roles::RoleUse;
use model::{Api, Component, Query, Source};
use terminal::Style;

use console::say;
pub use error::Error;
use error::Result;
pub use helm::to_helm;
pub use leftovers::Leftovers;
use options::RolloutOptions;
pub use options::{HelmOptions, InstallOptions, RollbackOptions, UninstallOptions};
use plan::Plan;
use preview::Preview;
pub use progress::Progress;
use snapshot::Snapshot;

/// Takes over from kube-proxy, kube2iam or kiam, or upgrades.
pub fn install(options: &InstallOptions) -> Result<()> {
    let config = options.config.as_deref().map(yaml::read_text).transpose()?;
    let (api, snapshots) = read_cluster(options.choices.component, &options.rollout)?;
    carry_out(&api, plan::install(snapshots, options, config.as_deref())?, &options.rollout, "install")
}

/// Returns to the previous image and settings, or abandons a run that did not finish.
pub fn rollback(options: &RollbackOptions) -> Result<()> {
    let (api, snapshots) = read_cluster(options.component, &options.rollout)?;
    // Its goal is in the record, from where `install` takes it up. A second `rollback` would abandon it.
    carry_out(&api, plan::rollback(&snapshots)?, &options.rollout, "install")
}

/// Restores what [`install`] replaced, and removes the rules that an earlier nodegate left.
pub fn uninstall(options: &UninstallOptions) -> Result<()> {
    let (api, snapshots) = read_cluster(options.component, &options.rollout)?;
    let plans = plan::uninstall(&snapshots, options)?;
    if plans.is_empty() && !snapshots.iter().any(Snapshot::runs_nodegate) {
        say(
            Style::Faint,
            "Nothing tells of rules that nodegate left on nodes. To look for some, pass --image.",
        );
    }
    carry_out(&api, plans, &options.rollout, "uninstall")
}

fn read_cluster(only: Option<Component>, options: &RolloutOptions) -> Result<(Api, Vec<Snapshot>)> {
    let api = options.access.connect()?;
    say(Style::Strong, format_args!("Cluster: {}, Kubernetes {}", api.description(), api.version()));
    let source = Source::Cluster(api.clone());
    let components = Component::ALL.into_iter().filter(|it| only.is_none_or(|only| only == *it));
    let snapshots = components.map(|it| Snapshot::read(&source, api.version(), it)).collect::<Result<_>>()?;
    Ok((api, snapshots))
}

/// `command` is the subcommand that would carry on if this run stopped.
fn carry_out(api: &Api, mut plans: Vec<Plan>, options: &RolloutOptions, command: &str) -> Result<()> {
    for plan in &mut plans {
        // Listing every pod is slow, so it is left out of the snapshot and done only when the rules change.
        if let Some(change) = plan.role_change.take() {
            plan.keep_roles(&change, &api.list(&Query::all())?, &RoleUse::list(api, &change.after)?);
        }
        if let Some(rules) = plan.first_account_roles.take() {
            plan.warn_of_account_roles(&RoleUse::list_of_accounts(api, &rules)?);
        }
    }
    let previews =
        plans.into_iter().map(|plan| Preview::new(api, plan, options)).collect::<Result<Vec<_>>>()?;
    previews.iter().for_each(|preview| console::write(|page| preview.show(page, options.dry_run)));
    let mut plans: Vec<_> =
        previews.into_iter().filter(Preview::has_work).map(|preview| preview.plan).collect();
    console::write(|page| page.blank());
    plans.iter_mut().find_map(|plan| plan.blocker.take()).map_or(Ok(()), Err)?;
    if plans.is_empty() || options.dry_run {
        say(Style::Plain, if plans.is_empty() { "Nothing to do." } else { "Dry run: nothing was changed." });
        return Ok(());
    }
    preview::check_permissions(api, &plans, !options.no_check)?;
    if !options.yes {
        console::confirm(&format!("Change the cluster at {}?", api.server()))?;
    }
    rollout::run(api, plans, options, command)
}
