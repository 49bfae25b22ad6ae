//! nodegate's image and manifests on two real nodes, with kubelets and containerd. These tests need real root.
//!
//! A cluster takes a while to start, so each test is a series of checks on one.

mod check;
mod commands;
mod day_two;
mod explain;
mod handover;
mod iam_agent;
mod iam_server;
mod image_swap;
mod styles;
mod suspects;
mod traffic;

use testbed::real::{RealCluster, RealNode};

/// A shell expression for the `/proc` folder of a node's daemon. The pods of a check run nodegate too.
const DAEMON: &str = "$(for pid in $(busybox pidof nodegate); do \
                      grep -qszxE 'proxy|iam' /proc/$pid/cmdline && echo /proc/$pid; done; true)";

fn start_cluster() -> RealCluster {
    RealCluster::start(env!("CARGO_BIN_EXE_nodegate"))
}

/// Checks in `/proc` that the node's nodegate process has only NET_ADMIN, a seccomp filter and a read-only root.
#[track_caller]
fn assert_unprivileged(node: &RealNode) {
    let facts = node.shell(&format!("cd \"{DAEMON}\"; cat status; grep '^[^ ]* / ' mounts"));
    let net_admin_alone = ["CapEff:\t0000000000001000", "CapBnd:\t0000000000001000"];
    for fact in net_admin_alone.into_iter().chain(["NoNewPrivs:\t1", "Seccomp:\t2", " / overlay ro,"]) {
        assert!(facts.contains(fact), "{fact:?} is missing on {}:\n{facts}", node.name());
    }
}
