//! Where a DaemonSet's pods run, by the rules of the DaemonSet controller.

use std::fmt;

use k8s_openapi::api::core::v1::{
    self as core, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Toleration,
};

use crate::StringMap;

/// The label that names a node's operating system.
pub const OS_LABEL: &str = "kubernetes.io/os";
const COMPUTE_TYPE: &str = "eks.amazonaws.com/compute-type";
const NO_SCHEDULE: &str = "NoSchedule";
const NO_EXECUTE: &str = "NoExecute";

/// The controller adds a toleration of these taints to every daemon's pod.
const ALWAYS_TOLERATED: [(&str, &str); 6] = [
    ("node.kubernetes.io/not-ready", NO_EXECUTE),
    ("node.kubernetes.io/unreachable", NO_EXECUTE),
    ("node.kubernetes.io/disk-pressure", NO_SCHEDULE),
    ("node.kubernetes.io/memory-pressure", NO_SCHEDULE),
    ("node.kubernetes.io/pid-pressure", NO_SCHEDULE),
    ("node.kubernetes.io/unschedulable", NO_SCHEDULE),
];
const TOLERATED_ON_HOST_NETWORK: (&str, &str) = ("node.kubernetes.io/network-unavailable", NO_SCHEDULE);

/// The parts of a Node that decide which pods it takes, and its addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(from = "core::Node")]
pub struct Node {
    /// Its name.
    pub name: String,
    /// Its labels.
    pub labels: StringMap,
    /// Its taints.
    pub taints: Vec<Taint>,
    /// Its IP addresses and host names, in lower case.
    pub addresses: Vec<String>,
    /// Whether its condition `Ready` is true.
    pub is_ready: bool,
    /// Whether its kubelet reports. The node may still not be ready, as when its network plugin waits for a proxy.
    pub is_reachable: bool,
}

impl From<core::Node> for Node {
    fn from(node: core::Node) -> Self {
        let (taints, status) = (node.spec.and_then(|spec| spec.taints), node.status.unwrap_or_default());
        let ready =
            status.conditions.iter().flatten().find(|it| it.type_ == "Ready").map(|it| it.status.as_str());
        let taint =
            |it: core::Taint| Taint { key: it.key, value: it.value.unwrap_or_default(), effect: it.effect };
        Self {
            name: node.metadata.name.unwrap_or_default(),
            labels: node.metadata.labels.unwrap_or_default(),
            taints: taints.into_iter().flatten().map(taint).collect(),
            addresses: status.addresses.iter().flatten().map(|it| it.address.to_lowercase()).collect(),
            is_ready: ready == Some("True"),
            is_reachable: ready.is_some_and(|status| status != "Unknown"),
        }
    }
}

impl Node {
    /// Whether it runs Linux. A node that does not say is taken to.
    pub fn is_linux(&self) -> bool {
        self.labels.get(OS_LABEL).is_none_or(|system| system == "linux")
    }

    /// Whether it stands for a cloud service, such as Fargate, and runs no DaemonSet.
    pub fn is_virtual(&self) -> bool {
        self.has_label(COMPUTE_TYPE, "fargate") || self.has_label("type", "virtual-kubelet")
    }

    /// Whether it runs a proxy outside any pod, as in EKS Auto Mode.
    pub fn has_own_proxy(&self) -> bool {
        self.has_label(COMPUTE_TYPE, "auto")
    }

    /// Whether it meets a requirement on its labels. A malformed requirement is met by no node.
    pub fn meets(&self, requirement: &NodeSelectorRequirement) -> bool {
        is_met(requirement, self.labels.get(&requirement.key).map(String::as_str))
    }

    fn has_label(&self, key: &str, value: &str) -> bool {
        self.labels.get(key).is_some_and(|it| it == value)
    }
}

/// A Node's taint. Displays as kubectl writes it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs, reason = "the fields are those of the API")]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{}", self.key, self.value, self.effect)
    }
}

