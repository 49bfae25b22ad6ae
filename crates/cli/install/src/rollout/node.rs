//! Moves one node from one daemon's pod to another's. No daemon removes its rules when it stops, so the node keeps
//! working throughout.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{self as core, Event};
use model::daemon::{PerNodeFlags, Program, Resolved};
use model::{Component, ObjectRef, Query, Workload, placement};
use node_pods::{Failure, failure as pod_failure, poll_delay};

use super::state::Rollout;
use crate::daemon_set::DaemonSet;
use crate::error::{Error, Result};
use crate::handover::{NodeState, Side};
use crate::nodes::Node;
use crate::pods::{self, Pod, Revisions};
use crate::record::Backup;

impl Rollout<'_> {
    /// Returns a few words on how the node ended up.
    pub(super) fn update_node(&self, node: &Node, revisions: &Revisions, is_canary: bool) -> Result<String> {
        match node.target(&self.plan.goal) {
            Side::Nodegate => self.take_over(node, revisions, is_canary),
            Side::Predecessor => self.hand_back(node, is_canary),
        }
    }

    fn take_over(&self, node: &Node, revisions: &Revisions, is_canary: bool) -> Result<String> {
        let (plan, name, nodegate) = (&self.plan, node.name(), self.nodegate());
        let (state, predecessor) = (node.state(&plan.record), plan.predecessor().map(DaemonSet::workload));
        let is_handover = state != NodeState::On(Side::Nodegate) || node.has_predecessor_pod;
        if is_handover {
            let is_unchecked = !self.is_rolling_back && !self.checked.lock().contains(name);
            if is_unchecked && let Some(problem) = self.check_node(node)? {
                return Err(Error::stopped(format_args!("{name}: {problem}")));
            }
            if state != NodeState::MovingTo(Side::Nodegate) {
                self.redirect_early(name)?;
            }
            self.set_state(name, NodeState::MovingTo(Side::Nodegate))?;
            // A proxy that has run beside kube-proxy does not notice that kube-proxy has stopped until a Service
            // changes. A new pod notices at once.
            let ran_both =
                |it: &Node| it.name() == name && it.has_predecessor_pod && it.nodegate_pod.is_some();
            let needs_restart = plan.component == Component::Proxy
                && (plan.record.incumbent == Some(Side::Nodegate) || plan.nodes.iter().any(ran_both));
            if let Some(pod) = node.nodegate_pod.as_ref().filter(|_| needs_restart) {
                self.wait_for_pods(name, None, predecessor, None)?;
                self.api.delete(&pod.reference)?;
            }
        }
        let pod = self.wait_for_pods(name, Some(&nodegate), predecessor, Some(revisions))?;
        if let Some(pod) = pod.filter(|_| is_canary) {
            self.watch_canary(&nodegate, &pod)?;
        }
        if is_handover {
            self.set_state(name, NodeState::On(Side::Nodegate))?;
        }
        Ok("nodegate is ready".to_owned())
    }

    fn hand_back(&self, node: &Node, is_canary: bool) -> Result<String> {
        let (plan, name) = (&self.plan, node.name());
        self.set_state(name, NodeState::MovingTo(Side::Predecessor))?;
        let backup = plan.record.replaced.as_ref().filter(|it| it.daemon_set.runs_on(&node.info));
        let predecessor = backup.map(|backup| backup.daemon_set.workload());
        let pod = self.wait_for_pods(name, predecessor, Some(&self.nodegate()), None)?;
        let running = predecessor.zip(pod.as_ref());
        // If no proxy takes over in a rollback, nodegate's rules are all that the node has.
        let mut keeps_rules = plan.keeps_rules
            || self.is_rolling_back && backup.is_none() && plan.component == Component::Proxy;
        if !keeps_rules {
            let address = backup.map(|backup| status_address(backup, plan.component));
            // Neither kube-proxy nor kube2iam has a readiness probe, so a ready pod may still crash.
            let check = || running.map_or(Ok(()), |(it, pod)| self.check_still_ready(it, pod));
            match self.remove_rules(name, address, check) {
                // A proxy's rules do nothing once kube-proxy has synced. An agent's would keep pods from kube2iam.
                Err(Error::NoRoom { .. }) if plan.component == Component::Proxy => keeps_rules = true,
                outcome => outcome?,
            }
        }
        if keeps_rules {
            self.uncleaned.lock().insert(name.to_owned());
        }
        if let Some((predecessor, pod)) = running.filter(|_| is_canary) {
            self.watch_canary(predecessor, pod)?;
        }
        self.set_state(name, NodeState::On(Side::Predecessor))?;
        let rules = if keeps_rules { "nodegate's rules are kept" } else { "nodegate's rules are gone" };
        Ok(predecessor.map_or(rules.to_owned(), |it| format!("{} runs, and {rules}", it.name())))
    }

    /// Removes nodegate's rules from a node. With the `address` and port of a predecessor, it first waits until that works.
    pub(super) fn remove_rules(
        &self,
        node: &str,
        address: Option<[String; 2]>,
        check: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let component = self.plan.component.name();
        let helper = match address {
            Some([address, port]) => self.nodegate_helper(
                "hand-back",
                &["on-node", "hand-back", component, "--address", &address, "--port", &port],
            ),
            None => self.nodegate_helper("cleanup", &[component, "--cleanup"]),
        };
        self.run_helper(helper, node, check).map(drop)
    }

    /// Waits until `outgoing` has no pod on the node and `incoming` has a ready one, which it returns. A pod of
    /// `incoming` that is not among the up-to-date `revisions` is deleted.
    fn wait_for_pods(
        &self,
        node: &str,
        incoming: Option<&Workload>,
        outgoing: Option<&Workload>,
        revisions: Option<&Revisions>,
    ) -> Result<Option<Pod>> {
        let pods = |it: Option<&Workload>| {
            it.map_or(Ok(Vec::new()), |it| pods::list(&self.source(), it, Some(node)))
        };
        let (start, timeout, mut allowed_restarts) = (Instant::now(), self.options.timeout, 0);
        loop {
            let old = pods(outgoing)?.pop();
            let mut new = pods(incoming)?.into_iter().find(|pod| !pod.is_terminating);
            self.check_not_cancelled()?;
            if let Some(outdated) = new.take_if(|pod| revisions.is_some_and(|it| !it.is_up_to_date(pod))) {
                self.api.delete(&outdated.reference)?;
            }
            match (&old, &new) {
                (None, None) if incoming.is_none() => return Ok(None),
                (None, Some(pod)) if pod.is_ready => return Ok(new),
                (None, Some(pod)) => {
                    if let Some(failure) = pod_failure::permanent(&pod.status, Some(allowed_restarts)) {
                        return Err(failure.of(node, &pod.reference).into());
                    }
                }
                // The new pod may crash while the old one holds its ports, and its status reports that late.
                (Some(_), Some(pod)) => allowed_restarts = pod_failure::restarts(&pod.status) + 1,
                (_, None) => {}
            }
            if start.elapsed() > timeout {
                let Some((pod, act)) = old.zip(Some("stop")).or(new.zip(Some("become ready"))) else {
                    let cause = incoming.and_then(|it| self.last_warning(it));
                    let cause = cause.as_deref().unwrap_or("check that kube-scheduler runs");
                    return Err(Error::failed(format_args!(
                        "{node}: no pod came within {timeout:?} (--timeout): {cause}"
                    )));
                };
                return Err(pod_failure::timed_out(self.api, &pod.reference, &pod.status, act, timeout)
                    .of(node, pod.reference)
                    .into());
            }
            poll_delay(start);
        }
    }

    /// The latest warning Event about a DaemonSet, such as why its pods are refused.
    fn last_warning(&self, daemon_set: &Workload) -> Option<String> {
        let events =
            self.api.list(&Query::<Event>::within(daemon_set.namespace()).warnings_about(daemon_set.name()));
        events.ok()?.into_iter().max_by_key(|event| event.last_timestamp.clone())?.message
    }

    fn watch_canary(&self, daemon_set: &Workload, pod: &Pod) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < self.options.canary_wait {
            std::thread::sleep(self.options.canary_wait.min(Duration::from_secs(1)));
            self.check_still_ready(daemon_set, pod)?;
        }
        Ok(())
    }

    fn check_still_ready(&self, daemon_set: &Workload, earlier: &Pod) -> Result<()> {
        let pods = pods::list(&self.source(), daemon_set, Some(&earlier.node))?;
        let failure = match pods.iter().find(|pod| pod.reference == earlier.reference) {
            Some(pod)
                if pod.is_ready
                    && pod_failure::restarts(&pod.status) == pod_failure::restarts(&earlier.status) =>
            {
                return Ok(());
            }
            Some(pod) => pod_failure::not_stable(self.api, &pod.reference, &pod.status),
            None => Failure::new("was deleted", ""),
        };
        Err(failure.of(&earlier.node, &earlier.reference).into())
    }

    /// kiam deletes its redirect as it stops, and so do some kube2iam pods in a preStop hook. That would give every pod
    /// the node's role, so nodegate's redirect is put in place before such a pod stops.
    fn redirect_early(&self, node: &str) -> Result<()> {
        let deletes_redirect = |DaemonSet { daemon, .. }: &DaemonSet| {
            daemon.program == Program::Kiam
                || daemon.container.lifecycle.as_ref().is_some_and(|it| it.pre_stop.is_some())
        };
        let arguments = self.nodegate_container().args.unwrap_or_default();
        let words: Vec<_> = arguments.iter().map(String::as_str).chain(["--init-only"]).collect();
        if self.plan.component != Component::Iam
            || !self.plan.predecessor().is_some_and(deletes_redirect)
            || words.contains(&"--iptables=false")
        {
            return Ok(());
        }
        // The label makes a rollback visit this node and remove the redirect.
        self.set_state(node, NodeState::MovingTo(Side::Predecessor))?;
        self.run_helper(self.nodegate_helper("redirect", &words), node, || Ok(())).map(drop)
    }

    fn set_state(&self, node: &str, state: NodeState) -> Result<()> {
        self.plan.store.check_not_superseded(self.api)?;
        let (node, key) = (ObjectRef::of::<core::Node>("", node), self.plan.component.handover_label());
        Ok(self.api.set_label(&node, key, Some(state.label_value()))?)
    }

    pub(super) fn is_reachable(&self, node: &str) -> Result<bool> {
        Ok(self
            .api
            .get(&ObjectRef::of::<core::Node>("", node))?
            .is_some_and(|it: placement::Node| it.is_reachable))
    }
}

/// The address and the port at which a predecessor shows that it works: kube-proxy's metrics, or an agent's own port.
/// Either may name a variable, which the kubelet expands in the helper pod.
pub(super) fn status_address(backup: &Backup, component: Component) -> [String; 2] {
    let daemon = &backup.daemon_set.daemon;
    if daemon.program == Program::Kiam {
        return ["127.0.0.1", daemon.flag("port").unwrap_or(crate::kiam::DEFAULT_PORT)].map(str::to_owned);
    }
    if component == Component::Iam {
        return ["127.0.0.1", daemon.flag("app-port").unwrap_or("8181")].map(str::to_owned);
    }
    let resolved =
        Resolved::new(daemon.clone(), PerNodeFlags::Omit, &|it| crate::objects::find(&backup.companions, it));
    let in_file = resolved
        .config()
        .filter(|_| resolved.config_file.is_some())
        .map(|it| it.metrics_address().to_string());
    let in_flag = daemon.flag("metrics-bind-address").unwrap_or("127.0.0.1");
    [in_file.unwrap_or_else(|| in_flag.to_owned()), daemon.flag("metrics-port").unwrap_or("10249").to_owned()]
}
