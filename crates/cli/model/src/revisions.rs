//! The history of a DaemonSet, as `kubectl rollout history` shows it.

use k8s_openapi::api::apps::v1::{ControllerRevision, DaemonSet};
use kube::core::ObjectMeta;
use serde::Deserialize;

use crate::daemon::Daemon;
use crate::{Error, Lossless, ObjectRef, Query, Source, Workload};

/// The label that ties a pod to its revision.
pub const HASH_LABEL: &str = "controller-revision-hash";

/// One pod template that a DaemonSet has had.
pub struct Revision {
    /// Its ControllerRevision.
    pub reference: ObjectRef,
    /// Its number. A template that comes back gets a new one.
    pub number: i64,
    /// The value of [`HASH_LABEL`] on its pods.
    pub hash: String,
    /// A DaemonSet that has nothing but the template.
    pub data: Lossless<DaemonSet>,
}

impl Revision {
    /// The daemon that the template runs.
    pub fn daemon(&self) -> Daemon {
        Daemon::any(&self.data.cast().unwrap_or_default())
    }
}

/// The revisions of `daemon_set`, oldest first.
pub fn list(source: &Source, daemon_set: &Workload) -> Result<Vec<Revision>, Error> {
    #[derive(Deserialize)]
    struct Stored {
        metadata: ObjectMeta,
        revision: i64,
        data: Lossless<DaemonSet>,
    }
    let namespace = daemon_set.namespace();
    let query = Query::<ControllerRevision>::within(namespace).labelled(&daemon_set.match_labels);
    let mut revisions = source.filter_map(&query.read_as(), |Stored { metadata, revision, data }| {
        metadata.owner_references?.iter().find(|it| it.name == daemon_set.name())?;
        Some(Revision {
            reference: ObjectRef::of::<ControllerRevision>(namespace, &metadata.name?),
            number: revision,
            hash: metadata.labels.and_then(|mut it| it.remove(HASH_LABEL)).unwrap_or_default(),
            data,
        })
    })?;
    revisions.sort_by(|a, b| (a.number, &a.hash).cmp(&(b.number, &b.hash)));
    Ok(revisions)
}
