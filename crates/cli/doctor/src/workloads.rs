//! Whatever runs pods, seen alike.

use ops::json::{items, text};
use serde_json::Value;

use crate::inventory::{Entry, Inventory};

/// The kinds that make pods from a template.
const CONTROLLERS: [&str; 7] =
    ["DaemonSet", "Deployment", "StatefulSet", "CronJob", "Job", "ReplicaSet", "ReplicationController"];

pub struct Workload<'a> {
    pub entry: &'a Entry,
    /// The pod, or the template of its pods.
    pub pod: &'a Value,
    /// The JSON Pointer to that.
    pub pointer: &'static str,
}

impl<'a> Workload<'a> {
    pub fn annotation(&self, key: &str) -> Option<&'a str> {
        self.pod["metadata"]["annotations"][key].as_str()
    }

    pub fn is_on_host_network(&self) -> bool {
        self.pod["spec"]["hostNetwork"] == true
    }

    /// As kubectl takes it, after its namespace.
    pub fn name(&self) -> String {
        let (namespace, kind) = (self.entry.namespace(), self.entry.kind().to_lowercase());
        format!("{namespace}/{kind}/{}", self.entry.name()).trim_start_matches('/').to_owned()
    }
}

/// Each workload once: without what another one made, and without what has finished.
pub fn all<'a>(inventory: &'a Inventory) -> Vec<Workload<'a>> {
    let owners: std::collections::HashSet<_> =
        inventory.entries.iter().map(|entry| (entry.kind(), entry.namespace(), entry.name())).collect();
    let workload = |entry: &'a Entry| {
        let Entry { value, .. } = entry;
        let pointer = match entry.kind() {
            "Pod" => "",
            "CronJob" => "/spec/jobTemplate/spec/template",
            kind if CONTROLLERS.contains(&kind) => "/spec/template",
            _ => return None,
        };
        let is_listed =
            |it: &Value| owners.contains(&(text(&it["kind"]), entry.namespace(), text(&it["name"])));
        let is_made = items(&value["metadata"]["ownerReferences"])
            .iter()
            .any(|it| it["kind"] != "Node" && is_listed(it));
        let has_finished = ["Succeeded", "Failed"].contains(&text(&value["status"]["phase"]))
            || value["status"]["completionTime"].is_string();
        Some(Workload { entry, pod: value.pointer(pointer)?, pointer }).filter(|_| !is_made && !has_finished)
    };
    inventory.entries.iter().filter_map(workload).collect()
}