/// Why a node gets no pod. It does not name the node, so nodes can be grouped by it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    /// The pod's `nodeName` is this other node.
    NodeName(String),
    /// The node lacks this key and value of `nodeSelector`.
    Selector(String, String),
    /// For each term of the required node affinity, the first requirement that the node fails.
    Affinity(Vec<String>),
    /// The pod does not tolerate this taint.
    Taint(Taint),
}

impl Obstacle {
    /// Whether a pod that already runs on the node is removed. `NoSchedule` only keeps new ones off.
    pub fn evicts(&self) -> bool {
        !matches!(self, Self::Taint(taint) if taint.effect == NO_SCHEDULE)
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NodeName(name) => write!(f, "nodeName is {name}"),
            Self::Selector(key, value) => write!(f, "nodeSelector asks for {key}={value}"),
            Self::Affinity(unmet) if unmet.is_empty() => f.write_str("the node affinity has no terms"),
            Self::Affinity(unmet) => write!(f, "the node affinity asks for {}", unmet.join(" or ")),
            Self::Taint(taint) => write!(f, "the taint {taint} is not tolerated"),
        }
    }
}

/// Whether the controller starts a pod of this spec on `node`.
pub fn runs_on(pod: &PodSpec, node: &Node) -> bool {
    obstacles(pod, node).is_empty()
}

/// Everything that keeps the controller from starting a pod of this spec on `node`.
pub fn obstacles(pod: &PodSpec, node: &Node) -> Vec<Obstacle> {
    let other_node = pod.node_name.iter().filter(|name| !name.is_empty() && **name != node.name);
    let mut found: Vec<_> = other_node.cloned().map(Obstacle::NodeName).collect();
    let missing = pod.node_selector.iter().flatten().filter(|(key, value)| !node.has_label(key, value));
    found.extend(missing.map(|(key, value)| Obstacle::Selector(key.clone(), value.clone())));
    if let Some(required) = required_affinity(pod) {
        let unmet = required.node_selector_terms.iter().map(|term| first_unmet(term, node));
        found.extend(unmet.collect::<Option<_>>().map(Obstacle::Affinity));
    }
    let repels =
        |taint: &&Taint| [NO_SCHEDULE, NO_EXECUTE].contains(&&*taint.effect) && !is_tolerated(pod, taint);
    found.extend(node.taints.iter().filter(repels).cloned().map(Obstacle::Taint));
    found
}

/// The node of a DaemonSet's pod. Until the pod is scheduled, only its affinity names the node.
pub fn node_of(pod: &PodSpec) -> &str {
    let by_affinity = || terms(pod).first()?.match_fields.as_ref()?.first()?.values.as_ref()?.first();
    pod.node_name.as_ref().or_else(by_affinity).map_or("", String::as_str)
}

/// The terms of the required node affinity. A node must meet one of them.
pub fn terms(pod: &PodSpec) -> &[NodeSelectorTerm] {
    required_affinity(pod).map_or(&[], |required| &required.node_selector_terms)
}

/// The effects with which some taint would keep the pod off a node. It is empty if the pod tolerates every taint.
pub fn untolerated_effects(pod: &PodSpec) -> Vec<&'static str> {
    let is_for_every_key = |it: &&Toleration| is_unset(&it.key) && it.operator.as_deref() == Some("Exists");
    let is_tolerated = |effect| {
        pod.tolerations.iter().flatten().filter(is_for_every_key).any(|it| allows(&it.effect, effect))
    };
    [NO_SCHEDULE, NO_EXECUTE].into_iter().filter(|effect| !is_tolerated(effect)).collect()
}

fn required_affinity(pod: &PodSpec) -> Option<&NodeSelector> {
    pod.affinity
        .as_ref()?
        .node_affinity
        .as_ref()?
        .required_during_scheduling_ignored_during_execution
        .as_ref()
}

fn is_unset(field: &Option<String>) -> bool {
    field.as_deref().is_none_or(str::is_empty)
}

/// A toleration's key or effect matches anything when it is unset.
fn allows(field: &Option<String>, actual: &str) -> bool {
    is_unset(field) || field.as_deref() == Some(actual)
}

