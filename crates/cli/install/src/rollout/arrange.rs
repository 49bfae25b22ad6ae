//! The changes to objects that come before and after the nodes' turns.
//!
//! A run may be killed after any request. So the record is written before what it describes, a label outlasts
//! every gate that needs it, and each step can be made again.

use serde_json::Value;

use super::Rollout;
use crate::gate::{self, Place, Side};
use crate::nodes::{self, Node};
use crate::record::Goal;
use crate::{Result, daemon_set, kubeadm, objects};

impl Rollout<'_> {
    /// Annotates namespaces, and writes the record. No pod is touched yet.
    pub(super) fn begin(&mut self) -> Result<()> {
        if self.plan.found.as_ref().is_none_or(|found| found.incumbent.is_none()) {
            self.relabel(&self.plan.nodes, |node| self.plan.record.incumbent.and(node.label))?;
        }
        for grant in &self.plan.grants {
            objects::edit(self.api, &grant.namespace, |namespace| grant.apply_to(namespace))?;
        }
        self.save()
    }

    /// Undoes [`Self::begin`], apart from the annotations, which an agent without restrictions does not read.
    pub(super) fn abandon(mut self) -> Result<()> {
        match &self.plan.found {
            Some(found) => self.plan.store.save(self.api, found),
            None => self.plan.store.delete(self.api),
        }
    }

    /// Puts the goal's objects in place, with every DaemonSet held so that only a node's turn changes its pod.
    pub(super) fn arrange(&mut self) -> Result<()> {
        self.plan.record.note_goal(&self.plan.goal);
        self.save()?;
        self.sweep_errands()?;
        let (api, plan) = (self.api, &self.plan);
        let (component, incumbent) = (plan.component, plan.record.incumbent);
        if plan.goal != Goal::Predecessor
            && matches!(plan.record.kubeadm, Some(kubeadm::Change::Disabled { .. }))
        {
            objects::edit(api, &kubeadm::configuration(), kubeadm::disable)?;
        }
        let ours = nodes::our_daemon_set(component, &plan.record.namespace);
        let hold = |side| move |daemon_set: &mut Value| gate::hold(daemon_set, component, side, incumbent);
        for mut object in plan.goal.objects().iter().cloned() {
            if object["kind"] == "DaemonSet" {
                hold(Side::Nodegate)(&mut object);
            }
            api.apply(&objects::path(&object), &object)?;
        }
        objects::edit(api, &ours, |live| {
            if let Some(wanted) = plan.goal.daemon_set() {
                daemon_set::copy_placement(wanted, live);
            }
            hold(Side::Nodegate)(live);
        })?;
        if let Some(backup) = plan.record.replaced.as_ref().filter(|_| incumbent.is_some()) {
            let is_needed = plan.goal == Goal::Predecessor || plan.goal.stage().is_some();
            for mut object in backup.objects().filter(|_| is_needed) {
                if object["kind"] == "DaemonSet" {
                    hold(Side::Predecessor)(&mut object);
                }
                objects::create_if_absent(api, &object)?;
            }
            objects::edit(api, &backup.daemon_set, hold(Side::Predecessor))?;
            daemon_set::await_controller(api, &backup.daemon_set, self.pace.timeout)?;
        }
        daemon_set::await_controller(api, &ours, self.pace.timeout)
    }

    /// Lets the side that has won run everywhere, and removes the other. After a stage both stay gated.
    pub(super) fn conclude(&mut self) -> Result<()> {
        let (api, plan) = (self.api, &self.plan);
        plan.store.check(api)?;
        let is_last_stage = plan.goal.stage().is_none();
        if let Some(winner) = plan.goal.daemon_set().or(plan.predecessor()).filter(|_| is_last_stage) {
            daemon_set::release(api, winner, plan.component, self.pace.timeout)?;
        }
        match (&plan.goal, &plan.record.kubeadm) {
            (Goal::Predecessor, Some(kubeadm::Change::Disabled { before, after })) => {
                objects::edit(api, &kubeadm::configuration(), |map| kubeadm::restore(map, before, after))?;
            }
            (Goal::Nodegate { stage: None, .. }, change) => {
                if let Some(loser) = plan.predecessor() {
                    if plan.record.incumbent.is_some() {
                        api.delete(&objects::path(loser))?;
                    }
                    if *change == Some(kubeadm::Change::ConfigMapDeleted) {
                        api.delete(&objects::path(&kubeadm::proxy_config_map()))?;
                    }
                }
            }
            _ => {}
        }
        for spent in plan.record.created.iter().rev().filter(|it| !plan.goal.includes(it)) {
            api.delete(&objects::path(spent))?;
        }

        let record = &mut self.plan.record;
        record.created.retain(|it| self.plan.goal.includes(it));
        record.incumbent = record.incumbent.filter(|_| !is_last_stage);
        record.fallback = None;
        self.save()?;
        if is_last_stage {
            self.relabel(&nodes::list(api, self.plan.component, &self.plan.record)?, |_| None)?;
        }
        if self.plan.goal == Goal::Predecessor { self.plan.store.delete(api) } else { Ok(()) }
    }

    fn relabel(&self, nodes: &[Node], place: impl Fn(&Node) -> Option<Place> + Sync) -> Result<()> {
        let component = self.plan.component;
        let relabel = |node: &Node| {
            let (now, wanted) = (node.facts.labels.get(component.handover_label()), place(node));
            match now.map(String::as_str) == wanted.map(Place::value) {
                true => Ok(()),
                false => nodes::set_label(self.api, component, node.name(), wanted),
            }
        };
        ops::parallel(nodes, relabel).into_iter().collect()
    }

    fn save(&mut self) -> Result<()> {
        self.plan.store.save(self.api, &self.plan.record)
    }
}
