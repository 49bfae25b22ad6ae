//! The parts of kubeadm's ClusterConfiguration that concern a proxy.

use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};

use crate::{KUBE_SYSTEM, ObjectRef};

/// The key of the configuration in [`config_map`].
pub const KEY: &str = "ClusterConfiguration";

/// The ConfigMap in which kubeadm keeps its configuration.
pub fn config_map() -> ObjectRef {
    ObjectRef::of::<ConfigMap>(KUBE_SYSTEM, "kubeadm-config")
}

/// kubeadm's ClusterConfiguration.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterConfiguration {
    api_version: String,
    /// `HOST` or `HOST:PORT` of the API servers' load balancer. It may be empty.
    pub control_plane_endpoint: String,
    /// The settings of the kube-proxy add-on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Proxy>,
}

/// The settings of the kube-proxy add-on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Proxy {
    /// Whether kubeadm leaves kube-proxy out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disabled: Option<bool>,
}

impl ClusterConfiguration {
    /// Reads the text under [`KEY`].
    pub fn parse(text: &str) -> Result<Self, yaml::Error> {
        Ok(yaml::documents(text.as_bytes(), "kubeadm's ClusterConfiguration")?
            .into_iter()
            .next()
            .unwrap_or_default())
    }

    /// Whether its version is too old to have `proxy.disabled`, which came with Kubernetes 1.31.
    pub fn lacks_proxy_switch(&self) -> bool {
        ["v1beta1", "v1beta2", "v1beta3"].iter().any(|version| self.api_version.ends_with(version))
    }

    /// Whether it tells kubeadm to leave kube-proxy out.
    pub fn disables_proxy(&self) -> bool {
        self.proxy.as_ref().is_some_and(|proxy| proxy.disabled == Some(true))
    }
}
