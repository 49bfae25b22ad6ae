//! Tells the operator and a pod's owner what was refused and why, without repeating itself.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use runtime::events::Queue;
use serde_json::json;
use tokio::time::Instant;

use crate::callers::Pod;
use crate::metrics::Metrics;

/// For this long, the same reason about the same caller is only counted.
const QUIET: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 4096;

/// Its name is a metric's label and an Event's reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    UnknownCaller,
    AmbiguousCaller,
    UnconfirmedCaller,
    RateLimited,
    InvalidToken,
    HiddenPath,
    NoRole,
    InvalidAnnotation,
    RoleNotAllowed,
    WrongRole,
    AssumeRoleFailed,
}

pub struct Reporter {
    events: Queue,
    metrics: Arc<Metrics>,
    /// When each reason was last told, by pod UID or address, and by whether it was in an Event too.
    told: Mutex<HashMap<(String, Reason, bool), Instant>>,
}

impl Reporter {
    pub fn new(events: Queue, metrics: Arc<Metrics>) -> Self {
        Self { events, metrics, told: Mutex::default() }
    }

    pub fn deny_address(&self, address: IpAddr, reason: Reason, cause: &str) {
        if self.count((address.to_string(), reason, false)) {
            tracing::warn!(req.remote = %address, ?reason, "Refused: {cause}");
        }
    }

    /// A refusal that the pod's owner should hear of.
    pub fn deny_pod(&self, pod: &Pod, reason: Reason, cause: &str) {
        if self.log(pod, reason, cause, true) {
            self.record(pod, &format!("{reason:?}"), cause);
        }
    }

    /// A refusal that SDKs and agents meet in their normal course, and carry on after.
    pub fn deny_pod_quietly(&self, pod: &Pod, reason: Reason, cause: &str) {
        self.log(pod, reason, cause, false);
    }

    fn log(&self, pod: &Pod, reason: Reason, cause: &str, is_event: bool) -> bool {
        let is_news = self.count((pod.uid.clone(), reason, is_event));
        if is_news {
            tracing::warn!(ns.name = pod.namespace, pod.name = pod.name, ?reason, "Refused: {cause}");
        }
        is_news
    }

    pub fn warn_of_host_network(&self, pod: &Pod) {
        let note = "The pod names a role but is on the host's network, so it bypasses the redirect and gets the \
                    node's own role; drop hostNetwork, or the annotation";
        tracing::warn!(ns.name = pod.namespace, pod.name = pod.name, "{note}");
        self.record(pod, "RoleIgnored", note);
    }

    /// Returns whether the denial should be told of too.
    fn count(&self, key: (String, Reason, bool)) -> bool {
        self.metrics.denials.with_label_values(&[format!("{:?}", key.1)]).inc();
        let mut told = self.told.lock();
        if told.get(&key).is_some_and(|at| at.elapsed() < QUIET) {
            return false;
        }
        told.retain(|_, at| at.elapsed() < QUIET);
        told.len() < MAX_REMEMBERED && told.insert(key, Instant::now()).is_none()
    }

    fn record(&self, pod: &Pod, reason: &str, note: &str) {
        let Pod { namespace, name, uid, .. } = pod;
        let stem = name[..name.floor_char_boundary(200)].trim_end_matches(['-', '.']);
        // The same complaint gets the same name, so only one is stored until the API expires it.
        let event_name = format!("{stem}.{:08x}", crate::short_hash(&format!("{uid} {note}")));
        self.events.record(
            json!({ "namespace": namespace, "name": event_name }),
            json!({ "apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid }),
            ["Warning", reason, "AssumeRole", note],
        );
    }
}
