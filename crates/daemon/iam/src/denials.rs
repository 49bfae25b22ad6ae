//! Reports denied requests: each one in a metric, and at a limited rate in the log and in Events.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use iam_config::short_hash;
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use runtime::events::{Event, Queue};
use serde_json::json;
use tokio::time::Instant;

use crate::pod::Pod;

/// For this long after a report, denials of the same caller for the same reason are only counted.
const REPEAT_INTERVAL: Duration = Duration::from_secs(60);
/// The most reports within [`REPEAT_INTERVAL`], which bounds both memory and the log.
const MAX_RECENT_REPORTS: usize = 4096;

/// Why a request was denied. The variants' names are public: they are metric labels and Event reasons.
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
    /// An agent asked the server about a pod that is not on its node.
    WrongNode,
}

/// Where a denial is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Channel {
    /// For denials that SDKs and monitoring agents meet routinely, and carry on after.
    Log,
    /// For denials that the pod's owner has to fix.
    LogAndEvent,
}

pub struct Reporter {
    events: Queue,
    denials: IntCounterVec,
    /// When each denial was last reported. The string is a pod's UID or an address.
    recent: Mutex<HashMap<(String, Reason, Channel), Instant>>,
}

impl Reporter {
    pub fn new(events: Queue, denials: IntCounterVec) -> Self {
        Self { events, denials, recent: Mutex::default() }
    }

    /// Reports a denial of a caller whose pod is not known.
    pub fn deny_address(&self, address: IpAddr, reason: Reason, cause: &str) {
        if self.count(address.to_string(), reason, Channel::Log) {
            tracing::warn!(req.remote = %address, ?reason, "Refused: {cause}");
        }
    }

    pub fn deny_pod(&self, pod: &Pod, reason: Reason, channel: Channel, cause: &str) {
        if self.count(pod.uid.clone(), reason, channel) {
            tracing::warn!(ns.name = pod.namespace, pod.name = pod.name, ?reason, "Refused: {cause}");
            if channel == Channel::LogAndEvent {
                self.post_event(pod, &format!("{reason:?}"), cause);
            }
        }
    }

    pub fn warn_of_host_network(&self, pod: &Pod) {
        let note = "The pod names a role but is on the host's network, so it bypasses the redirect and gets the \
                    node's own role; drop hostNetwork or the annotation, or see --container-credentials";
        tracing::warn!(ns.name = pod.namespace, pod.name = pod.name, "{note}");
        self.post_event(pod, "RoleIgnored", note);
    }

    /// Counts a denial in the metric, and returns whether it should be reported too.
    fn count(&self, caller: String, reason: Reason, channel: Channel) -> bool {
        self.denials.with_label_values(&[format!("{reason:?}")]).inc();
        let (key, mut recent) = ((caller, reason, channel), self.recent.lock());
        if recent.get(&key).is_some_and(|at| at.elapsed() < REPEAT_INTERVAL) {
            return false;
        }
        recent.retain(|_, at| at.elapsed() < REPEAT_INTERVAL);
        recent.len() < MAX_RECENT_REPORTS && recent.insert(key, Instant::now()).is_none()
    }

    fn post_event(&self, pod: &Pod, reason: &str, note: &str) {
        let Pod { namespace, name, uid, .. } = pod;
        let stem = name[..name.floor_char_boundary(200)].trim_end_matches(['-', '.']);
        // A repeated note gets the same name, so the API server stores only one such Event until it expires.
        let event_name = format!("{stem}.{:08x}", short_hash(&format!("{uid} {note}")));
        let regarding =
            json!({ "apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid });
        let (kind, action) = ("Warning", "AssumeRole");
        self.events.record(Event { namespace, name: event_name, regarding, kind, reason, action, note });
    }
}
