//! Finds two daemons that do the same job on one node.

use model::placement::{Node, runs_on};

use super::placement::{is_for_other_os, is_in_handover, runs_on_subset, selects_subset};
use crate::prelude::*;

const TWO_NODEGATES: &str = "Only the one that started first on a node works there, so an update of the other may have no \
                             effect, even while its pods look ready.";

/// The daemons that do the job of `component` on Linux nodes.
pub fn daemons_for(cluster: &Cluster, component: Component) -> Vec<&NodeDaemon> {
    let does_job = |it: &&NodeDaemon| it.program.component() == Some(component);
    cluster.daemons.iter().filter(does_job).filter(|it| !is_for_other_os(it.pod_spec())).collect()
}

pub fn is_on_node(daemon: &NodeDaemon, node: &Node) -> bool {
    daemon.static_nodes.contains(&node.name) || !daemon.workload.is_pod() && runs_on(daemon.pod_spec(), node)
}

/// Reports each daemon that shares nodes with a preferred one, and returns those nodes. nodegate is preferred, and
/// then the older one.
pub fn report<'a>(cluster: &'a Cluster, job: Component, impact: &str, out: &mut Findings) -> Vec<&'a str> {
    let mut daemons = daemons_for(cluster, job);
    daemons.sort_by_key(|it| (!it.program.is_nodegate(), &it.workload.metadata.creation_timestamp));
    // The key holds two indices of `daemons`: that of the extra daemon, and that of the preferred one.
    let mut shared = BTreeMap::<(usize, usize), Vec<&str>>::new();
    let mut is_needed = vec![false; daemons.len()];
    for node in cluster.nodes.iter().flatten() {
        let mut present = (0..daemons.len()).filter(|index| is_on_node(daemons[*index], node));
        let Some(preferred) = present.next() else { continue };
        present.for_each(|extra| shared.entry((extra, preferred)).or_default().push(&node.name));
        is_needed[preferred] = true;
    }
    if let Err(reason) = &cluster.nodes {
        for (extra, daemon) in daemons.iter().enumerate().skip(1) {
            out.about(&daemon.target).skip(reason);
            let is_nested = |other: &&NodeDaemon| contains(other, daemon) || contains(daemon, other);
            let preferred = daemons[..extra].iter().position(is_nested);
            shared.extend(preferred.map(|preferred| ((extra, preferred), Vec::new())));
        }
    }
    for (&(extra, preferred), nodes) in &shared {
        let (is_needed, extra, preferred) = (is_needed[extra], daemons[extra], daemons[preferred]);
        let place = if nodes.is_empty() { "the same nodes".to_owned() } else { counted(nodes.len(), "node") };
        let found =
            format!("It shares {place} with the {} ({}).", preferred.target.object, preferred.program.name());
        // A selector that no node matches is a common way to turn a DaemonSet off.
        let is_certain = !nodes.is_empty() || contains(extra, preferred) && contains(preferred, extra);
        let caveat = (!is_certain).then_some("no Node can be seen, and the narrower selector may match none");
        let impact = if extra.program.is_nodegate() { TWO_NODEGATES } else { impact };
        let fix = separate(extra, preferred, is_needed);
        out.about(&extra.target).add(Critical, found, impact, fix).unless(caveat).affecting("Nodes", nodes);
    }
    shared.into_values().flatten().collect()
}

/// Whether both are DaemonSets, and `wide` selects every node that `narrow` does.
fn contains(wide: &NodeDaemon, narrow: &NodeDaemon) -> bool {
    !wide.workload.is_pod() && !narrow.workload.is_pod() && selects_subset(narrow.pod_spec(), wide.pod_spec())
}

/// `is_needed` says that some node is known to depend on the `extra` daemon.
fn separate(extra: &NodeDaemon, preferred: &NodeDaemon, is_needed: bool) -> Fix {
    let (old, new, is_daemon_set) = (extra.pod_spec(), preferred.pod_spec(), !preferred.workload.is_pod());
    let can_install =
        preferred.program.is_nodegate() && matches!(extra.program, Program::KubeProxy | Program::Kube2iam);
    if extra.workload.is_pod() {
        Fix::advice("Move its file out of the kubelet's manifests folder on each of those nodes.")
    } else if is_in_handover(old) || is_in_handover(new) || can_install && is_daemon_set {
        extra.fix_by_install("Let `nodegate install` hand its nodes over, so that none is left without.")
    } else if !is_needed && is_daemon_set && runs_on_subset(old, new) {
        Fix::new("Delete it, once the other is ready.", [extra.kubectl("delete")])
    } else {
        extra.fix_by_editing("Other nodes may need it, so keep it off the shared ones with a node affinity.")
    }
}
