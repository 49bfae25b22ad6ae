//! Posts Kubernetes Events in the background, at a limited rate.

use std::time::Duration;

use client::Client;
use serde_json::{Value, json};
use tokio::sync::mpsc;

/// Events are dropped while the queue is full. Callers also log them, so nothing is lost.
const QUEUE_LEN: usize = 256;
const POST_INTERVAL: Duration = Duration::from_millis(200);
const ATTEMPTS: u32 = 5;
/// The API server's limits on `note` and `reportingInstance`, in bytes.
const MAX_NOTE_LEN: usize = 1024;
const MAX_INSTANCE_LEN: usize = 128;

/// An Event to post. The server stores only the first of several with one name.
#[allow(missing_docs, reason = "the fields are those of events.k8s.io")]
pub struct Event<'a> {
    pub namespace: &'a str,
    pub name: String,
    /// A reference to the object that the Event is about.
    pub regarding: Value,
    /// `Normal` or `Warning`.
    pub kind: &'a str,
    pub reason: &'a str,
    pub action: &'a str,
    pub note: &'a str,
}

/// Queues Events from any thread.
#[derive(Clone)]
pub struct Queue {
    controller: &'static str,
    instance: String,
    /// Each Event with its namespace.
    waiting: mpsc::Sender<(String, Value)>,
}

impl Queue {
    /// Starts the task that posts Events, with `controller` as their `reportingController`.
    pub fn start(client: Client, controller: &'static str, node_name: &str) -> Self {
        let (waiting, to_post) = mpsc::channel(QUEUE_LEN);
        tokio::spawn(post_all(client, to_post));
        Self { controller, instance: format!("{controller}-{node_name}"), waiting }
    }

    /// Queues an Event. It never blocks.
    pub fn record(&self, Event { namespace, name, regarding, kind, reason, action, note }: Event<'_>) {
        let instance = &self.instance;
        let event = json!({
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": {"namespace": namespace, "name": name},
            "eventTime": format!("{:.6}", jiff::Timestamp::now()),
            "reportingController": self.controller,
            "reportingInstance": instance[..instance.floor_char_boundary(MAX_INSTANCE_LEN)],
            "regarding": regarding,
            "type": kind,
            "reason": reason,
            "action": action,
            "note": note[..note.floor_char_boundary(MAX_NOTE_LEN)],
        });
        let _ = self.waiting.try_send((namespace.to_owned(), event));
    }
}

async fn post_all(client: Client, mut waiting: mpsc::Receiver<(String, Value)>) {
    let mut has_warned = false;
    while let Some((namespace, event)) = waiting.recv().await {
        let path = format!("/apis/events.k8s.io/v1/namespaces/{namespace}/events");
        for attempt in 0..ATTEMPTS {
            let Err(failure) = client.post(&path, &event).await else { break };
            tracing::debug!("An Event was not stored: {failure}");
            if !has_warned && failure.code() == Some(403) && !failure.has_cause("NamespaceTerminating") {
                has_warned = true;
                tracing::warn!(
                    "Going on without Events; to have them, grant create on events.events.k8s.io: {failure}"
                );
            }
            // Client errors are final, apart from 401 and 429.
            if matches!(failure.code(), Some(400 | 402..=428)) {
                break;
            }
            tokio::time::sleep(Duration::from_secs(1 << attempt).max(failure.retry_after())).await;
        }
        tokio::time::sleep(POST_INTERVAL).await;
    }
}
