//! The real kube-controller-manager and kube-scheduler.

use std::process::Command;

use crate::{Cluster, Daemon};

impl Cluster {
    /// Starts kube-controller-manager with only these controllers, named as in its `--controllers` flag:
    /// `daemonset`, `deployment`, `replicaset`, `endpointslice`, `garbagecollector`, `serviceaccount`, or `*`
    /// for all. It does not wait, and the controllers stop when the result is dropped.
    ///
    /// With no kubelet, pods stay Pending until the test writes their status, and a DaemonSet's pod names its
    /// node only in its node affinity. A new Node has the taint `node.kubernetes.io/not-ready:NoSchedule`.
    #[must_use = "the controllers stop when this is dropped"]
    pub fn start_controllers(&self, controllers: &[&str]) -> Daemon {
        let root_ca = self.authority().folder().join("ca.crt");
        self.start_component(
            "kube-controller-manager",
            &[
                &format!("--controllers={}", controllers.join(",")),
                &format!("--root-ca-file={}", root_ca.display()),
                // kube-controller-manager would create the default folder on the machine itself.
                "--flex-volume-plugin-dir=/run/flex-volumes",
                // Otherwise a busy machine could get a node marked NotReady.
                "--node-monitor-grace-period=1h",
            ],
        )
    }

    pub(crate) fn start_scheduler(&self) -> Daemon {
        self.start_component("kube-scheduler", &[])
    }

    fn start_component(&self, program: &str, flags: &[&str]) -> Daemon {
        let mut command = Command::new(program);
        command.arg("--kubeconfig").arg(self.admin_kubeconfig()).args(flags);
        command.args([
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=500",
            "--kube-api-burst=500",
        ]);
        self.gateway().start(program, &mut command)
    }
}
