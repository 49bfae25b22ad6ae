//! Reports to the cluster as Events, at a bounded rate.

use std::time::Duration;

use client::Client;
use serde_json::json;
use tokio::sync::mpsc;

/// More than this many waiting are dropped. Each is in the log too.
const QUEUE_LEN: usize = 256;
const SPACING: Duration = Duration::from_millis(200);
const ATTEMPTS: u32 = 5;
/// The API's limits, in bytes.
const MAX_NOTE_LEN: usize = 1024;
const MAX_INSTANCE_LEN: usize = 128;

/// Queues Events from any thread.
#[derive(Clone)]
pub struct Queue {
    controller: &'static str,
    instance: String,
    waiting: mpsc::Sender<serde_json::Value>,
}

impl Queue {
    /// Starts posting in the name of `controller` on this node.
    pub fn start(client: Client, controller: &'static str, node_name: &str) -> Self {
        let (waiting, to_post) = mpsc::channel(QUEUE_LEN);
        tokio::spawn(post_all(client, to_post));
        Self { controller, instance: format!("{controller}-{node_name}"), waiting }
    }

    /// Queues an Event about the object `regarding`. It never waits.
    pub fn record(
        &self,
        metadata: serde_json::Value,
        regarding: serde_json::Value,
        [kind, reason, action, note]: [&str; 4],
    ) {
        let instance = &self.instance;
        let _ = self.waiting.try_send(json!({
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": metadata,
            "eventTime": format!("{:.6}", jiff::Timestamp::now()),
            "reportingController": self.controller,
            "reportingInstance": instance[..instance.floor_char_boundary(MAX_INSTANCE_LEN)],
            "regarding": regarding,
            "type": kind,
            "reason": reason,
            "action": action,
            "note": note[..note.floor_char_boundary(MAX_NOTE_LEN)],
        }));
    }
}

async fn post_all(client: Client, mut waiting: mpsc::Receiver<serde_json::Value>) {
    let mut has_warned = false;
    while let Some(event) = waiting.recv().await {
        let namespace = event["metadata"]["namespace"].as_str().unwrap_or_default();
        let path = format!("/apis/events.k8s.io/v1/namespaces/{namespace}/events");
        for attempt in 0..ATTEMPTS {
            let Err(failure) = client.post(&path, &event).await else { break };
            tracing::debug!("An Event was not stored: {failure}");
            // A namespace that is being deleted also answers 403, in other words.
            let is_denied = failure.code() == Some(403) && failure.to_string().contains("cannot create");
            if is_denied && !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(
                    "Going on without Events; to have them, grant create on events.events.k8s.io: {failure}"
                );
            }
            if matches!(failure.code(), Some(400 | 402..=428)) {
                break;
            }
            tokio::time::sleep(Duration::from_secs(1 << attempt).max(failure.retry_after())).await;
        }
        tokio::time::sleep(SPACING).await;
    }
}
