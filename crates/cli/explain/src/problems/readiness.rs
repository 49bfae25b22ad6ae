//! Pods that a Service selects, but that get no traffic.

use std::collections::{BTreeMap, HashSet};

use service_model::Service;
use terminal::{Command, counted, short_list};

use crate::pods::Pod;
use crate::report::{Problem, Severity};

pub fn unready(service: &Service, pods: &[Pod]) -> Option<Problem> {
    if service.spec.publish_not_ready_addresses == Some(true) {
        return None;
    }
    // Pods that are terminating or have finished are normal, as long as another pod is ready.
    let has_ready = pods.iter().any(Pod::is_ready);
    let is_expected = |pod: &&Pod| pod.has_status && !(has_ready && (pod.is_terminating || pod.has_finished));
    let expected: Vec<_> = pods.iter().filter(is_expected).collect();
    let unready: Vec<_> = expected.iter().filter(|pod| !pod.is_ready()).collect();
    let describe = Command::new("kubectl -n").arg(service.namespace()).arg("describe");
    let describe = describe.arg(format_args!("pod/{}", unready.first()?.name));
    let mut by_cause = BTreeMap::<_, Vec<_>>::new();
    unready.iter().for_each(|pod| by_cause.entry(&pod.unready_cause).or_default().push(&pod.name));
    let causes =
        Vec::from_iter(by_cause.iter().map(|(cause, names)| format!("{} ({cause})", short_list(names))));
    let share = format!("{} of {}", unready.len(), counted(expected.len(), "pod"));
    let verb = if unready.len() == 1 { "is" } else { "are" };
    let message = format!("{share} of {} {verb} not ready: {}.", service.name, causes.join("; "));
    let severity = if has_ready { Severity::Warning } else { Severity::Critical };
    Some(Problem::of(service, "pods-not-ready", severity, message).fix("See its events:").command(describe))
}

/// Ready pods that the EndpointSlice controller has not listed.
pub fn unlisted(service: &Service, pods: &[Pod]) -> Option<Problem> {
    let listed: HashSet<_> = service.slices.iter().flat_map(|slice| slice.pods.values()).collect();
    let ready = pods.iter().filter(|pod| pod.is_ready() && !pod.ips.is_empty());
    let missing = short_list(ready.map(|pod| &pod.name).filter(|name| !listed.contains(name)));
    let message = format!("Ready pods of {} are in none of its EndpointSlices: {missing}.", service.name);
    let fix = "If that lasts, check that they have an address in spec.ipFamilies, and that kube-controller-manager runs.";
    (!missing.is_empty())
        .then(|| Problem::of(service, "pods-not-listed", Severity::Warning, message).fix(fix))
}
