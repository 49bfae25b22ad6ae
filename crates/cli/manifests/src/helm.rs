//! The settings as values for `charts/nodegate`.

use clap::ValueEnum;
use serde_json::{Value, json};

use crate::json::without_empty;
use crate::{CHECKSUM_ANNOTATION, Settings};

impl Settings {
    /// The values with which the chart makes the same objects. The chart needs each of `arguments` to be a whole flag.
    pub fn helm_values(&self) -> Value {
        let (mut labels, mut annotations) = (self.pod_labels.clone(), self.pod_annotations.clone());
        labels.retain(|key, _| !self.component.labels().contains_key(key));
        annotations.retain(|key, _| {
            ![CHECKSUM_ANNOTATION, iam_config::RESTRICTS_BY_DEFAULT].contains(&key.as_str())
        });
        without_empty(json!({
            "component": self.component.name(),
            "image": self.image,
            "imagePullPolicy": self.image_pull_policy,
            "imagePullSecrets": self.image_pull_secrets,
            "apiServers": self.api_servers,
            "notClusterIP": self.not_cluster_ip,
            "style": self.style.to_possible_value().map(|it| it.get_name().to_owned()),
            "nodeSelector": self.node_selector,
            "tolerations": self.tolerations,
            "affinity": self.affinity,
            "allowUncoveredNodes": self.allow_uncovered_nodes,
            "startupTaint": self.startup_taint,
            "iamServer": self.iam_server.as_ref().map(|nodes| json!({"enabled": true, "nodeSelector": nodes})),
            "bootGuard": self.guards_boot,
            "updateStrategy": Some(&self.update_strategy).filter(|it| **it != Self::new(self.component, "").update_strategy),
            "minReadySeconds": self.min_ready_seconds,
            "priorityClassName": self.priority_class_name,
            "args": self.arguments,
            "env": self.env,
            "envFrom": self.env_from,
            "volumes": self.volumes,
            "volumeMounts": self.volume_mounts,
            "podLabels": labels,
            "podAnnotations": annotations,
            "resources": self.resources,
            "config": self.config,
        }))
    }
}
