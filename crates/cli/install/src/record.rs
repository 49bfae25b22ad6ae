//! The install record: what was replaced, and how far the change has come.
//!
//! The JSON of these types is format 1, which every later release must read. A field may be added if it is left out
//! while it is empty, and if a release that does not know it may drop it.

use k8s_openapi::api::apps::v1 as apps;
use k8s_openapi::api::core::v1::{ConfigMap, PodSpec, Toleration};
use model::daemon::{Daemon, Program};
use model::{Lossless, Object, ObjectRef, StringMap, placement};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::daemon_set::DaemonSet;
use crate::handover::Side;
use crate::objects::Common;
use crate::{kiam, kubeadm};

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
    /// Present while a run is unfinished, except between the stages of an upgrade: where it is going.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub goal: Option<Goal>,
    /// Present while a run is unfinished: the number of the DaemonSet's last revision before it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_revision: Option<i64>,
    /// Present while a run is unfinished: when it began, in Unix milliseconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<i64>,
    /// Present from the end of an upgrade's first stage to the end of its last: what the last stage that ended has run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub staged: Option<Objects>,
    /// Present while `replaced` has the settings that an unfinished `uninstall` gave it: the backup without them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub original: Option<Backup>,
    /// Present while an upgrade is meant to reach only some nodes. It stays unfinished until its last stage.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upgrade_stage: Option<Stage>,
    /// What ran before the last change that finished.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<Previous>,
    /// Whether a Helm release owns nodegate's objects, so that a rollout may move nodes but apply nothing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_helm_release: bool,
}

/// What `rollback` returns to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Previous {
    pub objects: Objects,
    /// When the run that replaced them began, in Unix milliseconds. It is the same for all that one run changed.
    pub replaced_at: i64,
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

    /// kiam's server, from the backup.
    pub fn kiam_server(&self) -> Option<Daemon> {
        kiam::server_among(&self.replaced.as_ref()?.companions)
    }

    /// Whether the node is one that kiam's agent stays off, as it must where kiam's server runs.
    pub fn may_run_kiam_server(&self, node: &placement::Node) -> bool {
        let is_kiam = |it: &&DaemonSet| it.daemon.program == Program::Kiam && self.incumbent.is_some();
        self.predecessor().filter(is_kiam).is_some_and(|it| !it.runs_on(node))
    }

    /// Whether a run is under way, or has stopped before its end or the end of its stage.
    pub fn is_unfinished(&self) -> bool {
        self.fallback.is_some() && (self.goal.is_some() || self.upgrade_stage.is_none())
    }

    /// If nodegate's DaemonSet is paused, the type of update strategy that it is to get back.
    pub fn paused_strategy(&self) -> Option<&str> {
        // The goal has the type that was carried over. Between the stages of a first install, no record of it is left.
        let authored = [&self.goal, &self.fallback].into_iter().flatten().find_map(Goal::daemon_set);
        let name = authored.and_then(|it| it.update_strategy()?.type_.as_deref()).unwrap_or("RollingUpdate");
        (self.incumbent.is_some() || self.fallback.is_some()).then_some(name)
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
        (self.stage, self.goal) = (goal.stage().cloned(), Some(goal.clone()));
    }
}

/// The predecessor as it was before the handover.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backup {
    pub daemon_set: DaemonSet,
    /// Its ConfigMaps, its ServiceAccount, and the roles bound to that. For kiam, also the server and the same of that.
    /// A Secret is never backed up.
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

    /// A stage without any node.
    pub fn empty() -> Self {
        Self::new([("nodegate/no-node".to_owned(), String::new())].into(), Vec::new())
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

impl Objects {
    /// The DaemonSet of the IAM agent's credentials servers, if it has any.
    pub fn iam_server(&self) -> Option<DaemonSet> {
        self.supporting.iter().find(|it| it.is::<apps::DaemonSet>())?.cast()
    }

    /// Whether both run the same pods with the same files.
    pub fn run_the_same(&self, other: &Self) -> bool {
        let files =
            |it: &Self| Vec::from_iter(it.supporting.iter().filter_map(|map| map.cast::<ConfigMap>()?.data));
        // The API server fills in defaults, so only what a user can choose for the servers alone is compared.
        let server = |it: &Self| {
            it.iam_server().map(|it| (it.daemon.arguments, it.daemon.workload.pod_spec.node_selector))
        };
        self.daemon_set.object.spec.template == other.daemon_set.object.spec.template
            && files(self) == files(other)
            && server(self) == server(other)
    }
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
    pub fn objects(&self) -> Option<&Objects> {
        if let Self::Nodegate { objects, .. } = self { Some(objects) } else { None }
    }

    pub fn daemon_set(&self) -> Option<&DaemonSet> {
        self.objects().map(|it| &*it.daemon_set)
    }

    pub fn iam_server(&self) -> Option<DaemonSet> {
        self.objects()?.iam_server()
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
