//! What a pod's spec says of its nodes, with no node at hand.

use manifests::Component;
use ops::json::{items, text};
use ops::placement::{Node, OS_LABEL, obstacles};
use serde_json::{Value, json};

const OS_LABELS: [&str; 2] = [OS_LABEL, "beta.kubernetes.io/os"];
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
/// The node labels by which `nodegate install` divides the nodes between two DaemonSets.
const GATES: [&str; 2] = [Component::Proxy.handover_label(), Component::Iam.handover_label()];

/// The alternatives of the required node affinity.
fn terms(pod_spec: &Value) -> &[Value] {
    items(&pod_spec["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"])
}

fn gate(pod_spec: &Value) -> Option<&Value> {
    let mut requirements = terms(pod_spec).iter().flat_map(|term| items(&term["matchExpressions"]));
    requirements.find(|it| GATES.contains(&text(&it["key"])))
}

/// Whether an install that is under way, or staged, decides where it runs.
pub fn is_gated(pod_spec: &Value) -> bool {
    gate(pod_spec).is_some()
}

/// Whether that install gives the node to the other DaemonSet.
pub fn gate_excludes(pod_spec: &Value, node: &Node) -> bool {
    gate(pod_spec).is_some_and(|gate| {
        let affinity = json!({REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [gate]}]}});
        let only_gate =
            json!({"affinity": {"nodeAffinity": affinity}, "tolerations": [{"operator": "Exists"}]});
        !obstacles(&only_gate, node).is_empty()
    })
}

/// Whether it is meant for something other than Linux.
pub fn is_foreign(pod_spec: &Value) -> bool {
    let bars_linux = |it: &Value| {
        let names_linux = items(&it["values"]).iter().any(|value| value == "linux");
        OS_LABELS.contains(&text(&it["key"])) && it["operator"] == if names_linux { "NotIn" } else { "In" }
    };
    let mut named =
        OS_LABELS.iter().map(|key| &pod_spec["nodeSelector"][key]).chain([&pod_spec["os"]["name"]]);
    let terms = terms(pod_spec);
    named.any(|system| system.is_string() && system != "linux")
        || !terms.is_empty()
            && terms.iter().all(|term| items(&term["matchExpressions"]).iter().any(bars_linux))
}

/// Whether `wide` is sure to select every Linux node that `narrow` selects, taints apart.
pub fn selects_within(narrow: &Value, wide: &Value) -> bool {
    let is_implied = |(key, value): (&String, &Value)| {
        narrow["nodeSelector"][key] == *value || key == OS_LABEL && value == "linux"
    };
    let has_term = |term: &Value| terms(wide).contains(term);
    wide["nodeSelector"].as_object().into_iter().flatten().all(is_implied)
        && (text(&wide["nodeName"]).is_empty() || wide["nodeName"] == narrow["nodeName"])
        && (terms(wide).is_empty() || !terms(narrow).is_empty() && terms(narrow).iter().all(has_term))
}

/// Whether `wide` is sure to run on every Linux node that `narrow` runs on, also on those yet to join.
pub fn lies_within(narrow: &Value, wide: &Value) -> bool {
    let is_shared = |toleration: &Value| items(&wide["tolerations"]).contains(toleration);
    let tolerates_as_much = items(&narrow["tolerations"]).iter().all(is_shared)
        && (wide["hostNetwork"] == true || narrow["hostNetwork"] != true);
    selects_within(narrow, wide) && (tolerates_as_much || repelling_effects(wide).is_empty())
}

/// The effects with which some taint would keep it off a node.
pub fn repelling_effects(pod_spec: &Value) -> Vec<&'static str> {
    let tolerates_all = |effect: &str| {
        items(&pod_spec["tolerations"]).iter().any(|it| {
            it["operator"] == "Exists"
                && text(&it["key"]).is_empty()
                && ["", effect].contains(&text(&it["effect"]))
        })
    };
    ["NoSchedule", "NoExecute"].into_iter().filter(|it| !tolerates_all(it)).collect()
}
