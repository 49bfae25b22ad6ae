//! Where a DaemonSet's pods run, by the rules of the DaemonSet controller.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value;

use crate::json::{condition, items, strings, text};

/// The label that names a node's operating system.
pub const OS_LABEL: &str = "kubernetes.io/os";
const COMPUTE_TYPE: &str = "eks.amazonaws.com/compute-type";
const NO_SCHEDULE: &str = "NoSchedule";
const NO_EXECUTE: &str = "NoExecute";

/// The taints that the controller makes every daemon tolerate.
const ALWAYS_TOLERATED: [(&str, &str); 6] = [
    ("node.kubernetes.io/not-ready", NO_EXECUTE),
    ("node.kubernetes.io/unreachable", NO_EXECUTE),
    ("node.kubernetes.io/disk-pressure", NO_SCHEDULE),
    ("node.kubernetes.io/memory-pressure", NO_SCHEDULE),
    ("node.kubernetes.io/pid-pressure", NO_SCHEDULE),
    ("node.kubernetes.io/unschedulable", NO_SCHEDULE),
];
const TOLERATED_ON_HOST_NETWORK: (&str, &str) = ("node.kubernetes.io/network-unavailable", NO_SCHEDULE);

/// What of a Node decides which pods it takes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// Its name.
    pub name: String,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// Its taints.
    pub taints: Vec<Taint>,
    /// Whether its condition `Ready` is true.
    pub is_ready: bool,
}

impl Node {
    /// Reads a Node object.
    pub fn from_object(node: &Value) -> Self {
        let taint = |taint: &Value| Taint {
            key: text(&taint["key"]).to_owned(),
            value: text(&taint["value"]).to_owned(),
            effect: text(&taint["effect"]).to_owned(),
        };
        Self {
            name: text(&node["metadata"]["name"]).to_owned(),
            labels: strings(&node["metadata"]["labels"]),
            taints: items(&node["spec"]["taints"]).iter().map(taint).collect(),
            is_ready: condition(node, "Ready")["status"] == "True",
        }
    }

    /// Whether it says that it runs something other than Linux.
    pub fn is_foreign(&self) -> bool {
        self.labels.get(OS_LABEL).is_some_and(|system| system != "linux")
    }

    /// Whether it stands for a cloud service, and takes no DaemonSet.
    pub fn is_virtual(&self) -> bool {
        self.has_label(COMPUTE_TYPE, "fargate") || self.has_label("type", "virtual-kubelet")
    }

    /// Whether it runs a proxy that is no pod, as in EKS Auto Mode.
    pub fn has_own_proxy(&self) -> bool {
        self.has_label(COMPUTE_TYPE, "auto")
    }

    fn has_label(&self, key: &str, value: &str) -> bool {
        self.labels.get(key).is_some_and(|it| it == value)
    }
}

/// A Node's taint. Displays as kubectl writes it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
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

/// Why a node gets no pod. It says nothing particular to one node, so that nodes can be grouped by it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    /// The pod names this other node.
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

/// All that keeps the controller from starting a pod of this spec on `node`. With none, it starts one.
pub fn obstacles(pod_spec: &Value, node: &Node) -> Vec<Obstacle> {
    let mut found = Vec::new();
    let name = text(&pod_spec["nodeName"]);
    if !name.is_empty() && name != node.name {
        found.push(Obstacle::NodeName(name.to_owned()));
    }
    for (key, value) in pod_spec["nodeSelector"].as_object().into_iter().flatten() {
        if !node.has_label(key, text(value)) {
            found.push(Obstacle::Selector(key.clone(), text(value).to_owned()));
        }
    }
    let required = required_affinity(pod_spec);
    if required.is_object() {
        let unmet = items(&required["nodeSelectorTerms"]).iter().map(|term| first_unmet(term, node));
        found.extend(unmet.collect::<Option<_>>().map(Obstacle::Affinity));
    }
    let repels = |taint: &&Taint| [NO_SCHEDULE, NO_EXECUTE].contains(&taint.effect.as_str());
    let taints = node.taints.iter().filter(repels).filter(|taint| !is_tolerated(pod_spec, taint));
    found.extend(taints.cloned().map(Obstacle::Taint));
    found
}

/// The node of a DaemonSet's pod. Until the pod is scheduled, only its affinity names it.
pub fn node_of(pod: &Value) -> &str {
    let wanted = &required_affinity(&pod["spec"])["nodeSelectorTerms"][0]["matchFields"][0]["values"][0];
    pod["spec"]["nodeName"].as_str().unwrap_or(text(wanted))
}

fn required_affinity(pod_spec: &Value) -> &Value {
    &pod_spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
}

fn is_tolerated(pod_spec: &Value, taint: &Taint) -> bool {
    let kind = (taint.key.as_str(), taint.effect.as_str());
    let covers = |toleration: &Value| {
        let allows = |field: &str, actual: &str| ["", actual].contains(&text(&toleration[field]));
        allows("effect", &taint.effect)
            && allows("key", &taint.key)
            && match text(&toleration["operator"]) {
                "Exists" => true,
                "" | "Equal" => text(&toleration["value"]) == taint.value,
                _ => false,
            }
    };
    ALWAYS_TOLERATED.contains(&kind)
        || kind == TOLERATED_ON_HOST_NETWORK && pod_spec["hostNetwork"] == true
        || items(&pod_spec["tolerations"]).iter().any(covers)
}

fn first_unmet(term: &Value, node: &Node) -> Option<String> {
    let (labels, fields) = (items(&term["matchExpressions"]), items(&term["matchFields"]));
    if labels.is_empty() && fields.is_empty() {
        return Some("an empty term, which no node meets".to_owned());
    }
    let labels = labels.iter().map(|it| (it, node.labels.get(text(&it["key"])).map(String::as_str)));
    let fields = fields
        .iter()
        .map(|it| (it, Some(if it["key"] == "metadata.name" { node.name.as_str() } else { "" })));
    let (unmet, _) = labels.chain(fields).find(|(requirement, actual)| !is_met(requirement, *actual))?;
    let values: Vec<_> = items(&unmet["values"]).iter().map(text).collect();
    let values = if values.is_empty() { String::new() } else { format!(" ({})", values.join(", ")) };
    Some(format!("{} {}{values}", text(&unmet["key"]), text(&unmet["operator"])))
}

/// A malformed requirement is met by no node.
fn is_met(requirement: &Value, actual: Option<&str>) -> bool {
    let values = items(&requirement["values"]);
    let is_listed = values.iter().any(|value| Some(text(value)) == actual);
    let order = |bound: &Value| {
        let bound = Some(text(bound)).filter(|it| it.starts_with(|first: char| first.is_ascii_digit()))?;
        Some(actual?.parse::<i64>().ok()?.cmp(&bound.parse().ok()?))
    };
    match (text(&requirement["operator"]), values) {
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
    use serde_json::json;

    use super::*;

    fn reasons(pod_spec: &Value, taints: &Value) -> Vec<String> {
        let node = json!({"metadata": {"name": "n1", "labels": {"size": "8"}}, "spec": {"taints": taints}});
        obstacles(pod_spec, &Node::from_object(&node)).iter().map(ToString::to_string).collect()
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
