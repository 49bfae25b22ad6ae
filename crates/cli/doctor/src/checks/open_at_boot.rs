//! `open-at-boot`: nodes on which, after a reboot, pods that start before nodegate's IAM agent get the node's role.

use crate::input::BootGuard;
use crate::prelude::*;

const IMPACT: &str =
    "After a reboot, a pod that starts before the agent gets the node's own role, and keeps it for hours.";
const ADD_GUARD: &str =
    "Unless the nodes' start-up guards them, add the init container from `nodegate manifests`.";
const RUN_SCRIPT: &str = "Have those nodes run this script at each boot, before the kubelet starts.";

pub fn check(cluster: &Cluster, daemon: &NodeDaemon, out: &mut Findings) {
    if daemon.program != Program::NodegateIam {
        return;
    }
    let mut nodes_by_guard = BTreeMap::<_, Vec<_>>::new();
    if BootGuard::of(&daemon.workload) == BootGuard::Absent {
        nodes_by_guard.insert(&BootGuard::Absent, Vec::new());
    } else {
        daemon.require_pods(out);
    }
    for pod in daemon.pods.iter().flatten().flatten() {
        nodes_by_guard.entry(&pod.boot_guard).or_default().push(&pod.node);
    }
    for (guard, nodes) in nodes_by_guard {
        let (cause, advice, command) = match guard {
            BootGuard::Installed => continue,
            BootGuard::NotReported => {
                out.skip(format!("the boot guard of {} has not reported", counted(nodes.len(), "pod")));
                continue;
            }
            BootGuard::Absent => ("its pod has no boot guard", ADD_GUARD, "manifests --help"),
            BootGuard::Failed(cause) => (&**cause, RUN_SCRIPT, "iam --print-user-data"),
        };
        let place = if nodes.is_empty() { "every node".to_owned() } else { counted(nodes.len(), "node") };
        let fix = Fix::new(advice, [cluster.commands.nodegate(command)]);
        out.add(Warning, format!("On {place}, {cause}."), IMPACT, fix).affecting("Nodes", nodes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Outcome, check, check_cluster, daemon_set, with_pod};

    const ID: &str = "open-at-boot";
    const AGENT: &str = "command: [nodegate, iam]";
    const GUARD: &str = "initContainers: [{name: nodegate-boot-guard}]";

    fn check_report(message: &str) -> Outcome {
        let status =
            format!("{{name: nodegate-boot-guard, state: {{terminated: {{message: '{message}'}}}}}}");
        let pod = format!("{{kind: Pod, spec: {{{GUARD}}}, status: {{initContainerStatuses: [{status}]}}}}");
        check_cluster(ID, &with_pod(&daemon_set("agent", AGENT, GUARD), &pod, None))
    }

    #[test]
    fn no_boot_guard_is_a_warning() {
        check(ID, &[&daemon_set("agent", AGENT, "")]).assert_finds(Warning, "On every node");
    }

    #[test]
    fn a_guard_that_failed_is_a_warning() {
        check_report(r#"{"version": 1, "open": "no systemd"}"#)
            .assert_finds(Warning, "On 1 node, no systemd");
    }

    #[test]
    fn an_installed_guard_passes() {
        check_report(r#"{"version": 1, "open": null}"#).assert_passes();
    }

    #[test]
    fn a_report_of_another_version_is_not_checked() {
        check_report(r#"{"version": 2, "open": null}"#).assert_no_finding().assert_skips("has not reported");
    }
}
