//! Administrator's operations on a real cluster: kubectl, kubeadm, and waiting for pods.

use std::ffi::OsStr;
use std::fs;
use std::process::Command;

use serde_json::Value;

use super::{ROLLOUT_TIMEOUT, RealCluster, images, is_ready, output_of};
use crate::control_plane::kubeadm;
use crate::seal::SCRATCH;
use crate::{eventually_within, scratch_file};

/// How the real kube-proxy writes its rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// `mode: nftables`.
    Nftables,
    /// `mode: iptables`, with iptables-nft in its image.
    Iptables,
    /// `mode: iptables`, with iptables-legacy in its image.
    IptablesLegacy,
}

impl RealCluster {
    /// Loads [`KUBE_PROXY`](super::KUBE_PROXY), has kubeadm upload its configuration and install its kube-proxy
    /// addon, and waits until the pods are ready. kube-proxy is ready shortly before it has written its rules.
    #[track_caller]
    pub fn install_kube_proxy(&self, mode: Mode) {
        let archive = images::kube_proxy(if mode == Mode::IptablesLegacy { "legacy" } else { "nft" });
        self.load(&archive);
        fs::remove_file(archive).expect("remove an archive");
        let mode = if mode == Mode::Nftables { "nftables" } else { "iptables" };
        let config = kubeadm::config(self.control_plane(), self.authority().folder(), mode);
        let config = format!("--config={}", config.display());
        let kubeconfig = format!("--kubeconfig={}", self.admin_kubeconfig().display());
        for [phase, part] in [["upload-config", "kubeadm"], ["addon", "kube-proxy"]] {
            self.run("kubeadm", &["init", "phase", phase, part, &config, &kubeconfig]);
        }
        self.wait_for_rollout("kube-proxy");
    }

    /// A command with the administrator's `$KUBECONFIG`, for kubectl, helm, kubeadm, or `nodegate`, which stands
    /// for the binary under test. Start it on the [`gateway`](crate::Cluster::gateway).
    pub fn command(&self, program: &str) -> Command {
        let mut command =
            Command::new(if program == "nodegate" { self.nodegate.as_os_str() } else { OsStr::new(program) });
        command.env("KUBECONFIG", self.admin_kubeconfig()).env("HOME", SCRATCH);
        command
    }

    /// Runs a [`command`](Self::command) and returns its standard output. It must succeed.
    #[track_caller]
    pub fn run(&self, program: &str, arguments: &[&str]) -> String {
        self.gateway().run(|| output_of(self.command(program).args(arguments)))
    }

    /// Runs kubectl, which must succeed. `exec` and `logs` work too.
    #[track_caller]
    pub fn kubectl(&self, arguments: &[&str]) -> String {
        self.run("kubectl", arguments)
    }

    /// Runs `kubectl apply` on YAML or JSON.
    #[track_caller]
    pub fn apply(&self, manifests: impl ToString) {
        let file = scratch_file(&manifests.to_string());
        self.kubectl(&["apply", &format!("--filename={}", file.display())]);
    }

    /// The pods of all namespaces that match a label selector.
    #[track_caller]
    pub fn pods(&self, selector: &str) -> Vec<Value> {
        let list = self.api().get(&format!("/api/v1/pods?labelSelector={selector}"));
        list["items"].as_array().cloned().expect("a list has items")
    }

    /// Waits until exactly `count` pods match a label selector and all are ready, and returns them.
    #[track_caller]
    pub fn wait_for_pods(&self, selector: &str, count: usize) -> Vec<Value> {
        eventually_within(ROLLOUT_TIMEOUT, &format!("{count} pods with {selector} are ready"), || match self
            .pods(selector)
        {
            pods if pods.len() == count && pods.iter().all(is_ready) => Ok(pods),
            pods => {
                Err(Vec::from_iter(pods.iter().map(|pod| pod["status"]["containerStatuses"].to_string())))
            }
        })
    }

    /// Waits until a DaemonSet of `kube-system` has an available pod of its latest template on both nodes.
    #[track_caller]
    pub fn wait_for_rollout(&self, daemon_set: &str) {
        eventually_within(ROLLOUT_TIMEOUT, &format!("{daemon_set} is rolled out"), || {
            let object =
                self.api().get(&format!("/apis/apps/v1/namespaces/kube-system/daemonsets/{daemon_set}"));
            let status = &object["status"];
            let done = status["observedGeneration"] == object["metadata"]["generation"]
                && ["updatedNumberScheduled", "numberAvailable"].iter().all(|count| status[count] == 2);
            if done { Ok(()) } else { Err(status.to_string()) }
        });
    }
}
