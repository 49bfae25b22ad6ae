//! Which side serves each node, and which should.

use std::collections::BTreeMap;

use manifests::Component;
use ops::json::items;
use ops::placement::{self, obstacles};
use ops::{Api, segment};
use serde_json::{Value, json};

use crate::daemon_set::{self, Pod, Revisions};
use crate::gate::{Place, Side};
use crate::record::{Goal, Record};
use crate::{Result, objects};

/// One node, as far as one daemon is concerned.
#[derive(Clone, Debug)]
pub struct Node {
    pub facts: placement::Node,
    /// Whether its kubelet reports. It need not be ready: without a proxy, its network plugin may not be.
    pub is_reachable: bool,
    /// What its label says.
    pub label: Option<Place>,
    pub our_pod: Option<Pod>,
    pub has_predecessors_pod: bool,
}

/// The nodes that run Linux, by name.
pub fn list(api: &Api, component: Component, record: &Record) -> Result<Vec<Node>> {
    let by_node = |daemon_set: &Value| -> Result<BTreeMap<_, _>> {
        let pods = daemon_set::pods(api, daemon_set, None)?.into_iter().filter(|pod| !pod.is_leaving);
        Ok(pods.map(|pod| (pod.node.clone(), pod)).collect())
    };
    let mut ours = by_node(&our_daemon_set(component, &record.namespace))?;
    let theirs = record.replaced.as_ref().map(|it| by_node(&it.daemon_set)).transpose()?.unwrap_or_default();
    let mut nodes = Vec::new();
    api.list_each("/api/v1/nodes", |node| {
        let facts = placement::Node::from_object(&node);
        if !facts.is_foreign() {
            nodes.push(Node {
                is_reachable: is_reachable(&node),
                label: facts.labels.get(component.handover_label()).and_then(|value| Place::parse(value)),
                our_pod: ours.remove(&facts.name),
                has_predecessors_pod: theirs.contains_key(&facts.name),
                facts,
            });
        }
    })?;
    Ok(nodes)
}

/// Enough of our DaemonSet to find it and its pods.
pub fn our_daemon_set(component: Component, namespace: &str) -> Value {
    let mut daemon_set = objects::reference("apps/v1", "DaemonSet", namespace, component.object_name());
    daemon_set["spec"] = json!({"selector": {"matchLabels": component.labels()}});
    daemon_set
}

pub fn is_reachable(node: &Value) -> bool {
    let reports = |it: &Value| it["type"] == "Ready" && it["status"] != "Unknown";
    items(&node["status"]["conditions"]).iter().any(reports)
}

pub fn path(name: &str) -> String {
    format!("/api/v1/nodes/{}", segment(name))
}

pub fn set_label(api: &Api, component: Component, name: &str, place: Option<Place>) -> Result<()> {
    let patch = json!({"metadata": {"labels": {component.handover_label(): place.map(Place::value)}}});
    Ok(api.merge(&path(name), &patch).map(drop)?)
}

impl Node {
    pub fn name(&self) -> &str {
        &self.facts.name
    }

    pub fn is_worker(&self) -> bool {
        !["control-plane", "master"]
            .iter()
            .any(|role| self.facts.labels.contains_key(&format!("node-role.kubernetes.io/{role}")))
    }

    pub fn is_served_by_us(&self) -> bool {
        self.our_pod.as_ref().is_some_and(|pod| pod.is_ready)
    }

    /// Whether an ungated DaemonSet starts a pod here.
    pub fn admits(&self, daemon_set: &Value) -> bool {
        obstacles(&daemon_set["spec"]["template"]["spec"], &self.facts).is_empty()
    }

    pub fn place(&self, record: &Record) -> Place {
        match record.incumbent {
            Some(incumbent) => self.label.unwrap_or(Place::Settled(incumbent)),
            None => Place::Settled(Side::Nodegate),
        }
    }

    /// The side that is to serve it.
    pub fn target(&self, goal: &Goal) -> Side {
        let is_in_stage = goal.stage().is_none_or(|stage| obstacles(stage, &self.facts).is_empty());
        let is_ours = is_in_stage && goal.daemon_set().is_some_and(|ours| self.admits(ours));
        if is_ours { Side::Nodegate } else { Side::Predecessor }
    }

    /// Whether anything is left to do here. `revisions` are ours, unless all our pods are to be replaced.
    pub fn needs_visit(&self, goal: &Goal, record: &Record, revisions: Option<&Revisions>) -> bool {
        match self.target(goal) {
            Side::Nodegate => {
                let is_well = |pod: &Pod| pod.is_ready && revisions.is_some_and(|it| it.is_current(pod));
                self.place(record) != Place::Settled(Side::Nodegate)
                    || self.has_predecessors_pod
                    || !self.our_pod.as_ref().is_some_and(is_well)
            }
            // Without a handover, this is a node that nodegate does not run on.
            Side::Predecessor => {
                record.incumbent.is_some() && self.place(record) != Place::Settled(Side::Predecessor)
            }
        }
    }
}
