//! A DaemonSet's pods, and which of them are up to date.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::apps::v1::{ControllerRevision, DaemonSet};
use k8s_openapi::api::core::v1::PodStatus;
use kube::core::ObjectMeta;
use model::{Api, Component, Lossless, ObjectRef, Query, Source, Workload, WorkloadKind, placement, status};

use crate::error::Result;
use crate::handover;

pub const REVISION_LABEL: &str = "controller-revision-hash";

/// The parts of a daemon's pod that a rollout looks at.
#[derive(Clone, Debug)]
pub struct Pod {
    pub reference: ObjectRef,
    pub node: String,
    pub image: String,
    pub revision: String,
    pub is_ready: bool,
    pub is_terminating: bool,
    pub status: PodStatus,
}

/// The pods of a DaemonSet, on one node or on all. The DaemonSet may already be deleted.
pub fn list(source: &Source, daemon_set: &Workload, node: Option<&str>) -> Result<Vec<Pod>> {
    let query = WorkloadKind::Pod.within(daemon_set.namespace()).labelled(&daemon_set.match_labels);
    Ok(source.filter_map(&node.into_iter().fold(query, Query::on_node), |mut pod| {
        pod.is_owned_by(&daemon_set.reference).then(|| Pod {
            node: placement::node_of(&pod.pod_spec).to_owned(),
            image: pod.pod_spec.containers.first().and_then(|it| it.image.clone()).unwrap_or_default(),
            revision: pod.pod_labels.remove(REVISION_LABEL).unwrap_or_default(),
            is_ready: status::is_ready(&pod.status),
            is_terminating: pod.is_terminating(),
            reference: pod.reference,
            status: pod.status,
        })
    })?)
}

/// A DaemonSet's ControllerRevisions.
#[derive(Default)]
pub struct Revisions {
    /// The hash that new pods get.
    pub latest: String,
    /// The hashes of all revisions whose pods are the same as new ones. A revision that differs only in the affinity of
    /// a handover is among them, because the controller replaces the node affinity in the pods that it makes.
    up_to_date: BTreeSet<String>,
    /// The revisions that have the affinity of a handover.
    pub from_handovers: Vec<ObjectRef>,
}

/// A ControllerRevision of a DaemonSet. Its data is a patch that holds the whole pod template.
#[derive(serde::Deserialize)]
struct Revision {
    metadata: ObjectMeta,
    revision: i64,
    data: Lossless<DaemonSet>,
}

impl Revisions {
    pub fn read(api: &Api, daemon_set: &Workload, component: Component) -> Result<Self> {
        let query =
            Query::<ControllerRevision>::within(daemon_set.namespace()).labelled(&daemon_set.match_labels);
        let (mut by_age, mut from_handovers) = (BTreeMap::new(), Vec::new());
        for Revision { metadata, revision, mut data } in api.list(&query.read_as())? {
            if !metadata.owner_references.iter().flatten().any(|it| it.name == daemon_set.name()) {
                continue;
            }
            if data.edit(|it| handover::remove_affinity(it, component)) {
                let name = metadata.name.unwrap_or_default();
                from_handovers.push(ObjectRef::of::<ControllerRevision>(daemon_set.namespace(), &name));
            }
            let hash = metadata.labels.and_then(|mut it| it.remove(REVISION_LABEL)).unwrap_or_default();
            by_age.insert((revision, hash), data);
        }
        let Some(((_, latest), template)) = by_age.last_key_value() else { return Ok(Self::default()) };
        let up_to_date =
            by_age.iter().filter(|(_, data)| *data == template).map(|((_, hash), _)| hash.clone());
        Ok(Self { latest: latest.clone(), up_to_date: up_to_date.collect(), from_handovers })
    }

    pub fn is_up_to_date(&self, pod: &Pod) -> bool {
        self.up_to_date.contains(&pod.revision)
    }
}
