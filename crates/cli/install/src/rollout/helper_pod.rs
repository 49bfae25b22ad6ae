//! Runs one command on one node, in a short-lived pod.

use std::time::Instant;

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::core::ObjectMeta;
use model::WorkloadKind;
use node_pods::{PodError, Temporary, Waiter, poll_delay};
use serde_json::json;

use super::state::Rollout;
use crate::error::{Error, Result};
use crate::nodes::Node;

/// Marks helper pods. Every release uses this key, so that it finds those that a killed run of another release left.
const LABEL: &str = "nodegate/errand";
/// The kubelet copies this file into the pod's status, which can be read even where logs cannot.
pub const REPORT_PATH: &str = "/dev/termination-log";

/// A command to run in nodegate's image, with the daemon's variables, privileges and host mounts.
pub struct HelperPod<'a> {
    /// One word, for the pod's name and for messages.
    purpose: &'a str,
    command: Vec<String>,
}

impl Rollout<'_> {
    /// The container of nodegate's daemon.
    pub(super) fn nodegate_container(&self) -> Container {
        self.plan.record.pod.containers.first().cloned().unwrap_or_default()
    }

    /// A helper pod that runs nodegate with these arguments.
    pub(super) fn nodegate_helper<'a>(&self, purpose: &'a str, arguments: &[&str]) -> HelperPod<'a> {
        let program = self.nodegate_container().command.into_iter().flatten().take(1);
        HelperPod { purpose, command: program.chain(arguments.iter().map(ToString::to_string)).collect() }
    }

    /// Runs the pod to its end, and returns its termination message. `check` may end the wait with an error.
    pub(super) fn run_helper(
        &self,
        helper: HelperPod<'_>,
        node: &str,
        mut check: impl FnMut() -> Result<()>,
    ) -> Result<String> {
        let (container, title) = (helper.purpose, format!("the {} pod", helper.purpose));
        let pod =
            Temporary::create(self.api, json!(self.helper_pod(helper, node))).map_err(|error| match error
                .code()
            {
                Some(400..500) => Error::failed(format_args!("{node}: {title} is refused: {error}")),
                _ => error.into(),
            })?;
        let waiter = Waiter::new(self.api, &pod.object, self.options.timeout);
        loop {
            let outcome = waiter.poll_success(container);
            if let Ok(Some(message)) = outcome {
                return Ok(message);
            }
            // Another run deletes this one's pods when it takes over.
            self.check_not_cancelled()?;
            match outcome {
                Ok(_) => check()?,
                Err(PodError::Failed(failure)) => return Err(failure.of(node, title).into()),
                Err(PodError::NoRoom(cause)) => return Err(Error::NoRoom { node: node.to_owned(), cause }),
                Err(PodError::Api(error)) => return Err(error.into()),
            }
        }
    }

    /// The pod has no priority class, so that it never displaces another.
    fn helper_pod(&self, HelperPod { purpose, command }: HelperPod<'_>, node: &str) -> Pod {
        let (daemon_pod, daemon) = (&self.plan.record.pod, self.nodegate_container());
        // The state folder is left out, because mounting it would create it, and a check must leave no trace.
        let mut volumes = daemon_pod.volumes.clone().unwrap_or_default();
        volumes.retain(|volume| volume.host_path.is_some() && volume.name != "nodegate-state");
        // The boot guard's mount is needed to remove the systemd unit that it installed.
        let boot_guard =
            daemon_pod.init_containers.iter().flatten().filter(|it| it.name == manifests::BOOT_GUARD);
        let mut mounts =
            Vec::from_iter(boot_guard.chain([&daemon]).flat_map(|it| it.volume_mounts.clone()).flatten());
        mounts.retain(|mount| volumes.iter().any(|volume| volume.name == mount.name));
        let container = Container {
            name: purpose.to_owned(),
            command: Some(command),
            volume_mounts: Some(mounts),
            termination_message_policy: Some("FallbackToLogsOnError".to_owned()),
            image: daemon.image,
            image_pull_policy: daemon.image_pull_policy,
            env: daemon.env,
            env_from: daemon.env_from,
            security_context: daemon.security_context,
            ..Container::default()
        };
        let component = self.plan.component.name();
        let metadata = ObjectMeta {
            name: Some(format!("nodegate-{component}-{purpose}-{:012x}", fastrand::u64(..1 << 48))),
            namespace: Some(self.plan.record.namespace.clone()),
            labels: Some([(LABEL.to_owned(), component.to_owned())].into()),
            ..ObjectMeta::default()
        };
        let spec = PodSpec {
            node_name: Some(node.to_owned()),
            host_network: Some(true),
            restart_policy: Some("Never".to_owned()),
            tolerations: Some(vec![manifests::tolerate_all()]),
            automount_service_account_token: Some(false),
            enable_service_links: Some(false),
            termination_grace_period_seconds: Some(1),
            // If this run is killed, the kubelet ends the pod.
            active_deadline_seconds: Some(self.options.timeout.as_secs().cast_signed() + 30),
            // A predecessor may set its SELinux type or its user here.
            security_context: daemon_pod.security_context.clone(),
            image_pull_secrets: daemon_pod.image_pull_secrets.clone(),
            containers: vec![container],
            volumes: Some(volumes),
            ..PodSpec::default()
        };
        Pod { metadata, spec: Some(spec), status: None }
    }

    /// Ends the helper pods of an earlier run. One of them might otherwise remove the rules that this run brings back.
    pub(super) fn delete_old_helper_pods(&self) -> Result<()> {
        let (query, start) =
            (WorkloadKind::Pod.within("").labelled([(LABEL, self.plan.component.name())]), Instant::now());
        loop {
            let pods = self.api.list(&query)?;
            pods.iter()
                .filter(|pod| !pod.is_terminating())
                .try_for_each(|pod| self.api.delete(&pod.reference))?;
            let included =
                self.plan.nodes.iter().filter(|node| node.is_included(self.options)).map(Node::name);
            let is_on_included_node = |node: &str| included.clone().any(|it| it == node);
            match pods.iter().find(|pod| {
                !pod.has_finished && pod.pod_spec.node_name.as_deref().is_some_and(is_on_included_node)
            }) {
                None => return Ok(()),
                Some(pod) if start.elapsed() > self.options.timeout => {
                    return Err(Error::stopped(format_args!(
                        "{}, of an earlier run, does not end; look at its node, or name that with --skip-node",
                        pod.reference
                    )));
                }
                Some(_) => poll_delay(start),
            }
        }
    }
}
