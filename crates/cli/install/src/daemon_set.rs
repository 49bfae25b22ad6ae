//! A DaemonSet that runs a proxy or an IAM agent.

use k8s_openapi::api::apps::v1 as apps;
use model::daemon::Daemon;
use model::{Component, Lossless, ObjectRef, Workload, placement};
use serde::{Deserialize, Serialize};

use crate::{handover, objects};

/// A whole DaemonSet, together with the daemon that it runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "Lossless<apps::DaemonSet>", into = "Lossless<apps::DaemonSet>")]
pub struct DaemonSet {
    pub object: Lossless<apps::DaemonSet>,
    pub daemon: Daemon,
}

impl DaemonSet {
    pub fn workload(&self) -> &Workload {
        &self.daemon.workload
    }

    pub fn reference(&self) -> &ObjectRef {
        &self.workload().reference
    }

    pub fn update_strategy(&self) -> Option<&apps::DaemonSetUpdateStrategy> {
        self.object.spec.update_strategy.as_ref()
    }

    /// Whether it has a container and an update strategy, as any that the server has returned does.
    pub fn is_complete(&self) -> bool {
        !self.workload().pod_spec.containers.is_empty() && self.update_strategy().is_some()
    }

    pub fn runs_on(&self, node: &placement::Node) -> bool {
        placement::runs_on(&self.workload().pod_spec, node)
    }

    /// A copy that can be created again, without the affinity of a handover. If it is paused, `strategy` is the type of
    /// update strategy to give it back.
    pub fn as_authored(&self, component: Component, strategy: Option<&str>) -> Self {
        let mut object = objects::without_server_fields(self.object.clone());
        object.edit(|it| handover::remove_affinity(it, component));
        object.edit(|it| strategy.inspect(|name| handover::set_update_strategy(it, name)));
        object.into()
    }
}

impl From<Lossless<apps::DaemonSet>> for DaemonSet {
    fn from(object: Lossless<apps::DaemonSet>) -> Self {
        Self { daemon: Daemon::any(&object.cast().unwrap_or_default()), object }
    }
}

impl From<DaemonSet> for Lossless<apps::DaemonSet> {
    fn from(daemon_set: DaemonSet) -> Self {
        daemon_set.object
    }
}

impl PartialEq for DaemonSet {
    fn eq(&self, other: &Self) -> bool {
        self.object == other.object
    }
}

/// The name and the selector of nodegate's DaemonSet, which are enough to find its pods even after it is gone.
pub fn nodegate(component: Component, namespace: &str) -> Workload {
    let reference = ObjectRef::of::<apps::DaemonSet>(namespace, component.object_name());
    Workload { reference, match_labels: component.labels(), ..Workload::default() }
}

/// Gives `live` the affinity and node selector of `wanted`.
///
/// Server-side apply keeps a field that another manager has written, and the edits of a handover count as another's.
pub fn copy_placement(wanted: &DaemonSet, live: &mut apps::DaemonSet) {
    let (wanted, live) = (&wanted.workload().pod_spec, handover::pod_spec(live));
    live.affinity.clone_from(&wanted.affinity);
    live.node_selector.clone_from(&wanted.node_selector);
}
