//! One node's turn. Neither daemon removes its rules when it stops, so the node has rules throughout.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use manifests::Component;
use ops::daemons::Daemon;
use ops::json::{items, text};
use serde_json::Value;

use super::errand::Errand;
use super::inspect::has_leftovers;
use super::{Rollout, trouble};
use crate::daemon_set::{self, Pod, Revisions, pause};
use crate::gate::{Place, Side};
use crate::nodes::{self, Node};
use crate::record::Backup;
use crate::{Error, Result, console, objects};

impl Rollout<'_> {
    /// Returns a few words on how the node ended up.
    pub(super) fn visit(&self, node: &Node, revisions: &Revisions, is_canary: bool) -> Result<String> {
        let outcome = match node.target(&self.plan.goal) {
            Side::Nodegate => self.take_over(node, revisions, is_canary),
            Side::Predecessor => self.hand_back(node, is_canary),
        };
        // A node that is scaled away or shut down meanwhile says nothing against the change.
        if matches!(outcome, Err(Error::Failed(_))) && !is_canary && self.is_lost(node.name())? {
            return Ok("gone or unreachable, and left as it is".into());
        }
        outcome
    }

    fn take_over(&self, node: &Node, revisions: &Revisions, is_canary: bool) -> Result<String> {
        let (plan, name) = (&self.plan, node.name());
        let place = node.place(&plan.record);
        let is_handover = place != Place::Settled(Side::Nodegate) || node.has_predecessors_pod;
        if is_handover {
            let is_unseen = !self.is_going_back && !self.surveys.lock().contains_key(name);
            if is_unseen && let Some(objection) = self.inspect(node)? {
                return Err(Error::Stopped(format!("{name}: {objection}")));
            }
            if place != Place::Moving(Side::Nodegate) {
                self.guard_metadata(name)?;
            }
            self.set_place(name, Place::Moving(Side::Nodegate))?;
            // A proxy that ran beside a rival would not notice its end until the next change. A new one does.
            let was_contested =
                |it: &Node| it.name() == name && it.has_predecessors_pod && it.our_pod.is_some();
            let had_rival = plan.component == Component::Proxy
                && (plan.record.incumbent == Some(Side::Nodegate) || plan.nodes.iter().any(was_contested));
            if let Some(pod) = node.our_pod.as_ref().filter(|_| had_rival) {
                self.await_pod(name, None, plan.predecessor(), None)?;
                self.api.delete(&objects::path(&pod.reference))?;
            }
        }
        let ours = nodes::our_daemon_set(plan.component, &plan.record.namespace);
        let pod = self.await_pod(name, Some(&ours), plan.predecessor(), Some(revisions))?;
        if is_canary {
            self.watch_canary(&ours, pod.as_ref())?;
        }
        let mut state = "nodegate is ready".to_owned();
        if is_handover {
            state += self.clear_leftovers(name)?;
            self.set_place(name, Place::Settled(Side::Nodegate))?;
        }
        Ok(state)
    }

    fn hand_back(&self, node: &Node, is_canary: bool) -> Result<String> {
        let (plan, name) = (&self.plan, node.name());
        self.set_place(name, Place::Moving(Side::Predecessor))?;
        let backup = plan.record.replaced.as_ref().filter(|it| node.admits(&it.daemon_set));
        let theirs = backup.map(|backup| &backup.daemon_set);
        let ours = nodes::our_daemon_set(plan.component, &plan.record.namespace);
        let pod = self.await_pod(name, theirs, Some(&ours), None)?;
        // A rollback does not take away a node's only rules.
        let keeps_rules =
            plan.keeps_rules || self.is_going_back && theirs.is_none() && plan.component == Component::Proxy;
        if !keeps_rules {
            let component = plan.component.name();
            let errand = match backup.map(|backup| sign_of_life(backup, plan.component)) {
                Some([address, port]) => self.our_errand(
                    "hand-back",
                    &["on-node", "hand-back", component, "--address", &address, "--port", &port],
                ),
                None => self.our_errand("cleanup", &[component, "--cleanup"]),
            };
            // Neither predecessor has a readiness probe, so it may yet crash.
            self.send(&errand, name, || {
                theirs.zip(pod.as_ref()).map_or(Ok(()), |(it, pod)| self.check_still_up(it, pod))
            })?;
        }
        if let Some(theirs) = theirs.filter(|_| is_canary) {
            self.watch_canary(theirs, pod.as_ref())?;
        }
        self.set_place(name, Place::Settled(Side::Predecessor))?;
        let rules = if keeps_rules { "nodegate's rules are kept" } else { "nodegate's rules are gone" };
        Ok(theirs.map_or(rules.to_owned(), |it| format!("{} runs, and {rules}", objects::name(it))))
    }

    /// Waits until `outgoing` has no pod on the node, and `incoming` a ready one. Deletes one that is not current.
    fn await_pod(
        &self,
        node: &str,
        incoming: Option<&Value>,
        outgoing: Option<&Value>,
        revisions: Option<&Revisions>,
    ) -> Result<Option<Pod>> {
        let pods =
            |it: Option<&Value>| it.map_or(Ok(Vec::new()), |it| daemon_set::pods(self.api, it, Some(node)));
        let (start, mut pardoned) = (Instant::now(), 0);
        loop {
            let lingering = pods(outgoing)?.pop();
            let mut pod = pods(incoming)?.into_iter().find(|pod| !pod.is_leaving);
            self.check_halting()?;
            if let Some(outdated) = pod.take_if(|pod| revisions.is_some_and(|it| !it.is_current(pod))) {
                self.api.delete(&objects::path(&outdated.reference))?;
            }
            let failed = |pod: &Pod, cause| {
                Error::Failed(format!("{node}: {} {cause}", objects::title(&pod.reference)))
            };
            match (&lingering, &pod) {
                (None, None) if incoming.is_none() => return Ok(None),
                (None, Some(ready)) if ready.is_ready => return Ok(pod),
                (None, Some(pod)) => {
                    trouble::of(&pod.status, Some(pardoned)).map_or(Ok(()), |it| Err(failed(pod, it)))?
                }
                // It may crash while the other holds their ports, and its status tells of that late.
                (Some(_), Some(pod)) => pardoned = trouble::restarts(&pod.status) + 1,
                (_, None) => {}
            }
            let limit = self.pace.timeout;
            if start.elapsed() > limit {
                let slow = |pod: &Pod, act| {
                    failed(pod, trouble::of_slowness(self.api, &pod.reference, &pod.status, act, limit))
                };
                return Err(match (lingering, pod) {
                    (Some(pod), _) => slow(&pod, "stop"),
                    (_, Some(pod)) => slow(&pod, "become ready"),
                    _ => {
                        let complaint = incoming.and_then(|it| daemon_set::last_complaint(self.api, it));
                        let cause = complaint.unwrap_or_else(|| "check that kube-scheduler runs".to_owned());
                        Error::Failed(format!("{node}: no pod came within {limit:?} (--timeout): {cause}"))
                    }
                });
            }
            pause(start);
        }
    }

    fn watch_canary(&self, daemon_set: &Value, pod: Option<&Pod>) -> Result<()> {
        let (Some(pod), start) = (pod, Instant::now()) else { return Ok(()) };
        while start.elapsed() < self.pace.canary_wait {
            std::thread::sleep(self.pace.canary_wait.min(Duration::from_secs(1)));
            self.check_still_up(daemon_set, pod)?;
        }
        Ok(())
    }

    fn check_still_up(&self, daemon_set: &Value, ready: &Pod) -> Result<()> {
        let pods = daemon_set::pods(self.api, daemon_set, Some(&ready.node))?;
        let cause = match pods.iter().find(|pod| pod.reference == ready.reference) {
            Some(pod)
                if pod.is_ready && trouble::restarts(&pod.status) == trouble::restarts(&ready.status) =>
            {
                return Ok(());
            }
            Some(pod) => trouble::of_relapse(self.api, &pod.reference, &pod.status),
            None => "was deleted".to_owned(),
        };
        Err(Error::Failed(format!("{}: {} {cause}", ready.node, objects::title(&ready.reference))))
    }

    /// Some kube2iam pods delete their redirect as they stop, so ours is put in front of it beforehand.
    fn guard_metadata(&self, node: &str) -> Result<()> {
        let unhooks = |it: &Value| Daemon::any(it).container["lifecycle"]["preStop"].is_object();
        let words: Vec<_> = items(&self.plan.record.pod["containers"][0]["args"]).iter().map(text).collect();
        if self.plan.component != Component::Iam
            || !self.plan.predecessor().is_some_and(unhooks)
            || words.contains(&"--iptables=false")
        {
            return Ok(());
        }
        self.set_place(node, Place::Moving(Side::Predecessor))?;
        self.send(&self.our_errand("redirect", &[&words[..], &["--init-only"]].concat()), node, || Ok(()))
            .map(drop)
    }

    /// Has kube-proxy's own image remove the state of IPVS, which gets no new connections meanwhile, so a failure is
    /// only a warning. That also removes our rules in iptables until the proxy repairs them, so it is run for
    /// nothing else.
    fn clear_leftovers(&self, node: &str) -> Result<&'static str> {
        let seen = self.surveys.lock().get(node).map(has_leftovers);
        // While going back, kube-proxy may have written them since the node was last seen.
        let look = || self.survey(node).map(|survey| has_leftovers(&survey));
        if self.plan.component != Component::Proxy || !seen.map_or_else(look, Ok)? {
            return Ok("");
        }
        let outgoing = self.plan.predecessor().map(Daemon::any).filter(|it| !it.program.is_nodegate());
        let outcome = outgoing.map(|daemon| {
            let program =
                Some(text(&daemon.container["command"][0])).filter(|it| it.ends_with("/kube-proxy"));
            let command = [program.unwrap_or("kube-proxy"), "--cleanup"].map(str::to_owned).into();
            let model = (daemon.pod_spec, daemon.container);
            self.send(
                &Errand { purpose: "cleanup", namespace: daemon.namespace(), model, command },
                node,
                || Ok(()),
            )
        });
        // It also fails for modes whose kernel modules are missing, so only a second look can tell.
        let cause = match outcome {
            Some(Err(Error::Failed(cause))) => cause,
            Some(outcome) => outcome.map(|_| "`kube-proxy --cleanup` did not remove them".to_owned())?,
            None => "there is no kube-proxy image to remove them with".to_owned(),
        };
        if !look()? {
            return Ok(", and kube-proxy's IPVS leftovers are cleared");
        }
        console::warn(format_args!(
            "{node} keeps IPVS leftovers until it reboots, though they get no new connections: {cause}"
        ));
        Ok("")
    }

    fn set_place(&self, node: &str, place: Place) -> Result<()> {
        self.plan.store.check(self.api)?;
        nodes::set_label(self.api, self.plan.component, node, Some(place))
    }

    fn is_lost(&self, node: &str) -> Result<bool> {
        Ok(!self.api.get(&nodes::path(node))?.is_some_and(|node| nodes::is_reachable(&node)))
    }

    /// Fails once another node has, or another run has taken over.
    pub(super) fn check_halting(&self) -> Result<()> {
        if self.is_halting.load(Ordering::Relaxed) {
            return Err(Error::Stopped("another node has failed".into()));
        }
        self.plan.store.check(self.api)
    }
}

/// The address and port at which a predecessor shows that it works. Either may name a variable.
fn sign_of_life(backup: &Backup, component: Component) -> [String; 2] {
    let daemon = Daemon::any(&backup.daemon_set);
    if component == Component::Iam {
        return ["127.0.0.1", daemon.flag("app-port").unwrap_or("8181")].map(str::to_owned);
    }
    let in_file = daemon.flag("config").and_then(|path| {
        let (reference, key) = objects::mounted_at(&daemon, path)?;
        let content = backup.companion(&reference)?["data"][&key].as_str()?;
        Some(proxy_config::check_bytes(content.as_bytes(), "").ok()?.config.metrics_address())
    });
    let in_flag = daemon.flag("metrics-bind-address").filter(|it| !it.is_empty()).unwrap_or("127.0.0.1");
    [
        in_file.map_or(in_flag.to_owned(), |it| it.to_string()),
        daemon.flag("metrics-port").unwrap_or("10249").to_owned(),
    ]
}
