//! A selector that matches no pod, and the pod that it was probably meant for.

use model::StringMap;
use service_model::Service;

use crate::pods::Pod;
use crate::report::{Problem, Severity};

/// The least similarity, from 0 to 1, at which one word counts as a typo of another.
const SIMILAR: f64 = 0.5;
/// No valid label key is longer. The limit matters because a comparison takes the product of the two lengths.
const MAX_LABEL_LEN: usize = 317;

/// `nearby` has the pods of the Service's namespace, and `elsewhere` is a matching pod in another namespace.
pub fn matches_nothing(service: &Service, nearby: &[Pod], elsewhere: Option<&Pod>) -> Problem {
    let selector =
        Vec::from_iter(service.selector.iter().map(|(key, value)| format!("{key}={value}"))).join(",");
    let mut message = format!("The selector {selector} of {} matches no pod.", service.name);
    let mut fix = "Change the selector or the pods' labels, or start the pods.";
    let near_misses = nearby.iter().filter_map(|pod| near_miss(pod, &service.selector));
    if let Some((_, hint)) = near_misses.min_by(|one, other| other.0.total_cmp(&one.0)) {
        message += &format!(" The nearest is {hint}.");
    }
    if let Some(pod) = elsewhere {
        message += &format!(" It matches {} in the namespace {}.", pod.name, pod.namespace);
        fix = "A Service selects only in its own namespace: move it, or change the selector or the pods' labels.";
    }
    Problem::of(service, "selector-matches-nothing", Severity::Critical, message).fix(fix)
}

/// A score for how nearly the pod matches, and a description of its differing labels. `None` if no label is similar.
fn near_miss(pod: &Pod, selector: &StringMap) -> Option<(f64, String)> {
    let (mut scores, mut differences) = (Vec::new(), Vec::new());
    for (key, value) in selector {
        // A candidate has the same key, or the same value under another key, such as app.kubernetes.io/name for app.
        let candidates = pod.labels.iter().filter_map(|label @ (its_key, its_value)| match its_key == key {
            true => Some((similarity(its_value, value), label)),
            false => (its_value == value).then(|| (similarity(its_key, key).clamp(SIMILAR, 0.9), label)),
        });
        let Some((score, (its_key, its_value))) = candidates.max_by(|one, other| one.0.total_cmp(&other.0))
        else {
            differences.push(format!("no label {key}"));
            continue;
        };
        scores.push(score);
        differences.extend((score < 1.0).then(|| format!("{its_key}={its_value}")));
    }
    let hint = format!("{}, which has {}", pod.name, differences.join(" and "));
    scores.iter().any(|score| *score >= SIMILAR).then(|| (scores.iter().sum(), hint))
}

fn similarity(one: &str, other: &str) -> f64 {
    if one.len().max(other.len()) > MAX_LABEL_LEN {
        return 0.0;
    }
    let is_part = !one.is_empty() && !other.is_empty() && (one.contains(other) || other.contains(one));
    let by_edits = strsim::normalized_damerau_levenshtein(one, other);
    if is_part || one.eq_ignore_ascii_case(other) { by_edits.max(SIMILAR) } else { by_edits }
}
