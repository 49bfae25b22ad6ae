//! Which side serves each node, and which side should.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use model::{Component, Query, Source, Workload, placement};

use crate::daemon_set;
use crate::error::Result;
use crate::handover::{NodeState, Side};
use crate::options::RolloutOptions;
use crate::pods::{self, Pod, Revisions};
use crate::record::{Goal, Record};

/// One node, with the pods of one component on it.
#[derive(Clone, Debug)]
pub struct Node {
    pub info: placement::Node,
    /// The value of its handover label.
    pub label: Option<NodeState>,
    pub nodegate_pod: Option<Pod>,
    pub has_predecessor_pod: bool,
}

/// The nodes that run Linux. nodegate's pods are looked for in `namespace`, or in all if that is empty.
pub fn list(
    source: &Source,
    component: Component,
    namespace: &str,
    predecessor: Option<&Workload>,
) -> Result<Vec<Node>> {
    let by_node = |daemon_set: &Workload| -> Result<BTreeMap<_, _>> {
        let pods = pods::list(source, daemon_set, None)?.into_iter().filter(|pod| !pod.is_terminating);
        Ok(pods.map(|pod| (pod.node.clone(), pod)).collect())
    };
    let mut nodegate_pods = by_node(&daemon_set::nodegate(component, namespace))?;
    let predecessor_pods = predecessor.map(by_node).transpose()?.unwrap_or_default();
    Ok(source.filter_map(&Query::<core::Node>::all().read_as(), |info: placement::Node| {
        info.is_linux().then(|| Node {
            label: info.labels.get(component.handover_label()).and_then(|value| NodeState::parse(value)),
            nodegate_pod: nodegate_pods.remove(&info.name),
            has_predecessor_pod: predecessor_pods.contains_key(&info.name),
            info,
        })
    })?)
}

impl Node {
    pub fn name(&self) -> &str {
        &self.info.name
    }

    pub fn has_ready_nodegate_pod(&self) -> bool {
        self.nodegate_pod.as_ref().is_some_and(|pod| pod.is_ready)
    }

    /// Whether a rollout updates the node and waits for it. Other nodes change unchecked when the rollout ends.
    pub fn is_included(&self, options: &RolloutOptions) -> bool {
        self.info.is_reachable && !options.skipped_nodes.iter().any(|name| name == self.name())
    }

    /// Nodes are updated in the order of this key: the chosen canary, then ready nodes, and workers before others.
    pub fn sort_key(&self, options: &RolloutOptions) -> [bool; 3] {
        let has_role = |role| self.info.labels.contains_key(&format!("node-role.kubernetes.io/{role}"));
        [
            options.canary.as_deref() != Some(self.name()),
            !self.info.is_ready,
            has_role("control-plane") || has_role("master"),
        ]
    }

    pub fn state(&self, record: &Record) -> NodeState {
        match record.incumbent {
            Some(incumbent) => self.label.unwrap_or(NodeState::On(incumbent)),
            None => NodeState::On(Side::Nodegate),
        }
    }

    /// The side that is to serve the node.
    pub fn target(&self, goal: &Goal) -> Side {
        let is_in_stage = goal.stage().is_none_or(|stage| stage.includes(&self.info));
        let is_nodegates = is_in_stage && goal.daemon_set().is_some_and(|it| it.runs_on(&self.info));
        if is_nodegates { Side::Nodegate } else { Side::Predecessor }
    }

    /// Whether the node has yet to reach `goal`. Without `revisions`, every pod of nodegate's counts as out of date.
    pub fn needs_update(&self, goal: &Goal, record: &Record, revisions: Option<&Revisions>) -> bool {
        match self.target(goal) {
            Side::Nodegate if record.upgrade_stage.as_ref().is_some_and(|it| !it.includes(&self.info)) => {
                false
            }
            Side::Nodegate => {
                let is_good = |pod: &Pod| pod.is_ready && revisions.is_some_and(|it| it.is_up_to_date(pod));
                self.state(record) != NodeState::On(Side::Nodegate)
                    || self.has_predecessor_pod
                    || !self.nodegate_pod.as_ref().is_some_and(is_good)
            }
            // Without a handover, this is simply a node that nodegate does not run on.
            Side::Predecessor => {
                record.incumbent.is_some() && self.state(record) != NodeState::On(Side::Predecessor)
            }
        }
    }
}
