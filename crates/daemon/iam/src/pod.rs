//! The agent's record of a pod.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use iam_config::AnnotationKeys;
use serde::{Deserialize, Serialize};

/// The fields that the agent needs of a pod that has not finished. Their names are part of the state file's format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// Empty until the pod has started, and always empty for a host-network pod.
    pub addresses: Vec<IpAddr>,
    pub role: Option<String>,
    pub external_id: Option<String>,
    pub is_on_host_network: bool,
    pub is_terminating: bool,
    /// Whether any container is running.
    pub is_running: bool,
    /// When the pod's sandbox or a container last started, in seconds since 1970 by the node's clock.
    pub started_at: Option<i64>,
}

impl Pod {
    /// `None` for a finished pod: its status still shows an address, which may belong to another pod by now.
    pub fn from_api(pod: &api::Pod, keys: &AnnotationKeys) -> Option<Arc<Self>> {
        let api::Pod { metadata, spec, status } = pod;
        if ["Succeeded", "Failed"].contains(&status.phase.as_str()) {
            return None;
        }
        let containers = || status.container_statuses.iter().chain(&status.init_container_statuses);
        let states = containers().flat_map(|it| [&it.state, &it.last_state]);
        let has_sandbox =
            |it: &&api::PodCondition| it.r#type == "PodReadyToStartContainers" && it.status == "True";
        let starts = (states.flat_map(|it| [it.running.started_at, it.terminated.started_at]))
            .chain(status.conditions.iter().filter(has_sandbox).map(|it| it.last_transition_time));
        let started_at = starts.flatten().map(|time| time.seconds).filter(|seconds| *seconds > 0).max();
        // Until something has started, no process needs a role, and there is no start time by which to tell this
        // pod's sandbox from a later one at the same address.
        let has_own_address = !spec.host_network && (started_at.is_some() || containers().next().is_none());
        let listed = status.pod_ips.iter().map(|it| &it.ip).chain([&status.pod_ip]);
        let mut addresses: Vec<_> =
            listed.filter(|_| has_own_address).filter_map(|text| api::parse_address(text)).collect();
        addresses.sort_unstable();
        addresses.dedup();
        Some(Arc::new(Self {
            namespace: metadata.namespace.clone(),
            name: metadata.name.clone(),
            uid: metadata.uid.clone(),
            addresses,
            role: metadata.annotations.get(&keys.role).cloned(),
            external_id: metadata.annotations.get(&keys.external_id).filter(|id| !id.is_empty()).cloned(),
            is_on_host_network: spec.host_network,
            is_terminating: metadata.deletion_timestamp.is_some(),
            is_running: containers().any(|it| it.state.running.started_at.is_some()),
            started_at,
        }))
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}
