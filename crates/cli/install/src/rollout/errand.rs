//! Runs one command on one node, in a pod of its own.

use std::time::Instant;

use ops::json::{items, text};
use ops::with_query;
use serde_json::{Value, json};

use super::{Rollout, trouble};
use crate::daemon_set::pause;
use crate::{Error, Result, objects};

const LABEL: &str = "nodegate/errand";
/// What a pod needs of a daemon's container to run another of its image's commands.
const BORROWED: [&str; 5] = ["image", "imagePullPolicy", "env", "envFrom", "securityContext"];
/// The kubelet puts this file's content in the pod's status, which can be read even where logs cannot.
pub const REPORT_PATH: &str = "/dev/termination-log";

pub struct Errand<'a> {
    /// A word for the pod's name and for messages.
    pub purpose: &'a str,
    pub namespace: &'a str,
    /// The daemon's pod and its container.
    pub model: (&'a Value, &'a Value),
    pub command: Vec<String>,
}

impl Rollout<'_> {
    /// An errand in our own image.
    pub(super) fn our_errand<'a>(&'a self, purpose: &'a str, arguments: &[&str]) -> Errand<'a> {
        let pod = &self.plan.record.pod;
        let program = text(&pod["containers"][0]["command"][0]);
        let command = std::iter::once(&program).chain(arguments).map(ToString::to_string).collect();
        Errand {
            purpose,
            namespace: &self.plan.record.namespace,
            model: (pod, &pod["containers"][0]),
            command,
        }
    }

    /// Returns its report. `watch` may end the wait with an error.
    pub(super) fn send(
        &self,
        errand: &Errand<'_>,
        node: &str,
        watch: impl FnMut() -> Result<()>,
    ) -> Result<String> {
        let pod = self.errand_pod(errand, node);
        objects::create_if_absent(self.api, &pod).map_err(|error| match error {
            Error::Api(error) if matches!(error.code(), Some(400..500)) => {
                Error::Failed(format!("{node}: the {} pod is refused: {error}", errand.purpose))
            }
            other => other,
        })?;
        let outcome = self.await_report(&pod, errand.purpose, node, watch);
        self.api.delete(&objects::path(&pod))?;
        outcome
    }

    fn await_report(
        &self,
        pod: &Value,
        purpose: &str,
        node: &str,
        mut watch: impl FnMut() -> Result<()>,
    ) -> Result<String> {
        let (start, failed) =
            (Instant::now(), |cause| Error::Failed(format!("{node}: the {purpose} pod {cause}")));
        loop {
            pause(start);
            let Some(live) = self.api.get(&objects::path(pod))? else {
                self.check_halting()?;
                return Err(failed("was deleted".into()));
            };
            let ending = &live["status"]["containerStatuses"][0]["state"]["terminated"];
            if ending["exitCode"] == 0 {
                return Ok(text(&ending["message"]).to_owned());
            } else if let Some(cause) = trouble::of(&live["status"], None) {
                return Err(failed(cause));
            } else if start.elapsed() > self.pace.timeout {
                return Err(failed(trouble::of_slowness(
                    self.api,
                    pod,
                    &live["status"],
                    "finish",
                    self.pace.timeout,
                )));
            }
            self.check_halting()?;
            watch()?;
        }
    }

    fn errand_pod(&self, errand: &Errand<'_>, node: &str) -> Value {
        let (pod, model) = errand.model;
        // Only the node's own files, and of those not our state folder, which a mere check must not create.
        let is_needed = |it: &&Value| it["hostPath"].is_object() && it["name"] != "nodegate-state";
        let volumes: Vec<_> = items(&pod["volumes"]).iter().filter(is_needed).collect();
        let is_backed = |mount: &&Value| volumes.iter().any(|it| it["name"] == mount["name"]);
        // The unit that the boot guard leaves is an errand's to remove.
        let guard = items(&pod["initContainers"]).iter().filter(|it| it["name"] == manifests::BOOT_GUARD);
        let mounts = guard.chain([model]).flat_map(|it| items(&it["volumeMounts"]));
        let mut container = json!({
            "name": errand.purpose,
            "command": errand.command,
            "volumeMounts": mounts.filter(is_backed).collect::<Vec<_>>(),
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        for field in BORROWED {
            container[field] = model[field].clone();
        }
        let component = self.plan.component.name();
        let name = format!("nodegate-{component}-{}-{:012x}", errand.purpose, fastrand::u64(..1 << 48));
        let mut errand_pod = objects::reference("v1", "Pod", errand.namespace, &name);
        errand_pod["metadata"]["labels"] = json!({LABEL: component});
        errand_pod["spec"] = json!({
            "nodeName": node,
            "hostNetwork": true,
            "restartPolicy": "Never",
            "priorityClassName": "system-node-critical",
            "tolerations": [{"operator": "Exists"}],
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 1,
            // It must not outlive a run that was killed by much.
            "activeDeadlineSeconds": self.pace.timeout.as_secs() + 30,
            // A daemon that is not ours may have its SELinux type or its user here.
            "securityContext": pod["securityContext"],
            "imagePullSecrets": pod["imagePullSecrets"],
            "containers": [container],
            "volumes": volumes,
        });
        errand_pod
    }

    /// Ends the errands of an earlier run, which might otherwise remove the rules that this one brings back.
    pub(super) fn sweep_errands(&self) -> Result<()> {
        let selector = format!("{LABEL}={}", self.plan.component.name());
        let (path, start) = (with_query("/api/v1/pods", &[("labelSelector", &selector)]), Instant::now());
        loop {
            let pods = self.api.list(&path)?;
            for pod in pods.iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()) {
                self.api.delete(&objects::path(pod))?;
            }
            let may_run = |pod: &Value| {
                let is_visited = |node: &crate::nodes::Node| {
                    node.name() == pod["spec"]["nodeName"] && self.pace.visits(node)
                };
                !["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"]))
                    && self.plan.nodes.iter().any(is_visited)
            };
            match pods.into_iter().find(may_run) {
                None => return Ok(()),
                Some(pod) if start.elapsed() > self.pace.timeout => {
                    return Err(Error::Stopped(format!(
                        "{}, of an earlier run, does not end; look at its node, or name that with --skip-node",
                        objects::title(&pod)
                    )));
                }
                Some(_) => pause(start),
            }
        }
    }
}