fn is_tolerated(pod: &PodSpec, taint: &Taint) -> bool {
    let kind = (taint.key.as_str(), taint.effect.as_str());
    let covers = |toleration: &Toleration| {
        allows(&toleration.effect, &taint.effect)
            && allows(&toleration.key, &taint.key)
            && match toleration.operator.as_deref().unwrap_or_default() {
                "Exists" => true,
                "" | "Equal" => toleration.value.as_deref().unwrap_or_default() == taint.value,
                _ => false,
            }
    };
    ALWAYS_TOLERATED.contains(&kind)
        || kind == TOLERATED_ON_HOST_NETWORK && pod.host_network == Some(true)
        || pod.tolerations.iter().flatten().any(covers)
}

/// Whether a term has no requirement. Such a term matches no node.
pub fn is_empty(term: &NodeSelectorTerm) -> bool {
    term.match_expressions.iter().chain(&term.match_fields).all(Vec::is_empty)
}

fn first_unmet(term: &NodeSelectorTerm, node: &Node) -> Option<String> {
    if is_empty(term) {
        return Some("an empty term, which no node meets".to_owned());
    }
    let is_field_met = |it: &NodeSelectorRequirement| {
        is_met(it, Some(if it.key == "metadata.name" { &node.name } else { "" }))
    };
    let unmet = term.match_expressions.iter().flatten().find(|it| !node.meets(it));
    let unmet = unmet.or_else(|| term.match_fields.iter().flatten().find(|it| !is_field_met(it)))?;
    let values = unmet.values.as_ref().filter(|it| !it.is_empty()).map(|it| format!(" ({})", it.join(", ")));
    Some(format!("{} {}{}", unmet.key, unmet.operator, values.unwrap_or_default()))
}

fn is_met(requirement: &NodeSelectorRequirement, actual: Option<&str>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let is_listed = values.iter().any(|value| Some(value.as_str()) == actual);
    let order = |bound: &str| {
        // The bound must also be a valid label value, so it cannot have a sign.
        let bound = Some(bound).filter(|it| it.starts_with(|first: char| first.is_ascii_digit()))?;
        Some(actual?.parse::<i64>().ok()?.cmp(&bound.parse().ok()?))
    };
    match (requirement.operator.as_str(), values) {
        ("In", [_, ..]) => is_listed,
        ("NotIn", [_, ..]) => !is_listed,
        ("Exists", []) => actual.is_some(),
        ("DoesNotExist", []) => actual.is_none(),
        ("Gt", [bound]) => order(bound).is_some_and(|order| order.is_gt()),
        ("Lt", [bound]) => order(bound).is_some_and(|order| order.is_lt()),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn reasons(pod_spec: &Value, taints: &Value) -> Vec<String> {
        let node = json!({"metadata": {"name": "n1", "labels": {"size": "8"}}, "spec": {"taints": taints}});
        let (pod, node) =
            (serde_json::from_value(pod_spec.clone()).unwrap(), serde_json::from_value(node).unwrap());
        obstacles(&pod, &node).iter().map(ToString::to_string).collect()
    }

    #[test]
    fn every_obstacle_is_named() {
        let terms = json!([
            {"matchExpressions": [{"key": "size", "operator": "Gt", "values": ["8"]}]},
            {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["n1"]}]},
        ]);
        let required =
            json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
        let spec =
            json!({"nodeName": "n2", "nodeSelector": {"a": "b"}, "affinity": {"nodeAffinity": required}});
        assert_eq!(
            reasons(&spec, &json!([{"key": "gpu", "value": "yes", "effect": "NoExecute"}])),
            [
                "nodeName is n2",
                "nodeSelector asks for a=b",
                "the node affinity asks for size Gt (8) or metadata.name NotIn (n1)",
                "the taint gpu=yes:NoExecute is not tolerated",
            ]
        );
    }

    #[test]
    fn the_controllers_own_tolerations_count() {
        let taints = json!([
            {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"},
            {"key": "node.kubernetes.io/network-unavailable", "effect": "NoSchedule"},
            {"key": "soft", "effect": "PreferNoSchedule"},
        ]);
        assert_eq!(reasons(&json!({"hostNetwork": true}), &taints), [""; 0]);
        assert_eq!(reasons(&json!({}), &taints).len(), 1);
    }
}
