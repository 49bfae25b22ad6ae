//! The install record: what was replaced, and how far the change has come.
//!
//! The JSON of these types is format 1, which every later release must read.

use k8s_openapi::api::core::v1::{PodSpec, Toleration};
use model::{Lossless, Object, ObjectRef, StringMap, placement};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::daemon_set::DaemonSet;
use crate::handover::Side;
use crate::kubeadm;
use crate::objects::Common;

const FORMAT: u64 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// The namespace of nodegate's objects.
    pub namespace: String,
    /// The spec of nodegate's pods. Helper pods are made from it, also while the DaemonSet is being removed.
    pub pod: Lossless<PodSpec>,
    pub replaced: Option<Backup>,
    /// What was done to keep kubeadm from bringing kube-proxy back.
    pub kubeadm: Option<kubeadm::Change>,
    /// nodegate's objects, of this release and of one that is being replaced.
    pub created: Vec<ObjectRef>,
    /// Present while only some nodes are meant to run nodegate.
    pub stage: Option<Stage>,
    /// Present during a handover: the side that serves a node without a label.
    pub incumbent: Option<Side>,
    /// Present while a run is unfinished: what to roll back to if it fails.
    pub fallback: Option<Goal>,
}

/// Why a record cannot be used. Displays as a predicate of its ConfigMap.
#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("has format {0}, not {FORMAT}; use the release that wrote it")]
    OtherFormat(u64),
    #[error("is damaged ({0}); restore it, or delete it and with it the backup of what was replaced")]
    Damaged(#[from] serde_json::Error),
}

impl Record {
    pub fn from_json(text: &str) -> Result<Self, RecordError> {
        #[derive(Deserialize)]
        struct Envelope {
            format: u64,
            #[serde(default)]
            record: Value,
        }
        let Envelope { format, record } = serde_json::from_str(text)?;
        if format != FORMAT {
            return Err(RecordError::OtherFormat(format));
        }
        let record: Self = serde_json::from_value(record)?;
        let mut daemon_sets =
            record.predecessor().into_iter().chain(record.fallback.as_ref().and_then(Goal::daemon_set));
        if !daemon_sets.all(DaemonSet::is_complete) {
            return Err(RecordError::Damaged(serde::de::Error::custom("a DaemonSet in it is incomplete")));
        }
        Ok(record)
    }

    /// `run` identifies the writer.
    pub fn to_json(&self, run: &str) -> String {
        json!({"format": FORMAT, "run": run, "record": self}).to_string()
    }

    /// The predecessor's DaemonSet, from the backup.
    pub fn predecessor(&self) -> Option<&DaemonSet> {
        self.replaced.as_ref().map(|backup| &backup.daemon_set)
    }

    /// Adds what must be known of `goal` if the run is killed.
    pub fn set_goal(&mut self, goal: &Goal) {
        for reference in goal.references() {
            if !self.created.contains(reference) {
                self.created.push(reference.clone());
            }
        }
        if let Some(daemon_set) = goal.daemon_set() {
            self.pod = daemon_set.workload().pod_spec.clone().into();
        }
        self.stage = goal.stage().cloned();
    }
}

/// The predecessor as it was before the handover.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backup {
    pub daemon_set: DaemonSet,
    /// Its ConfigMaps, its ServiceAccount, and the roles bound to that. A Secret is never backed up.
    pub companions: Vec<Object>,
}

impl Backup {
    /// Its objects, in the order to create them. Owner references are left out, because the garbage collector would
    /// delete an object whose owner is gone.
    pub fn objects(&self) -> impl Iterator<Item = Object> {
        self.companions.iter().cloned().chain([self.daemon_set.object.erase()]).map(|mut object| {
            object.edit_as(|it: &mut Common| it.metadata.owner_references = None);
            object
        })
    }
}

/// The nodes that run nodegate during a staged install.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stage {
    node_selector: StringMap,
    tolerations: Vec<Toleration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    host_network: Option<bool>,
}

impl Stage {
    /// The nodes that have these labels and whose taints are tolerated. With no toleration, every taint is.
    pub fn new(node_selector: StringMap, mut tolerations: Vec<Toleration>) -> Self {
        if tolerations.is_empty() {
            tolerations.push(manifests::tolerate_all());
        }
        Self { node_selector, tolerations, host_network: Some(true) }
    }

    pub fn includes(&self, node: &placement::Node) -> bool {
        let Self { node_selector, tolerations, host_network } = self.clone();
        let (node_selector, tolerations) = (Some(node_selector), Some(tolerations));
        placement::runs_on(&PodSpec { node_selector, tolerations, host_network, ..PodSpec::default() }, node)
    }
}

/// A state to bring the cluster to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", tag = "side")]
pub enum Goal {
    Nodegate { objects: Objects, stage: Option<Stage> },
    Predecessor,
}

/// nodegate's objects. In JSON they are one list, in the order to apply them, with the DaemonSet last.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Object>", into = "Vec<Object>")]
pub struct Objects {
    pub supporting: Vec<Object>,
    pub daemon_set: Box<DaemonSet>,
}

impl TryFrom<Vec<Object>> for Objects {
    type Error = &'static str;

    fn try_from(mut supporting: Vec<Object>) -> Result<Self, Self::Error> {
        let daemon_set =
            supporting.pop().and_then(|it| it.cast()).ok_or("the last object is not a DaemonSet")?;
        Ok(Self { supporting, daemon_set })
    }
}

impl From<Objects> for Vec<Object> {
    fn from(Objects { supporting, daemon_set }: Objects) -> Self {
        supporting.into_iter().chain([daemon_set.object.erase()]).collect()
    }
}

impl Goal {
    pub fn daemon_set(&self) -> Option<&DaemonSet> {
        if let Self::Nodegate { objects, .. } = self { Some(&objects.daemon_set) } else { None }
    }

    /// The objects other than the DaemonSet.
    pub fn supporting(&self) -> &[Object] {
        if let Self::Nodegate { objects, .. } = self { &objects.supporting } else { &[] }
    }

    pub fn stage(&self) -> Option<&Stage> {
        if let Self::Nodegate { stage, .. } = self { stage.as_ref() } else { None }
    }

    pub fn includes(&self, object: &ObjectRef) -> bool {
        self.references().any(|it| it == object)
    }

    fn references(&self) -> impl Iterator<Item = &ObjectRef> {
        self.supporting().iter().map(|it| &**it).chain(self.daemon_set().map(DaemonSet::reference))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = include_str!("record-format-1.json");

    #[test]
    fn format_1_opens_whole() {
        let record = Record::from_json(FORMAT_1).unwrap();
        let [written, original] = [&record.to_json("5e1f0c3a"), FORMAT_1].map(serde_json::from_str::<Value>);
        assert_eq!(written.unwrap(), original.unwrap());
        assert_eq!(record.incumbent, Some(Side::Predecessor));
        assert_eq!(record.predecessor().unwrap().reference().name(), "kube-proxy");
    }

    #[test]
    fn a_later_format_is_refused() {
        assert!(matches!(Record::from_json(r#"{"format": 2}"#), Err(RecordError::OtherFormat(2))));
    }

    #[test]
    fn a_damaged_record_is_refused() {
        for content in ["", "[]", r#"{"format": 1}"#, &FORMAT_1[..200], &FORMAT_1.replace("template", "x")] {
            assert!(matches!(Record::from_json(content), Err(RecordError::Damaged(_))), "{content}");
        }
    }
}
