//! The record of a pod.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use iam_config::{
    AnnotationKeys, MIRROR_KEY, POD_TOKEN_VOLUME, PodFacts, SESSION_NAME_KEY, WEB_IDENTITY_VOLUME,
};
use serde::{Deserialize, Serialize};

/// STS's limit for a role ARN. Its limit for an external ID is lower.
const MAX_ANNOTATION_LEN: usize = 2048;
const MAX_SESSION_NAME_LEN: usize = 64;

/// A role or an external ID to keep in memory. An annotation may have 256 KiB, so one that is too long to be valid gives
/// way to a short text that is invalid too.
pub fn bounded(annotation: &str) -> String {
    if annotation.len() > MAX_ANNOTATION_LEN { "too long" } else { annotation }.to_owned()
}

/// Names exactly one pod: a later pod of the same name has another UID.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the fields are the pod's own")]
pub struct PodRef {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

/// A token that a pod has for AWS, by the name of its volume. It only decides what is worth fetching ahead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum TokenVolume {
    /// IRSA's, with which the pod asks STS itself.
    WebIdentity,
    /// That of the container-credentials protocol.
    ContainerCredentials,
}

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
    /// The state file has this once, for all pods.
    #[serde(skip)]
    pub node: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub service_account: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session_name: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_static: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token_volume: Option<TokenVolume>,
    /// When the grace period of a terminating pod ends, in seconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deleted_at: Option<i64>,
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
        let annotation = |key: &str| metadata.annotations.get(key).filter(|it| !it.is_empty());
        let token_volume = spec.volumes.iter().find_map(|volume| match volume.name.as_str() {
            WEB_IDENTITY_VOLUME => Some(TokenVolume::WebIdentity),
            POD_TOKEN_VOLUME => Some(TokenVolume::ContainerCredentials),
            _ => None,
        });
        Some(Arc::new(Self {
            namespace: metadata.namespace.clone(),
            name: metadata.name.clone(),
            uid: metadata.uid.clone(),
            addresses,
            role: metadata.annotations.get(&keys.role).map(|it| bounded(it)),
            external_id: annotation(&keys.external_id).map(|it| bounded(it)),
            is_on_host_network: spec.host_network,
            is_terminating: metadata.deletion_timestamp.is_some(),
            is_running: containers().any(|it| it.state.running.started_at.is_some()),
            started_at,
            node: spec.node_name.clone(),
            service_account: spec.service_account_name.clone(),
            session_name: annotation(SESSION_NAME_KEY)
                .map(|it| it.chars().take(MAX_SESSION_NAME_LEN).collect()),
            is_static: metadata.annotations.contains_key(MIRROR_KEY),
            token_volume,
            deleted_at: metadata.deletion_timestamp.map(|time| time.seconds),
        }))
    }

    pub fn reference(&self) -> PodRef {
        PodRef { namespace: self.namespace.clone(), name: self.name.clone(), uid: self.uid.clone() }
    }

    pub fn facts(&self) -> PodFacts<'_> {
        PodFacts {
            namespace: &self.namespace,
            name: &self.name,
            uid: &self.uid,
            node: &self.node,
            service_account: &self.service_account,
            is_static: self.is_static,
            role: self.role.as_deref(),
            external_id: self.external_id.as_deref(),
            session_name: self.session_name.as_deref(),
        }
    }
}

impl fmt::Display for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}
