//! `pending-restart`: settings that have changed, and that running daemons do not use.

use crate::prelude::*;
use crate::shared::rollout::{is_driven_by_install, outdated_count};

const IMPACT: &str =
    "Each node changes at its pod's next restart, such as a reboot, and nobody will be watching.";

pub fn check(cluster: &Cluster, daemon: &NodeDaemon, out: &mut Findings) {
    let states = || {
        daemon.pods.iter().flatten().flatten().filter_map(|pod| Some((&pod.node, pod.state.as_ref().ok()?)))
    };
    let pending = Vec::from_iter(states().filter(|(_, state)| state.pending_restart).map(|(node, _)| node));
    if !pending.is_empty() {
        let found = format!(
            "On {}, its configuration file has changed since it started.",
            counted(pending.len(), "node")
        );
        let fix = daemon.fix("Restart it now, or undo the change.", [daemon.kubectl("rollout restart")]);
        out.add(Warning, found, IMPACT, fix).affecting("Nodes", pending);
    }
    let invalid = Vec::from_iter(states().filter(|(_, state)| state.invalid_config).map(|(node, _)| node));
    if !invalid.is_empty() {
        let found =
            format!("On {}, its configuration file has become invalid.", counted(invalid.len(), "node"));
        let fix = Fix::advice("Correct the file. The proxy's log names the mistake.");
        out.add(Critical, found, "The proxy will not start again.", fix).affecting("Nodes", invalid);
    }
    let outdated = outdated_count(daemon);
    if outdated > 0 && daemon.workload.is_updated_on_delete && !is_driven_by_install(cluster, daemon) {
        let found = format!(
            "Its template has changed, but its update strategy is OnDelete: {} still run the old one.",
            counted(outdated, "pod")
        );
        out.add(Warning, found, IMPACT, Fix::advice("Delete those pods one at a time, or undo the change."));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{check, check_state, daemon_set};

    const ID: &str = "pending-restart";

    #[test]
    fn an_applied_file_passes() {
        check_state(ID, json!({})).assert_passes();
    }

    #[test]
    fn a_changed_file_is_a_warning() {
        check_state(ID, json!({"pendingRestart": true})).assert_finds(Warning, "has changed");
    }

    #[test]
    fn an_invalid_file_is_critical() {
        check_state(ID, json!({"invalidConfig": true})).assert_finds(Critical, "invalid");
    }

    #[test]
    fn a_template_that_waits_for_deletions_is_a_warning() {
        let proxy = daemon_set("proxy", "command: [kube-proxy]", "")
            .replace(
                "metadata: {",
                "status: {observedGeneration: 2, currentNumberScheduled: 3}, metadata: {generation: 2, ",
            )
            .replace("spec: {template", "spec: {updateStrategy: {type: OnDelete}, template");
        check(ID, &[&proxy]).assert_finds(Warning, "3 pods");
    }
}
