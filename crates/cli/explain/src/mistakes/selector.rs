//! A selector that matches no pod, and the pod that it was probably meant for.

use ops::json::text;
use serde_json::Value;

use super::{about, pods};
use crate::cluster::{Cluster, Kind};
use crate::report::{Problem, Severity};
use crate::subject::Service;

/// How alike two words must be for one to pass for a slip of the other.
const SIMILAR: f64 = 0.5;
/// No label is longer, and comparing takes the product of the lengths.
const LONGEST_LABEL: usize = 317;

pub fn matches_nothing(cluster: &dyn Cluster, service: &Service) -> Problem {
    let (namespace, selector) = (service.name.parts().0, service.selector());
    let written = ops::label_selector(selector.iter().copied());
    // Both look-ups only add a hint, so one that is denied costs nothing else.
    let nearby = Kind::Pod.within(namespace).filter(cluster, |pod| miss(&pod, &selector)).unwrap_or_default();
    let nearest = nearby.into_iter().min_by(|one, other| other.0.total_cmp(&one.0));
    let elsewhere = Kind::Pod.all().labelled(selector.iter().copied()).first(cluster).ok().flatten();
    let mut message = format!("The selector {written} of {} matches no pod.", service.name);
    let mut fix = "Change the selector or the pods' labels, or start the pods.";
    if let Some((_, hint)) = nearest {
        message += &format!(" The nearest is {hint}.");
    }
    if let Some(pod) = elsewhere {
        message += &format!(
            " It matches {} in the namespace {}.",
            pods::name(&pod),
            text(&pod["metadata"]["namespace"])
        );
        fix = "A Service selects only in its own namespace: move it, or change the selector or the pods' labels.";
    }
    Problem::new("selector-matches-nothing", Severity::Critical, about(service), message).fix(fix)
}

/// How near a pod comes, and what it has instead; nothing if it is not near at all.
fn miss(pod: &Value, selector: &[(&str, &str)]) -> Option<(f64, String)> {
    let labels = pod["metadata"]["labels"].as_object()?;
    let (mut scores, mut differences) = (Vec::new(), Vec::new());
    for &(key, value) in selector {
        // The same key with any value, or the same value under a similar key, such as app.kubernetes.io/name.
        let score = |(other_key, other): (&String, &Value)| match (other_key == key, other == value) {
            (true, _) => similarity(text(other), value),
            (_, true) => similarity(other_key, key).clamp(SIMILAR, 0.9),
            _ => -1.0,
        };
        let best =
            labels.iter().map(|label| (score(label), label)).max_by(|one, other| one.0.total_cmp(&other.0));
        match best.filter(|(score, _)| *score >= 0.0) {
            Some((score, (other_key, other))) => {
                scores.push(score);
                differences.extend((score < 1.0).then(|| format!("{other_key}={}", text(other))));
            }
            None => differences.push(format!("no label {key}")),
        }
    }
    let hint = format!("{}, which has {}", pods::name(pod), differences.join(" and "));
    scores.iter().any(|score| *score >= SIMILAR).then(|| (scores.iter().sum(), hint))
}

fn similarity(one: &str, other: &str) -> f64 {
    if one.len().max(other.len()) > LONGEST_LABEL {
        return 0.0;
    }
    let is_part = !one.is_empty() && !other.is_empty() && (one.contains(other) || other.contains(one));
    let by_edits = strsim::normalized_damerau_levenshtein(one, other);
    if is_part || one.eq_ignore_ascii_case(other) { by_edits.max(SIMILAR) } else { by_edits }
}
