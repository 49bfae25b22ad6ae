//! Lets a label on each node decide which of two DaemonSets runs there.
//!
//! During a handover both DaemonSets get a node affinity on that label. A node without the label keeps the
//! *incumbent*, which is the daemon that ran before. So adding the affinity moves no pod, and a node that joins during
//! the handover gets a daemon.

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PodSpec};
use model::{Component, placement};
use serde::{Deserialize, Serialize};

/// Which daemon serves a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Side {
    Nodegate,
    /// kube-proxy or kube2iam, or no daemon if the cluster had none.
    Predecessor,
}

/// How far a node has come. This is the value of its label.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeState {
    /// That side's pod runs there or is starting, and the other side's rules may remain.
    MovingTo(Side),
    /// That side alone serves the node.
    On(Side),
}

impl NodeState {
    pub fn parse(value: &str) -> Option<Self> {
        let all = [Side::Nodegate, Side::Predecessor].map(|side| [Self::MovingTo(side), Self::On(side)]);
        all.into_iter().flatten().find(|state| state.label_value() == value)
    }

    pub fn label_value(self) -> &'static str {
        match self {
            Self::MovingTo(Side::Nodegate) => "to-nodegate",
            Self::On(Side::Nodegate) => "nodegate",
            Self::MovingTo(Side::Predecessor) => "to-predecessor",
            Self::On(Side::Predecessor) => "predecessor",
        }
    }
}

pub fn pod_spec(daemon_set: &mut DaemonSet) -> &mut PodSpec {
    daemon_set.spec.template.spec.get_or_insert_default()
}

pub fn set_update_strategy(daemon_set: &mut DaemonSet, name: &str) {
    daemon_set.spec.update_strategy.get_or_insert_default().type_ = Some(name.to_owned());
}

/// Stops the controller from replacing the pods of `side`'s DaemonSet. If there is an `incumbent`, a handover is under
/// way, and the DaemonSet also gets the affinity.
pub fn pause(daemon_set: &mut DaemonSet, component: Component, side: Side, incumbent: Option<Side>) {
    remove_affinity(daemon_set, component);
    set_update_strategy(daemon_set, "OnDelete");
    let Some(incumbent) = incumbent else { return };
    let newcomer = if incumbent == Side::Nodegate { Side::Predecessor } else { Side::Nodegate };
    let requirement = NodeSelectorRequirement {
        key: component.handover_label().to_owned(),
        operator: if side == newcomer { "In" } else { "NotIn" }.to_owned(),
        values: Some(
            [NodeState::MovingTo(newcomer), NodeState::On(newcomer)].map(|it| it.label_value().into()).into(),
        ),
    };
    let affinity =
        pod_spec(daemon_set).affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    match &mut affinity.required_during_scheduling_ignored_during_execution {
        // Terms are alternatives, so each needs the requirement. An empty term matches no node, and must stay so.
        Some(required) => {
            for term in required.node_selector_terms.iter_mut().filter(|term| !placement::is_empty(term)) {
                term.match_expressions.get_or_insert_default().push(requirement.clone());
            }
        }
        none => {
            let term = NodeSelectorTerm { match_expressions: Some(vec![requirement]), match_fields: None };
            *none = Some(NodeSelector { node_selector_terms: vec![term] });
        }
    }
}

/// Removes the affinity that [`pause`] added. Returns whether there was one.
pub fn remove_affinity(daemon_set: &mut DaemonSet, component: Component) -> bool {
    let affinity = &mut pod_spec(daemon_set).affinity;
    let Some(node_affinity) = affinity.as_mut().and_then(|it| it.node_affinity.as_mut()) else {
        return false;
    };
    let required = &mut node_affinity.required_during_scheduling_ignored_during_execution;
    let Some(terms) = required.as_mut().map(|it| &mut it.node_selector_terms) else { return false };
    let mut was_found = false;
    terms.retain_mut(|term| {
        let Some(requirements) = &mut term.match_expressions else { return true };
        if requirements.extract_if(.., |it| it.key == component.handover_label()).count() == 0 {
            return true;
        }
        was_found = true;
        term.match_expressions.take_if(|it| it.is_empty());
        !placement::is_empty(term)
    });
    if was_found && terms.is_empty() {
        *required = None;
        affinity.iter_mut().for_each(|it| drop(it.node_affinity.take_if(|it| *it == Default::default())));
        affinity.take_if(|it| *it == Default::default());
    }
    was_found
}

#[cfg(test)]
mod tests {
    use model::Lossless;
    use serde_json::json;

    use super::*;

    fn daemon_sets() -> Vec<Lossless<DaemonSet>> {
        let needs = |key| json!([{"key": key, "operator": "Exists", "future": 1}]);
        let by_name = json!([{"key": "metadata.name", "operator": "In", "values": ["n"]}]);
        let required = |terms| json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
        [
            json!({"hostNetwork": true}),
            json!({"affinity": {"future": 1}}),
            json!({"affinity": {"podAffinity": {"future": 1}}}),
            json!({"affinity": required(json!([{"matchExpressions": needs("a")}, {"matchExpressions": needs("b")}]))}),
            json!({"affinity": required(json!([{}, {"matchExpressions": needs("absent")}]))}),
            json!({"affinity": required(json!([{"matchFields": by_name}]))}),
        ]
        .map(|spec| json!({"spec": {"updateStrategy": {"type": "OnDelete"}, "template": {"spec": spec}}}))
        .map(|json| serde_json::from_value(json).unwrap())
        .into()
    }

    fn runs(daemon_set: &DaemonSet, state: Option<NodeState>) -> bool {
        let labels = [("b".into(), String::new())].into();
        let mut node = placement::Node { name: "n".into(), labels, ..Default::default() };
        node.labels
            .extend(state.map(|it| (Component::Proxy.handover_label().into(), it.label_value().into())));
        placement::runs_on(pod_spec(&mut daemon_set.clone()), &node)
    }

    const SIDES: [Side; 2] = [Side::Nodegate, Side::Predecessor];

    #[test]
    fn a_node_runs_the_side_that_its_label_names_or_else_the_incumbent() {
        for original in daemon_sets() {
            let would_run = runs(&original, None);
            for (side, incumbent) in SIDES.into_iter().flat_map(|side| SIDES.map(|it| (side, it))) {
                let mut paused = original.clone();
                paused.edit(|it| pause(it, Component::Proxy, side, Some(incumbent)));
                assert_eq!(runs(&paused, None), would_run && side == incumbent, "{}", paused.json());
                for named in SIDES {
                    for state in [NodeState::MovingTo(named), NodeState::On(named)] {
                        assert_eq!(
                            runs(&paused, Some(state)),
                            would_run && side == named,
                            "{}",
                            paused.json()
                        );
                    }
                }
            }
        }
    }

    #[test]
    fn removing_the_affinity_restores_the_daemon_set_with_its_unknown_fields() {
        for original in daemon_sets() {
            let mut paused = original.clone();
            for incumbent in SIDES {
                paused.edit(|it| pause(it, Component::Proxy, Side::Nodegate, Some(incumbent)));
            }
            assert!(paused.edit(|it| remove_affinity(it, Component::Proxy)));
            assert!(!paused.edit(|it| remove_affinity(it, Component::Proxy)));
            assert_eq!(paused.json(), original.json());
        }
    }
}
