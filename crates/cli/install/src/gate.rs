//! Lets a label on each node decide which of two DaemonSets runs there.
//!
//! Both get a node affinity on that label: the gate. A node without the label keeps the incumbent, so gating
//! changes nothing by itself, and a node that joins meanwhile is served.

use manifests::Component;
use ops::json::items;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::objects;

const TERMS: &str = "/spec/template/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";

/// Who serves a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Side {
    Nodegate,
    /// kube-proxy or kube2iam, or nothing if there was nothing.
    Predecessor,
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::Nodegate { Self::Predecessor } else { Self::Nodegate }
    }
}

/// How far a node has come: the value of its label.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// That side's pod runs there or is starting, and the other's rules may remain.
    Moving(Side),
    Settled(Side),
}

impl Place {
    pub fn parse(value: &str) -> Option<Self> {
        let all = [Side::Nodegate, Side::Predecessor].map(|side| [Self::Moving(side), Self::Settled(side)]);
        all.into_iter().flatten().find(|place| place.value() == value)
    }

    pub fn value(self) -> &'static str {
        match self {
            Self::Moving(Side::Nodegate) => "to-nodegate",
            Self::Settled(Side::Nodegate) => "nodegate",
            Self::Moving(Side::Predecessor) => "to-predecessor",
            Self::Settled(Side::Predecessor) => "predecessor",
        }
    }
}

/// Stops the controller from replacing pods, and during a handover gates the DaemonSet of `side`.
pub fn hold(daemon_set: &mut Value, component: Component, side: Side, incumbent: Option<Side>) {
    open(daemon_set, component);
    daemon_set["spec"]["updateStrategy"]["type"] = "OnDelete".into();
    let Some(incumbent) = incumbent else { return };
    let challenger = incumbent.other();
    let requirement = json!({
        "key": component.handover_label(),
        "operator": if side == challenger { "In" } else { "NotIn" },
        "values": [Place::Moving(challenger).value(), Place::Settled(challenger).value()],
    });
    match daemon_set.pointer_mut(TERMS).and_then(Value::as_array_mut) {
        // Terms are alternatives, so each needs it. An empty one matches no node, and must stay so.
        Some(terms) => {
            for term in terms.iter_mut().filter(|term| !is_empty(term)) {
                term["matchExpressions"] =
                    [items(&term["matchExpressions"]), std::slice::from_ref(&requirement)].concat().into();
            }
        }
        None => {
            daemon_set["spec"]["template"]["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
                json!({"nodeSelectorTerms": [{"matchExpressions": [requirement]}]});
        }
    }
}

/// Removes the gate from a DaemonSet, or from a revision's data. Returns whether there was one.
pub fn open(daemon_set: &mut Value, component: Component) -> bool {
    let Some(terms) = daemon_set.pointer_mut(TERMS).and_then(Value::as_array_mut) else { return false };
    let is_gate = |requirement: &Value| requirement["key"] == component.handover_label();
    let before = terms.clone();
    terms.retain_mut(|term| {
        let Some(requirements) = term.get_mut("matchExpressions").and_then(Value::as_array_mut) else {
            return true;
        };
        if requirements.extract_if(.., |it| is_gate(it)).count() == 0 || !requirements.is_empty() {
            return true;
        }
        objects::remove(term, &["matchExpressions"]);
        !is_empty(term)
    });
    let was_gated = *terms != before;
    if was_gated && terms.is_empty() {
        objects::remove(daemon_set, &TERMS.split('/').skip(1).collect::<Vec<_>>());
    }
    was_gated
}

fn is_empty(term: &Value) -> bool {
    items(&term["matchExpressions"]).is_empty() && items(&term["matchFields"]).is_empty()
}

#[cfg(test)]
mod tests {
    use ops::placement::{Node, obstacles};

    use super::*;

    fn daemon_sets() -> Vec<Value> {
        let needs = |key| json!([{"key": key, "operator": "Exists"}]);
        let by_name = json!([{"key": "metadata.name", "operator": "In", "values": ["n"]}]);
        let required = |terms| json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
        [
            json!({"hostNetwork": true}),
            json!({"affinity": {"podAffinity": {"x": 1}}}),
            json!({"affinity": required(json!([{"matchExpressions": needs("a")}, {"matchExpressions": needs("b")}]))}),
            json!({"affinity": required(json!([{}, {"matchExpressions": needs("absent")}]))}),
            json!({"affinity": required(json!([{"matchFields": by_name}]))}),
        ]
        .map(|spec| json!({"spec": {"updateStrategy": {"type": "OnDelete"}, "template": {"spec": spec}}}))
        .into()
    }

    fn runs(daemon_set: &Value, place: Option<Place>) -> bool {
        let mut node =
            Node { name: "n".into(), labels: [("b".into(), String::new())].into(), ..Node::default() };
        node.labels
            .extend(place.map(|place| (Component::Proxy.handover_label().into(), place.value().into())));
        obstacles(&daemon_set["spec"]["template"]["spec"], &node).is_empty()
    }

    #[test]
    fn a_gate_admits_only_its_own_side_and_leaves_no_trace() {
        let sides = [Side::Nodegate, Side::Predecessor];
        for (original, side) in daemon_sets().iter().flat_map(|it| sides.map(|side| (it, side))) {
            let mut held = original.clone();
            for incumbent in sides {
                hold(&mut held, Component::Proxy, side, Some(incumbent));
                let would_run = runs(original, None);
                assert_eq!(runs(&held, None), would_run && side == incumbent, "{held}");
                for place in [Place::Moving, Place::Settled] {
                    assert_eq!(runs(&held, Some(place(side))), would_run, "{held}");
                    assert!(!runs(&held, Some(place(side.other()))), "{held}");
                }
            }
            assert!(open(&mut held, Component::Proxy) && !open(&mut held, Component::Proxy));
            assert_eq!(held, *original);
        }
    }
}
