//! A daemon under audit.

use std::collections::HashSet;
use std::ops::Deref;

use k8s_openapi::api::core::v1::PodSpec;
use model::daemon::{Daemon, Identity, Launch, PerNodeFlags, Resolved};
use model::{Error, KUBE_SYSTEM, Source};

use super::pods::{self, DaemonPod};
use super::workloads::FoundDaemon;
use crate::commands::Commands;
use crate::finding::{Findings, Target};
use crate::options::Options;

/// A DaemonSet, or the copies of a static pod, with what the daemon makes of its flags and files.
///
/// It dereferences to the model's [`Daemon`], which has the program, the flags and the workload.
pub struct NodeDaemon {
    pub resolved: Resolved,
    pub target: Target,
    /// One of its pods as admitted, with whatever webhooks added. `None` if no current pod can be seen.
    pub admitted: Option<Daemon>,
    /// The nodes that have a copy of the static pod. It is empty for a DaemonSet.
    pub static_nodes: HashSet<String>,
    /// The pods of a nodegate daemon in a live cluster, and otherwise `None`.
    pub pods: Option<Result<Vec<DaemonPod>, Error>>,
    /// The image of the nodegate daemon that does the same job, if there is one.
    pub nodegate_image: Option<String>,
    pub commands: Commands,
}

impl NodeDaemon {
    pub(super) fn new(found: FoundDaemon, source: &Source, options: &Options, commands: Commands) -> Self {
        let FoundDaemon { daemon, target, admitted, static_pods } = found;
        let resolve = |daemon| Resolved::new(daemon, PerNodeFlags::Sample, &|it| source.require(it));
        let mut resolved = resolve(daemon);
        // A webhook may give the pods a server or a token that the template lacks.
        if let Some(pod) = admitted.clone().filter(|_| !resolved.daemon.workload.is_pod()).map(resolve) {
            if !pod.servers.known.is_empty() || pod.servers.unresolved.is_some() {
                resolved.servers = pod.servers;
            }
            if resolved.identity == Ok(Identity::None) {
                resolved.identity = pod.identity;
            }
        }
        let static_nodes = static_pods.iter().map(|pod| pod.node.clone()).collect();
        let api = source.api().filter(|_| resolved.daemon.program.is_nodegate());
        let pods = api.map(|api| pods::fetch(api, &resolved, static_pods, options.max_probes.into()));
        Self { resolved, target, admitted, static_nodes, pods, nodegate_image: None, commands }
    }

    pub fn pod_spec(&self) -> &PodSpec {
        &self.workload.pod_spec
    }

    /// The namespace that its fixes use. They must agree on one even if the manifest names none.
    pub fn namespace(&self) -> &str {
        Some(self.workload.namespace()).filter(|it| !it.is_empty()).unwrap_or(KUBE_SYSTEM)
    }

    /// The pods of a nodegate daemon. If they cannot be seen, the running check is listed under "Not checked".
    pub fn require_pods(&self, out: &mut Findings) -> Option<&[DaemonPod]> {
        let listed = out.require(self.pods.as_ref().ok_or("only a running daemon can tell"))?;
        out.require(listed.as_deref())
    }

    /// Why the daemon may have flags that the input does not show. For `Finding::unless`.
    pub fn hidden_flags(&self) -> Option<&'static str> {
        // `Launch::Direct` also covers a program that `args` passes to the entry point, or that follows a wrapper.
        let count = |words: &Option<Vec<String>>| words.as_ref().map_or(0, Vec::len);
        let (command, args) = (count(&self.container.command), count(&self.container.args));
        let uses_entry_point = command == 0 && !self.program.is_nodegate();
        // Without a wrapper, only the program and its subcommand come before the arguments.
        let has_wrapper = self.launch == Launch::Direct && command + args > self.arguments.len() + 2;
        // The entry points of kube2iam's and kiam's images are the programs themselves.
        if self.program.is_proxy() && uses_entry_point || has_wrapper {
            return Some("a script in its image may start it with other flags or variables");
        }
        let has_unknown_words = self.resolved.arguments.unknown.iter().any(|word| !word.starts_with('-'));
        has_unknown_words.then_some("a variable in its arguments may hold more flags")
    }

    /// Why the daemon may have flags, variables or mounts that the input does not show. For `Finding::unless`.
    pub fn hidden_settings(&self) -> Option<&'static str> {
        let by_shell = (self.launch == Launch::Script).then_some("the shell that starts it may set more");
        let by_webhook = "no current pod of it can be seen, and a webhook may add what its manifest lacks";
        self.hidden_flags().or(by_shell).or(self.admitted.is_none().then_some(by_webhook))
    }
}

impl Deref for NodeDaemon {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.resolved.daemon
    }
}
