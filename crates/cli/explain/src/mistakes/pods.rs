//! Pods that are selected, and still get no traffic.

use std::collections::{BTreeMap, HashSet};

use ops::json::{condition, items, text};
use ops::terminal::{counted, shell_word, short_list};
use serde_json::Value;

use super::about;
use crate::report::{Problem, Severity};
use crate::subject::Service;

/// A pod's name, or the kind and name of the workload whose template it is.
pub fn name(pod: &Value) -> String {
    match text(&pod["kind"]) {
        "Pod" | "" => text(&pod["metadata"]["name"]).to_owned(),
        kind => format!("{kind} {}", text(&pod["metadata"]["name"])),
    }
}

pub fn describe(kind: &str, namespace: &str, name: &str) -> String {
    format!("kubectl -n {} describe {}", shell_word(namespace), shell_word(&format!("{kind}/{name}")))
}

pub fn readiness(service: &Service, pods: &[Value]) -> Option<Problem> {
    // A manifest has no state, and with publishNotReadyAddresses a pod's state does not count.
    let started: Vec<_> = pods.iter().filter(|pod| pod["status"]["phase"].is_string()).collect();
    if service.written["spec"]["publishNotReadyAddresses"] == true {
        return None;
    }
    // Pods that are going or gone are no mistake as long as others are ready.
    let has_ready = started.iter().any(|pod| is_ready(pod));
    let counted_pods: Vec<_> = started.into_iter().filter(|pod| !(has_ready && is_over(pod))).collect();
    let unready: Vec<_> = counted_pods.iter().filter(|pod| !is_ready(pod)).collect();
    let first = text(&unready.first()?["metadata"]["name"]);
    let mut by_cause: BTreeMap<_, Vec<_>> = BTreeMap::new();
    unready.iter().for_each(|pod| by_cause.entry(cause(pod)).or_default().push(name(pod)));
    let causes = by_cause.iter().map(|(cause, names)| format!("{} ({cause})", short_list(names)));
    let message = format!(
        "{} of {} of {} {} not ready: {}.",
        unready.len(),
        counted(counted_pods.len(), "pod"),
        service.name,
        if unready.len() == 1 { "is" } else { "are" },
        causes.collect::<Vec<_>>().join("; ")
    );
    let severity = if has_ready { Severity::Warning } else { Severity::Critical };
    let problem = Problem::new("pods-not-ready", severity, about(service), message);
    Some(problem.fix("See its events:").command(describe("pod", service.name.parts().0, first)))
}

/// Ready pods that the EndpointSlice controller has not listed.
pub fn unlisted(service: &Service, pods: &[Value]) -> Option<Problem> {
    let listed: HashSet<_> = service.slices().iter().flat_map(|slice| &slice.pods).flatten().collect();
    let ready = pods.iter().filter(|pod| is_ready(pod) && pod["status"]["podIP"].is_string());
    let missing: Vec<_> = ready.map(name).filter(|name| !listed.contains(name)).collect();
    (service.has_known_slices() && !missing.is_empty()).then(|| {
        let message = format!("Ready pods of {} are in none of its EndpointSlices: {}.", service.name, short_list(&missing));
        Problem::new("pods-not-listed", Severity::Warning, about(service), message).fix(
            "If that lasts, check that they have an address in spec.ipFamilies, and that kube-controller-manager runs.",
        )
    })
}

fn is_ready(pod: &Value) -> bool {
    condition(pod, "Ready")["status"] == "True" && !is_over(pod)
}

fn is_over(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_string()
        || ["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"]))
}

fn cause(pod: &Value) -> String {
    let status = &pod["status"];
    let containers =
        || items(&status["initContainerStatuses"]).iter().chain(items(&status["containerStatuses"]));
    let waiting =
        containers().find_map(|it| Some((text(&it["name"]), it["state"]["waiting"]["reason"].as_str()?)));
    let failing = items(&status["containerStatuses"])
        .iter()
        .find(|it| it["ready"] == false && it["state"]["running"].is_object());
    if pod["metadata"]["deletionTimestamp"].is_string() {
        "being deleted".to_owned()
    } else if is_over(pod) {
        format!("in the phase {}", text(&status["phase"]))
    } else if text(&pod["spec"]["nodeName"]).is_empty() {
        "not scheduled".to_owned()
    } else if let Some((container, reason)) = waiting {
        format!("container {container}: {reason}")
    } else if let Some(container) = failing {
        format!("container {} runs, but has not passed its probes", text(&container["name"]))
    } else {
        let reason = condition(pod, "Ready")["reason"].as_str();
        reason.map_or_else(|| format!("in the phase {}", text(&status["phase"])), str::to_owned)
    }
}
