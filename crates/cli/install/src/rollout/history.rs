//! Keeps what `nodegate rollback` and `kubectl rollout undo` need, and deletes the rest.

use model::Query;

use super::state::Rollout;
use crate::daemon_set::DaemonSet;
use crate::error::Result;
use crate::objects;
use crate::pods::Revisions;
use crate::record::{Goal, Objects, Previous};

impl Rollout<'_> {
    /// Call this once every node has reached the goal.
    pub(super) fn update_history(&mut self) -> Result<()> {
        self.record_previous()?;
        let (plan, nodegate) = (&self.plan, self.nodegate());
        let mut mounted = Vec::new();
        if plan.goal != Goal::Predecessor {
            let revisions = Revisions::read(self.api, &nodegate, plan.component)?;
            for revision in &revisions.all {
                // `kubectl rollout undo` must not lead to a version that was rolled back or abandoned.
                if plan.record.last_revision.is_some_and(|last| revision.number > last)
                    && !revisions.is_current(revision)
                {
                    self.api.delete(&revision.reference)?;
                } else {
                    mounted.extend(revision.daemon().config_maps().map(str::to_owned));
                }
            }
        }
        let mut unused = objects::config_maps(&self.source(), plan.component, nodegate.namespace())?;
        unused.retain(|map| !plan.goal.includes(map) && mounted.iter().all(|name| name != map.name()));
        Ok(unused.iter().try_for_each(|map| self.api.delete(map))?)
    }

    /// The fallback becomes the previous version, unless the run has ended where it began.
    fn record_previous(&mut self) -> Result<()> {
        let (plan, component) = (&self.plan, self.plan.component);
        let before =
            plan.record.fallback.as_ref().and_then(Goal::objects).filter(|_| !plan.record.is_helm_release);
        let Some((before, goal)) = before.zip(plan.goal.objects()) else { return Ok(()) };
        // The goal's own DaemonSet lacks the defaults that the server has added to the fallback's.
        let live = self.source().first::<DaemonSet>(&Query::new(goal.daemon_set.reference().clone()))?;
        let supporting = goal.supporting.clone();
        let now = live.map(|it| Objects { supporting, daemon_set: it.as_authored(component, None).into() });
        if now.is_some_and(|now| !now.run_the_same(before)) {
            self.plan.record.previous =
                Some(Previous { objects: before.clone(), replaced_at: self.started_at });
        }
        Ok(())
    }
}
