//! The changes to objects that come before and after the nodes are updated.
//!
//! A run may be killed after any request. So the record is written before the change that it describes, a node's label
//! stays for as long as any affinity refers to it, and every step can be repeated.

use std::time::{Duration, Instant};

use k8s_openapi::api::apps::v1::{self as apps, DaemonSetStatus};
use k8s_openapi::api::core::v1 as core;
use model::ObjectRef;
use model::revisions::HASH_LABEL;
use node_pods::poll_delay;

use super::state::Rollout;
use crate::daemon_set::{self, DaemonSet};
use crate::error::{Error, Result};
use crate::handover::{self, NodeState, Side};
use crate::nodes::Node;
use crate::plan::Change;
use crate::pods::{self, Revisions};
use crate::record::Goal;
use crate::{kubeadm, objects};

/// How long to wait for the controller to count relabelled pods. If it has not by then, the worst that follows is a
/// rolling restart.
const RELABEL_TIMEOUT: Duration = Duration::from_secs(30);

impl Rollout<'_> {
    /// Labels nodes, writes the record, and changes what no running daemon reads. No pod changes yet.
    pub(super) fn begin(&mut self) -> Result<()> {
        if self.plan.found.as_ref().is_none_or(|found| found.incumbent.is_none()) {
            self.relabel(&self.plan.nodes, |node| self.plan.record.incumbent.and(node.label))?;
        }
        if self.plan.found.as_ref().is_none_or(|found| found.fallback.is_none()) {
            let revisions = Revisions::read(self.api, &self.nodegate(), self.plan.component)?;
            self.plan.record.started_at = Some(self.started_at);
            self.plan.record.last_revision = Some(revisions.all.last().map_or(0, |it| it.number));
        }
        self.save_record()?;
        for change in &self.plan.changes {
            match change {
                Change::Annotate(it) => {
                    drop(objects::edit(self.api, &it.namespace, |namespace| it.add_to(namespace))?)
                }
                Change::SetFile(it) => drop(objects::edit(self.api, &it.config_map, |map| it.apply_to(map))?),
                Change::Save(object) => drop(self.api.apply(object, object)?),
                _ => {}
            }
        }
        Ok(())
    }

    /// Takes back the settings that an `uninstall`, which did not finish, gave the predecessor.
    fn restore_backup(&mut self) -> Result<()> {
        let Some(original) = self.plan.record.original.take() else { return Ok(()) };
        let edited = self.plan.record.replaced.iter().flat_map(|it| &it.companions);
        for (map, data) in
            original.companions.iter().filter_map(|it| Some((it, it.cast::<core::ConfigMap>()?.data)))
        {
            if edited.clone().any(|it| **it == **map && it != map) {
                objects::edit(self.api, map, |live: &mut core::ConfigMap| live.data.clone_from(&data))?;
            }
        }
        self.plan.record.replaced = Some(original);
        Ok(())
    }

    /// Undoes [`Self::begin`]. The annotations stay, since an agent without restrictions does not read them.
    pub(super) fn abandon(mut self) -> Result<()> {
        if self.plan.found.as_ref().is_none_or(|found| found.original.is_none()) {
            self.restore_backup()?;
        }
        match &self.plan.found {
            Some(found) => self.plan.store.save(self.api, found),
            None => self.plan.store.delete(self.api),
        }
    }

    /// Puts the goal's objects in place. Both DaemonSets are paused, so a pod changes only when its node is updated.
    pub(super) fn prepare_objects(&mut self) -> Result<()> {
        self.plan.record.set_goal(&self.plan.goal);
        self.save_record()?;
        self.delete_old_helper_pods()?;
        let (api, plan, nodegate) = (self.api, &self.plan, self.nodegate().reference);
        if plan.goal != Goal::Predecessor
            && matches!(plan.record.kubeadm, Some(kubeadm::Change::Disabled { .. }))
        {
            objects::edit(api, &model::kubeadm::config_map(), kubeadm::disable_proxy)?;
        }
        let pause =
            |side, it: &mut apps::DaemonSet| handover::pause(it, plan.component, side, plan.record.incumbent);
        if let Some(objects) = plan.goal.objects().filter(|_| !plan.record.is_helm_release) {
            // A new version of the credentials servers reaches every pod at once, so it waits for the canary.
            let mut inert = objects.supporting.iter().filter(|it| !it.is::<apps::DaemonSet>());
            inert.try_for_each(|object| api.apply(object, object).map(drop))?;
            let mut wanted = objects.daemon_set.object.clone();
            wanted.edit(|it| pause(Side::Nodegate, it));
            api.apply(&nodegate, &wanted)?;
        }
        objects::edit(api, &nodegate, |live| {
            plan.goal.daemon_set().inspect(|wanted| daemon_set::copy_placement(wanted, live));
            pause(Side::Nodegate, live);
        })?;
        if let Some(backup) = plan.record.replaced.as_ref().filter(|_| plan.record.incumbent.is_some()) {
            let is_needed = plan.goal == Goal::Predecessor || plan.goal.stage().is_some();
            for mut object in backup.objects().filter(|_| is_needed) {
                if *object == *backup.daemon_set.reference() {
                    object.edit_as(|it| pause(Side::Predecessor, it));
                }
                objects::create_if_absent(api, &object)?;
            }
            objects::edit(api, backup.daemon_set.reference(), |live| pause(Side::Predecessor, live))?;
            self.wait_for_controller(backup.daemon_set.reference())?;
        }
        self.wait_for_controller(&nodegate)
    }

    /// Lets the goal's DaemonSet run everywhere, and deletes the other. Between stages both stay paused.
    pub(super) fn finish_objects(&mut self) -> Result<()> {
        let (api, plan) = (self.api, &self.plan);
        plan.store.check_not_superseded(api)?;
        if plan.record.upgrade_stage.is_some() {
            self.plan.record.staged = self.plan.record.goal.take().and_then(|goal| goal.objects().cloned());
            return self.save_record();
        }
        let is_last_stage = plan.goal.stage().is_none();
        if let Some(remaining) = plan.goal.daemon_set().or(plan.predecessor()).filter(|_| is_last_stage) {
            self.resume(remaining)?;
        }
        match (&plan.goal, &plan.record.kubeadm, plan.predecessor()) {
            (Goal::Predecessor, Some(kubeadm::Change::Disabled { before, after }), _) => {
                objects::edit(api, &model::kubeadm::config_map(), |map| {
                    kubeadm::restore(map, before, after)
                })?;
            }
            (Goal::Nodegate { stage: None, .. }, change, Some(predecessor)) => {
                if plan.record.incumbent.is_some() {
                    api.delete(predecessor.reference())?;
                    plan.record.kiam_server().map_or(Ok(()), |it| api.delete(&it.workload.reference))?;
                }
                if *change == Some(kubeadm::Change::ConfigMapDeleted) {
                    api.delete(&kubeadm::proxy_config_map())?;
                }
            }
            _ => {}
        }
        plan.obsolete().try_for_each(|it| api.delete(it))?;
        self.update_history()?;
        if self.plan.goal == Goal::Predecessor {
            self.update_markers()?;
        } else {
            self.restore_backup()?;
        }

        let record = &mut self.plan.record;
        record.created.retain(|it| self.plan.goal.includes(it));
        record.incumbent = record.incumbent.filter(|_| !is_last_stage);
        (record.fallback, record.goal, record.staged) = (None, None, None);
        (record.last_revision, record.started_at) = (None, None);
        record.previous.take_if(|_| self.plan.goal == Goal::Predecessor);
        self.save_record()?;
        if is_last_stage {
            self.relabel(&self.list_nodes()?, |_| None)?;
        }
        if self.plan.goal == Goal::Predecessor { self.plan.store.delete(api) } else { Ok(()) }
    }

    /// Undoes [`handover::pause`] without restarting any pod that is up to date.
    fn resume(&self, wanted: &DaemonSet) -> Result<()> {
        let (api, at, component) = (self.api, wanted.reference(), self.plan.component);
        if objects::edit(api, at, |live| _ = handover::remove_affinity(live, component))?.is_none() {
            return Ok(());
        }
        self.wait_for_controller(at)?;
        // Removing the affinity made a new revision. Running pods get its label, or the controller would replace them.
        let revisions = Revisions::read(api, wanted.workload(), component)?;
        let mut up_to_date = pods::list(&self.source(), wanted.workload(), None)?;
        up_to_date.retain(|pod| revisions.is_up_to_date(pod) && !pod.is_terminating);
        let unlabelled = Vec::from_iter(up_to_date.iter().filter(|pod| pod.revision != revisions.latest()));
        let relabelled = model::parallel(&unlabelled, |pod| {
            api.set_label(&pod.reference, HASH_LABEL, Some(revisions.latest()))
        });
        relabelled.into_iter().collect::<Result<(), _>>()?;
        self.wait_for_status(at, self.options.timeout.min(RELABEL_TIMEOUT), |status| {
            let expected =
                status.current_number_scheduled.min(up_to_date.len().try_into().unwrap_or(i32::MAX));
            status.updated_number_scheduled.unwrap_or(0) >= expected
        })?;
        // `kubectl rollout undo` to a revision with the affinity would remove the daemon from every node.
        revisions.from_handovers.iter().try_for_each(|revision| api.delete(revision))?;
        let strategy = wanted.update_strategy();
        objects::edit(api, at, |live: &mut apps::DaemonSet| live.spec.update_strategy = strategy.cloned())?;
        Ok(())
    }

    /// Waits until the DaemonSet controller has seen the latest change.
    pub(super) fn wait_for_controller(&self, daemon_set: &ObjectRef) -> Result<()> {
        let timeout = self.options.timeout;
        if self.wait_for_status(daemon_set, timeout, |_| true)? {
            return Ok(());
        }
        Err(Error::stopped(format_args!(
            "nothing has acted on {daemon_set} within {timeout:?}; check that kube-controller-manager runs, and run \
             this again"
        )))
    }

    /// Returns false at the timeout. A DaemonSet that does not exist needs no waiting.
    fn wait_for_status(
        &self,
        at: &ObjectRef,
        timeout: Duration,
        is_good: impl Fn(&DaemonSetStatus) -> bool,
    ) -> Result<bool> {
        let start = Instant::now();
        while let Some(apps::DaemonSet { metadata, status, .. }) = self.api.get(at)? {
            if status.is_some_and(|it| it.observed_generation == metadata.generation && is_good(&it)) {
                break;
            } else if start.elapsed() > timeout {
                return Ok(false);
            }
            poll_delay(start);
        }
        Ok(true)
    }

    fn relabel(&self, nodes: &[Node], state: impl Fn(&Node) -> Option<NodeState> + Sync) -> Result<()> {
        let key = self.plan.component.handover_label();
        let relabel = |node: &Node| match state(node).map(NodeState::label_value) {
            wanted if wanted == node.info.labels.get(key).map(String::as_str) => Ok(()),
            wanted => self.api.set_label(&ObjectRef::of::<core::Node>("", node.name()), key, wanted),
        };
        Ok(model::parallel(nodes, relabel).into_iter().collect::<Result<(), _>>()?)
    }

    fn save_record(&mut self) -> Result<()> {
        self.plan.store.save(self.api, &self.plan.record)
    }
}
