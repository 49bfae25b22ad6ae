//! What kubeadm keeps in a cluster, as far as it decides whether kube-proxy comes back.

use serde_json::Value;

use crate::json::text;

/// The ConfigMap, in kube-system, that holds kubeadm's configuration.
pub const CONFIG_MAP: &str = "kubeadm-config";
/// Its key for the configuration.
pub const KEY: &str = "ClusterConfiguration";

/// Whether the configuration is too old to have `proxy.disabled`.
pub fn lacks_proxy_switch(config: &Value) -> bool {
    ["v1beta1", "v1beta2", "v1beta3"].iter().any(|version| text(&config["apiVersion"]).ends_with(version))
}

/// Whether the configuration tells kubeadm to leave kube-proxy out.
pub fn disables_proxy(config: &Value) -> bool {
    config["proxy"]["disabled"] == true
}
