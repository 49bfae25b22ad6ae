//! Kubeconfigs other than kubeadm's.

use serde_json::{Value, json};

/// A kubeconfig in JSON with one context, given the fields of its cluster and of its user.
pub fn kubeconfig(cluster: Value, user: Value) -> String {
    let file = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": user}],
    });
    format!("{file:#}\n")
}
