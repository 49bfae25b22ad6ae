//! A DaemonSet's pods, and which of them are up to date.

use k8s_openapi::api::core::v1::PodStatus;
use model::revisions::{self, HASH_LABEL, Revision};
use model::{Api, Component, ObjectRef, Query, Source, Workload, WorkloadKind, placement, status};

use crate::error::Result;
use crate::handover;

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
            revision: pod.pod_labels.remove(HASH_LABEL).unwrap_or_default(),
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
    /// Oldest first, and each without the affinity of a handover.
    pub all: Vec<Revision>,
    /// The revisions that have that affinity.
    pub from_handovers: Vec<ObjectRef>,
}

impl Revisions {
    pub fn read(api: &Api, daemon_set: &Workload, component: Component) -> Result<Self> {
        let (mut all, mut from_handovers) =
            (revisions::list(&Source::Cluster(api.clone()), daemon_set)?, Vec::new());
        for revision in &mut all {
            if revision.data.edit(|it| handover::remove_affinity(it, component)) {
                from_handovers.push(revision.reference.clone());
            }
        }
        Ok(Self { all, from_handovers })
    }

    /// The hash that new pods get.
    pub fn latest(&self) -> &str {
        self.all.last().map_or("", |it| &it.hash)
    }

    /// Whether the pods of `revision` are the same as new ones. That holds if it differs only in the affinity of a
    /// handover, because the controller replaces the node affinity in the pods that it makes.
    pub fn is_current(&self, revision: &Revision) -> bool {
        self.all.last().is_some_and(|latest| latest.data == revision.data)
    }

    pub fn is_up_to_date(&self, pod: &Pod) -> bool {
        self.all.iter().any(|it| it.hash == pod.revision && self.is_current(it))
    }
}
