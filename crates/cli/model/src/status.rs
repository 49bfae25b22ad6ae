//! Short ways into a pod's status, where every field is optional.

use k8s_openapi::api::core::v1::{
    ContainerStateTerminated, ContainerStateWaiting, ContainerStatus, PodCondition, PodStatus,
};

/// The pod's `Ready` condition.
pub fn ready_condition(status: &PodStatus) -> Option<&PodCondition> {
    status.conditions.iter().flatten().find(|condition| condition.type_ == "Ready")
}

/// Whether the pod is ready.
pub fn is_ready(status: &PodStatus) -> bool {
    ready_condition(status).is_some_and(|condition| condition.status == "True")
}

/// Whether the pod has ended for good.
pub fn has_finished(status: &PodStatus) -> bool {
    matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"))
}

/// The statuses of the init containers, and then of the others.
pub fn containers(status: &PodStatus) -> impl Iterator<Item = &ContainerStatus> {
    status.init_container_statuses.iter().chain(&status.container_statuses).flatten()
}

/// Why the container is waiting, if it is.
pub fn waiting(container: &ContainerStatus) -> Option<&ContainerStateWaiting> {
    container.state.as_ref()?.waiting.as_ref()
}

/// How the container last ended, if it ever has.
pub fn last_termination(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    container.state.iter().chain(&container.last_state).find_map(|state| state.terminated.as_ref())
}
