//! Posts Kubernetes Events in the background, at a limited rate.

use std::time::Duration;

use client::Client;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

/// Events are dropped while the queue is full. Callers also log them, so nothing is lost.
const QUEUE_LEN: usize = 256;
const POST_INTERVAL: Duration = Duration::from_millis(200);
const ATTEMPTS: u32 = 5;
/// The API server's limits on `note` and `reportingInstance`, in bytes.
const MAX_NOTE_LEN: usize = 1024;
const MAX_INSTANCE_LEN: usize = 128;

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

    /// Queues an Event about the object `regarding`. `kind` is `Normal` or `Warning`. It never blocks.
    pub fn record(&self, metadata: Value, regarding: Value, [kind, reason, action, note]: [&str; 4]) {
        let instance = &self.instance;
        let namespace = api::ObjectMeta::deserialize(&metadata).unwrap_or_default().namespace;
        let event = json!({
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
        });
        let _ = self.waiting.try_send((namespace, event));
    }
}

async fn post_all(client: Client, mut waiting: mpsc::Receiver<(String, Value)>) {
    let mut has_warned = false;
    while let Some((namespace, event)) = waiting.recv().await {
        let path = format!("/apis/events.k8s.io/v1/namespaces/{namespace}/events");
        for attempt in 0..ATTEMPTS {
            let Err(failure) = client.post(&path, &event).await else { break };
            tracing::debug!("An Event was not stored: {failure}");
            if !has_warned && failure.code() == Some(403) && !may_create_events(&client, &namespace).await {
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

/// Asks the authorizer, because a 403 can also mean that the namespace is being deleted. No answer counts as no.
async fn may_create_events(client: &Client, namespace: &str) -> bool {
    #[derive(Deserialize)]
    struct Review {
        status: ReviewStatus,
    }
    #[derive(Deserialize)]
    struct ReviewStatus {
        allowed: bool,
    }
    let request =
        json!({"namespace": namespace, "verb": "create", "group": "events.k8s.io", "resource": "events"});
    let review = json!({"spec": {"resourceAttributes": request}});
    let response = client.post("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", &review).await;
    response.is_ok_and(|body| Review::deserialize(body).is_ok_and(|review| review.status.allowed))
}
