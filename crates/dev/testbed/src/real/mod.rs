//! A sealed cluster whose two nodes run real pods, with a kubelet, containerd and runc each.
//!
//! ```no_run
//! use testbed::real::{Mode, NODEGATE, RealCluster, Workload};
//!
//! testbed::sealed(|| {
//!     let cluster = RealCluster::start("target/debug/nodegate");
//!     cluster.install_kube_proxy(Mode::Iptables);
//!     let workload = Workload::start(&cluster);
//!     let connections = workload.keep_connecting(workload.add_service("web"));
//!
//!     cluster.kubectl(&["-n", "kube-system", "set", "image", "ds/kube-proxy", &format!("*={NODEGATE}")]);
//!     cluster.wait_for_rollout("kube-proxy");
//!     connections.assert_none_failed("swapping the image");
//! });
//! ```
//!
//! This needs real root. Each node has its own mounts, processes and control groups, and sees the machine's
//! settings read-only, which is checked before its kubelet starts. A privileged pod mounts a `/proc` of its
//! own, so give every proxy `conntrack.maxPerCore: 0`, as [`RealCluster::install_kube_proxy`] does.
//!
//! When a panic unwinds past the cluster, it prints its pods, events and logs.

mod admin;
pub mod cgroup;
mod cluster;
mod connections;
mod dump;
mod images;
mod mounts;
mod node;
mod sandbox;
mod workload;

use std::process::{Command, Stdio};

pub use admin::Mode;
pub use cluster::RealCluster;
pub use connections::{Connections, Tally};
pub use images::{BROKEN, BUSYBOX, KUBE_PROXY, KUBE2IAM, NODEGATE};
pub use node::RealNode;
pub use sandbox::Sandbox;
pub use workload::Workload;

/// Timeout for a rollout, which is several waits in a row.
pub const ROLLOUT_TIMEOUT: std::time::Duration = crate::WAIT_TIMEOUT.saturating_mul(3);

/// Runs a command that must succeed, and returns its standard output.
#[track_caller]
fn output_of(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output();
    let output = output.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    let [out, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?} failed ({}):\n{out}{errors}", output.status);
    out.into_owned()
}

/// Whether a Pod or a Node has the condition Ready.
fn is_ready(object: &serde_json::Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}
