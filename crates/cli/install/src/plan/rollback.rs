//! The plan of `rollback`.

use super::state::{Change, Plan};
use crate::error::{Error, Result};
use crate::record::{Goal, Record};
use crate::snapshot::Snapshot;

/// One plan for each component whose last run is unfinished, or else for each that the last run changed.
pub fn rollback(snapshots: &[Snapshot]) -> Result<Vec<Plan>> {
    let records = || snapshots.iter().filter_map(|it| it.record.as_ref());
    // An unfinished run is later than any that has finished. It may have finished one of its two daemons.
    let unfinished = records().find(|it| it.fallback.is_some()).map(|it| it.started_at);
    let Some(last_run) =
        unfinished.or(records().filter_map(|it| Some(Some(it.previous.as_ref()?.replaced_at))).max())
    else {
        let is_helm_release =
            snapshots.iter().flat_map(|it| &it.nodegate).any(super::owners::is_helm_release);
        return Err(Error::stopped(match snapshots.iter().any(|it| it.record.is_some()) {
            _ if is_helm_release => "a Helm release runs nodegate, so go back with `helm rollback`",
            true => {
                "no earlier version is recorded. `nodegate install --image` goes to another image, and `nodegate \
                 uninstall` back to what nodegate replaced"
            }
            false => {
                "`nodegate install` has changed nothing in this cluster, so there is nothing to go back to"
            }
        }));
    };
    // This is the reverse of install's order, since an IAM agent may need the proxy.
    let is_changed = |it: &Record| {
        it.fallback.is_some() || it.previous.as_ref().is_some_and(|it| Some(it.replaced_at) == last_run)
    };
    snapshots
        .iter()
        .rev()
        .filter(|it| it.record.as_ref().is_some_and(is_changed))
        .map(Plan::rollback)
        .collect()
}

impl Plan {
    fn rollback(snapshot: &Snapshot) -> Result<Self> {
        let mut plan = Self::new(snapshot);
        let (stage, previous) = (plan.record.stage.clone(), plan.record.previous.clone());
        let previous = previous.map(|it| Goal::Nodegate { objects: it.objects, stage });
        let goal = plan.record.fallback.clone().or(previous).unwrap_or(Goal::Predecessor);
        plan.is_abandoning = plan.record.fallback.is_some();
        plan.record.upgrade_stage = None;
        plan.record_fallback(snapshot);
        let destination = match (goal.daemon_set(), plan.predecessor()) {
            (Some(daemon_set), _) => format!("{} with its settings", daemon_set.daemon.image()),
            (None, Some(predecessor)) => predecessor.reference().to_string(),
            (None, None) => "no daemon at all".to_owned(),
        };
        let first = if plan.is_abandoning { "abandon the unfinished run, and " } else { "" };
        plan.headline = format!("{first}go back to {destination}");
        if goal == Goal::Predecessor {
            plan.restore_predecessor(snapshot);
        } else if let Some((serving, wanted)) = snapshot.nodegate.first().zip(goal.daemon_set()) {
            plan.compare_role_rules(serving, wanted);
            plan.role_change.take_if(|_| plan.is_abandoning || plan.component != model::Component::Iam);
        }
        if let Some(objects) = goal.objects() {
            plan.describe_changed_settings(snapshot, objects);
        }
        plan.aim_at(goal);
        plan.changes
            .extend((plan.goal == Goal::Predecessor).then(|| Change::Delete(plan.store.reference.clone())));
        if !plan.is_abandoning {
            plan.check_coverage(true)?;
        }
        Ok(plan)
    }
}
