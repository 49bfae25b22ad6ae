//! `open-at-boot`: nodes on which pods that start before the IAM agent get the node's role.

use std::collections::BTreeMap;

use iam::BootReport;
use manifests::BOOT_GUARD;
use ops::daemons::Program;
use ops::json::items;
use ops::terminal::counted;
use serde_json::Value;

use super::health::Pod;
use crate::mend::Mend;
use crate::report::{Id, Severity};
use crate::subject::Subject;
use crate::{Report, Scene};

const ID: Id = Id::OpenAtBoot;
const CONSEQUENCE: &str =
    "After a reboot, a pod that starts before the agent gets the node's own role, and keeps it for hours.";
const NO_GUARD: &str = "its pod has no boot guard";

/// Why a pod's node is open, if it is. `None` while the guard has not reported.
pub fn read(pod: &Value) -> Option<Option<String>> {
    if !has_guard(&pod["spec"]) {
        return Some(Some(NO_GUARD.to_owned()));
    }
    let status = items(&pod["status"]["initContainerStatuses"]).iter().find(|it| it["name"] == BOOT_GUARD)?;
    let report: BootReport = serde_json::from_str(status["state"]["terminated"]["message"].as_str()?).ok()?;
    (report.version == 1).then_some(report.open)
}

fn has_guard(pod_spec: &Value) -> bool {
    items(&pod_spec["initContainers"]).iter().any(|it| it["name"] == BOOT_GUARD)
}

pub fn check(scene: &Scene<'_>, subject: &Subject<'_>, pods: Result<&[Pod], &String>, report: &mut Report) {
    if subject.daemon.program != Program::NodegateIam {
        return;
    }
    let (label, mut open) = (&subject.label, BTreeMap::<_, Vec<_>>::new());
    if has_guard(subject.daemon.pod_spec) {
        report.need(&[ID], label, pods);
    } else {
        open.entry(NO_GUARD).or_default();
    }
    let pods = pods.unwrap_or_default();
    for pod in pods {
        if let Some(Some(cause)) = &pod.open_at_boot {
            open.entry(cause).or_default().push(&pod.node);
        }
    }
    if let silent @ 1.. = pods.iter().filter(|pod| pod.open_at_boot.is_none()).count() {
        report.skip(&[ID], label, format!("the boot guard of {} has not reported", counted(silent, "pod")));
    }
    for (cause, mut nodes) in open {
        nodes.sort();
        let place = if nodes.is_empty() { "every node".to_owned() } else { counted(nodes.len(), "node") };
        let (advice, command) = match cause {
            NO_GUARD => (
                "Unless the nodes' own start-up guards them, add the init container that `nodegate manifests` prints.",
                "manifests --help",
            ),
            _ => (
                "Have those nodes run this script at each boot, before the kubelet starts.",
                "iam --print-user-data",
            ),
        };
        let finding =
            label.finding(ID, Severity::Warning, format!("On {place}, {cause}.")).affecting("Nodes", nodes);
        report.add(finding.so(CONSEQUENCE, Mend::new(advice, [scene.mender.nodegate(command)])));
    }
}
