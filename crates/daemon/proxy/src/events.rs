//! The proxy's Events.

use client::Client;
use routing::ServiceName;
use runtime::events::{Event, Queue};
use serde_json::json;

/// Queues Events from any thread.
#[derive(Clone)]
pub struct Recorder {
    node_name: String,
    queue: Queue,
}

impl Recorder {
    pub fn start(client: Client, node_name: &str) -> Self {
        Self { node_name: node_name.to_owned(), queue: Queue::start(client, "kube-proxy", node_name) }
    }

    /// The Event that kube-proxy posts at start.
    pub fn starting(&self) {
        let note = concat!("nodegate ", env!("CARGO_PKG_VERSION"));
        self.about_node("Normal", "Starting", "StartKubeProxy", note);
    }

    pub fn warn_of_node(&self, reason: &str, note: &str) {
        tracing::warn!("{note}");
        self.about_node("Warning", reason, "ProxyServices", note);
    }

    pub fn warn_of_service(&self, service: &ServiceName, uid: &str, reason: &str, note: &str) {
        tracing::warn!("Service {service}: {note}");
        let (namespace, name) = service.parts();
        let regarding = json!({ "apiVersion": "v1", "kind": "Service", "namespace": namespace, "name": name, "uid": uid });
        // Every node posts this Event. Deriving its name from its content makes the API server store only the
        // first.
        let name = format!("{name}.{:016x}", dataplane::stable_hash(format!("{uid} {note}")));
        self.queue.record(Event {
            namespace,
            name,
            regarding,
            kind: "Warning",
            reason,
            action: "ProxyService",
            note,
        });
    }

    fn about_node(&self, kind: &str, reason: &str, action: &str, note: &str) {
        let regarding = json!({ "kind": "Node", "name": self.node_name, "uid": self.node_name });
        let stem = self.node_name.split('.').next().unwrap_or_default();
        let stem = stem[..stem.floor_char_boundary(200)].trim_end_matches('-');
        let name = format!("{stem}.{:x}", jiff::Timestamp::now().as_nanosecond());
        self.queue.record(Event { namespace: "default", name, regarding, kind, reason, action, note });
    }
}
