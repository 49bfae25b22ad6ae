//! `unfinished-rollout`: a run of `install` that is half-done, or a rolling update that has stalled.

use crate::prelude::*;
use crate::shared::overlap::{daemons_for, is_on_node};
use crate::shared::rollout::{is_driven_by_install, outdated_count, progress};

pub fn check(cluster: &Cluster, out: &mut Findings) {
    for component in Component::ALL {
        check_record(cluster, component, out.about(&Target::new(component.object_name(), None)));
        let is_rolling = |it: &&NodeDaemon| outdated_count(it) > 0 && !it.workload.is_updated_on_delete;
        for daemon in daemons_for(cluster, component).into_iter().filter(is_rolling) {
            if !is_driven_by_install(cluster, daemon) {
                check_rolling_update(cluster, daemon, out.about(&daemon.target));
            }
        }
    }
}

fn check_record(cluster: &Cluster, component: Component, out: &mut Findings) {
    let Some(progress) = out.require(progress(cluster, component)).flatten() else { return };
    let [found, go_on, go_back] = progress.describe();
    let command = |words| cluster.commands.in_cluster(words).arg(format!("--component={}", component.name()));
    let fix = Fix::new(
        "Run one of these. The first goes on, and the second goes back.",
        [go_on, go_back].map(command),
    );
    let impact = "Nodes run different versions or settings, and the DaemonSet replaces no pod by itself.";
    out.add(if progress.is_staged() { Note } else { Warning }, found, impact, fix);
}

fn check_rolling_update(cluster: &Cluster, daemon: &NodeDaemon, out: &mut Findings) {
    let on_its_nodes = cluster.nodes.iter().flatten().filter(|node| is_on_node(daemon, node));
    let dead = Vec::from_iter(on_its_nodes.filter(|node| !node.is_reachable).map(|node| &node.name));
    let pods = daemon.pods.iter().flatten().flatten();
    let failing =
        pods.filter(|pod| pod.not_ready.is_some() && !pod.is_starting && !dead.contains(&&pod.node));
    let failing = Vec::from_iter(failing.map(|pod| &pod.node));
    let behind = format!("Its update has yet to reach {}", counted(outdated_count(daemon), "node"));
    let impact = "Those nodes keep the earlier version and settings.";
    if !failing.is_empty() {
        let found = format!("{behind}, and waits for pods that do not become ready.");
        let fix = Fix::new(
            "Correct what their logs name, or go back. With Helm, use `helm rollback`.",
            [daemon.kubectl("rollout undo")],
        );
        out.add(Warning, found, impact, fix).affecting("Waits for", failing);
    } else if !dead.is_empty() {
        let found = format!("{behind}, and each dead node uses up one of its maxUnavailable.");
        let patch =
            json!({"spec": {"updateStrategy": {"rollingUpdate": {"maxUnavailable": dead.len() + 1}}}});
        let advice = "Bring those nodes back or delete them. To update the others first, run `helm upgrade` again, or this:";
        out.add(Warning, found, impact, Fix::new(advice, [daemon.kubectl("patch").arg("-p").arg(patch)]))
            .affecting("Waits for", dead);
    } else {
        // Only nodegate's own pods are read, so another daemon's unavailable pod may be starting or crashing.
        let may_be_stalled =
            daemon.pods.is_none() && daemon.workload.daemon_set_status.number_unavailable > Some(0);
        let fix = Fix::new("Follow it.", [daemon.kubectl("rollout status")]);
        out.add(if may_be_stalled { Warning } else { Note }, format!("{behind}."), impact, fix);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{check, check_cluster, daemon_set, with_pod};

    const ID: &str = "unfinished-rollout";

    fn updated(count: u8) -> String {
        let status = format!(
            "status: {{observedGeneration: 2, currentNumberScheduled: 3, updatedNumberScheduled: {count}}}"
        );
        daemon_set("proxy", "command: [nodegate, proxy]", "")
            .replace("metadata: {", &format!("{status}, metadata: {{generation: 2, "))
    }

    #[test]
    fn a_finished_update_passes() {
        check(ID, &[&updated(3)]).assert_passes();
    }

    #[test]
    fn an_update_that_is_moving_is_a_note() {
        check(ID, &[&updated(1)]).assert_finds(Note, "yet to reach 2 nodes");
    }

    #[test]
    fn an_update_that_waits_for_a_crashing_pod_is_a_warning() {
        let pod =
            "{kind: Pod, status: {containerStatuses: [{state: {waiting: {reason: CrashLoopBackOff}}}]}}";
        check_cluster(ID, &with_pod(&updated(1), pod, None)).assert_finds(Warning, "do not become ready");
    }

    #[test]
    fn an_update_that_waits_for_a_dead_node_is_a_warning() {
        let dead = "{kind: Node, metadata: {name: a, labels: {}}, status: {conditions: [{type: Ready, status: Unknown}]}}";
        assert_eq!(check(ID, &[&updated(1), dead]).assert_finds(Warning, "dead node").affected, ["a"]);
    }
}
