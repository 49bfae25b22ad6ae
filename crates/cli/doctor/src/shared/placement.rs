//! What a pod's spec says about its nodes, when no Node is at hand.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, PodSpec};
use model::Component;
use model::placement::{OS_LABEL, terms, untolerated_effects};

const OS_LABELS: [&str; 2] = [OS_LABEL, "beta.kubernetes.io/os"];

/// The node affinity by which `nodegate install` divides the nodes between the old daemon and the new one.
pub fn handover_requirement(pod: &PodSpec) -> Option<&NodeSelectorRequirement> {
    let mut requirements = terms(pod).iter().flat_map(|term| term.match_expressions.iter().flatten());
    requirements.find(|it| Component::ALL.iter().any(|component| component.handover_label() == it.key))
}

/// Whether an install that is under way, or staged, decides where the pods run.
pub fn is_in_handover(pod: &PodSpec) -> bool {
    handover_requirement(pod).is_some()
}

/// Whether the pods are meant for an operating system other than Linux.
pub fn is_for_other_os(pod: &PodSpec) -> bool {
    let excludes_linux = |it: &NodeSelectorRequirement| {
        let names_linux = it.values.iter().flatten().any(|value| value == "linux");
        OS_LABELS.contains(&&*it.key) && it.operator == if names_linux { "NotIn" } else { "In" }
    };
    let is_for_other = |term: &NodeSelectorTerm| term.match_expressions.iter().flatten().any(excludes_linux);
    let selected = OS_LABELS.iter().filter_map(|key| selector_value(pod, key));
    selected.chain(pod.os.as_ref().map(|os| &os.name)).any(|system| system != "linux")
        || !terms(pod).is_empty() && terms(pod).iter().all(is_for_other)
}

/// Whether `wide` is sure to select every Linux node that `narrow` selects, leaving taints aside.
pub fn selects_subset(narrow: &PodSpec, wide: &PodSpec) -> bool {
    let is_implied = |(key, value): (&String, &String)| {
        selector_value(narrow, key) == Some(value) || key == OS_LABEL && value == "linux"
    };
    let (narrow_terms, wide_terms) = (terms(narrow), terms(wide));
    let has_fewer_terms = !narrow_terms.is_empty() && narrow_terms.iter().all(|it| wide_terms.contains(it));
    wide.node_selector.iter().flatten().all(is_implied)
        && (wide.node_name.as_deref().is_none_or(str::is_empty) || wide.node_name == narrow.node_name)
        && (wide_terms.is_empty() || has_fewer_terms)
}

/// Whether `wide` is sure to run on every Linux node that `narrow` runs on, including those that join later.
pub fn runs_on_subset(narrow: &PodSpec, wide: &PodSpec) -> bool {
    let wide_tolerations = wide.tolerations.as_deref().unwrap_or_default();
    // A pod on the host's network also tolerates a node whose network is unavailable.
    let tolerates_as_much = narrow.tolerations.iter().flatten().all(|it| wide_tolerations.contains(it))
        && (wide.host_network == Some(true) || narrow.host_network != Some(true));
    selects_subset(narrow, wide) && (tolerates_as_much || untolerated_effects(wide).is_empty())
}

fn selector_value<'a>(pod: &'a PodSpec, key: &str) -> Option<&'a String> {
    pod.node_selector.as_ref()?.get(key)
}
