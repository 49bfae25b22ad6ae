//! The state behind `/livez`, `/healthz` and `/readyz`.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::json;

/// The facts that the health routes report.
#[derive(Default)]
pub struct Health(Mutex<Facts>);

#[derive(Default)]
struct Facts {
    last_sync: Option<Timestamp>,
    /// Since when the engine has had a change that is not in the kernel yet.
    pending_since: Option<Instant>,
    /// How many messages wait for the engine, and since when it has taken none of them.
    backlog: Option<(usize, Instant)>,
    /// How long a change may take.
    timeout: Duration,
    node_is_eligible: bool,
    /// The first lists that have not arrived yet.
    awaited: Vec<&'static str>,
    /// Whether the shared rules are needed and not in place.
    is_sharing_pending: bool,
}

/// Whether a health route answers 200, and its body.
pub type Answer = (bool, serde_json::Value);

impl Health {
    /// Sets how long a change may take before the proxy stops being live.
    pub fn set_timeout(&self, timeout: Duration) {
        self.0.lock().timeout = timeout;
    }

    pub fn note_input_sent(&self) {
        self.0.lock().backlog.get_or_insert_with(|| (0, Instant::now())).0 += 1;
    }

    pub fn note_input_taken(&self) {
        let backlog = &mut self.0.lock().backlog;
        *backlog = backlog.filter(|(count, _)| *count > 1).map(|(count, _)| (count - 1, Instant::now()));
    }

    /// Records that a sync is needed.
    pub fn note_pending(&self) {
        self.0.lock().pending_since.get_or_insert_with(Instant::now);
    }

    pub fn note_synced(&self) {
        let mut facts = self.0.lock();
        (facts.last_sync, facts.pending_since) = (Some(Timestamp::now()), None);
    }

    pub fn set_awaited(&self, awaited: Vec<&'static str>) {
        self.0.lock().awaited = awaited;
    }

    pub fn set_sharing_pending(&self, is_pending: bool) {
        self.0.lock().is_sharing_pending = is_pending;
    }

    pub fn set_node_eligible(&self, is_eligible: bool) {
        self.0.lock().node_is_eligible = is_eligible;
    }

    /// False only while a change is overdue. Start-up and API outages do not count, since a restart would not help.
    pub fn is_live(&self) -> bool {
        let facts = self.0.lock();
        let stuck_since = facts.backlog.map(|(_, since)| since).filter(|_| facts.last_sync.is_some());
        stuck_since.into_iter().chain(facts.pending_since).all(|since| since.elapsed() < facts.timeout)
    }

    /// `/livez`, in kube-proxy's shape.
    pub fn livez(&self) -> Answer {
        let (is_live, now) = (self.is_live(), Timestamp::now());
        let last_sync =
            self.0.lock().last_sync.map_or("0001-01-01T00:00:00Z".to_owned(), |time| time.to_string());
        let family = json!({ "lastUpdated": last_sync, "healthy": is_live });
        let body = json!({
            "lastUpdated": if is_live { now.to_string() } else { last_sync },
            "currentTime": now.to_string(),
            "healthy": is_live,
            "status": { "IPv4": family, "IPv6": family },
        });
        (is_live, body)
    }

    /// `/healthz`: whether load balancers should use this node.
    pub fn healthz(&self) -> Answer {
        let (is_live, mut body) = self.livez();
        let is_eligible = self.0.lock().node_is_eligible;
        if let Some(fields) = body.as_object_mut() {
            fields.shift_insert(2, "nodeEligible".to_owned(), is_eligible.into());
        }
        (is_live && is_eligible, body)
    }

    /// `/readyz`: whether a sync has succeeded, the shared rules are in place, and no change is overdue.
    pub fn readyz(&self) -> Answer {
        let waiting_for = self.waiting_for();
        (waiting_for.is_empty(), json!({ "ready": waiting_for.is_empty(), "waitingFor": waiting_for }))
    }

    /// What keeps the proxy from being ready. Empty if it is ready.
    pub fn waiting_for(&self) -> Vec<&'static str> {
        let is_live = self.is_live();
        let facts = self.0.lock();
        if !facts.awaited.is_empty() {
            facts.awaited.clone()
        } else if !is_live || facts.last_sync.is_none() {
            vec!["the kernel"]
        } else {
            Vec::from_iter(facts.is_sharing_pending.then_some("the shared tables"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answers(health: &Health) -> [bool; 3] {
        [health.livez().0, health.healthz().0, health.readyz().0]
    }

    #[test]
    fn only_an_overdue_change_fails_every_route() {
        let health = Health::default();
        assert_eq!(answers(&health), [true, false, false]);
        health.set_node_eligible(true);
        health.note_synced();
        assert_eq!(answers(&health), [true; 3]);
        health.set_timeout(Duration::MAX);
        health.note_pending();
        assert_eq!(answers(&health), [true; 3]);
        health.set_timeout(Duration::ZERO);
        assert_eq!(answers(&health), [false; 3]);
        health.note_synced();
        health.set_node_eligible(false);
        assert_eq!(answers(&health), [true, false, true]);
    }

    #[test]
    fn an_engine_that_takes_no_messages_is_not_live_although_it_reports_nothing() {
        let health = Health::default();
        health.note_input_sent();
        assert!(health.is_live(), "start-up does not count");
        health.note_synced();
        assert!(!health.is_live());
        health.note_input_taken();
        assert!(health.is_live());
    }
}
