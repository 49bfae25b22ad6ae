//! Whether the proxy is alive, ready and fit for a load balancer's traffic.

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
    /// When the oldest change that is not in the kernel yet becomes overdue.
    deadline: Option<Instant>,
    node_is_eligible: bool,
    /// What the first sync waits for.
    awaited: Vec<&'static str>,
    /// Whether our rules in shared tables are needed and are not in place.
    is_sharing_pending: bool,
}

/// Whether the answer is good, and its body.
pub type Verdict = (bool, serde_json::Value);

impl Health {
    /// Notes that the kernel needs a change, which may take up to `allowance`.
    pub fn note_pending(&self, allowance: Duration) {
        let deadline = &mut self.0.lock().deadline;
        *deadline = deadline.or(Instant::now().checked_add(allowance));
    }

    pub fn note_synced(&self) {
        let mut facts = self.0.lock();
        (facts.last_sync, facts.deadline) = (Some(Timestamp::now()), None);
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

    /// False only while changes cannot be applied. Starting and API outages are no reason for a restart.
    pub fn is_live(&self) -> bool {
        self.0.lock().deadline.is_none_or(|deadline| Instant::now() < deadline)
    }

    /// `/livez`, in kube-proxy's shape.
    pub fn liveness(&self) -> Verdict {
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
    pub fn fitness(&self) -> Verdict {
        let (is_live, mut body) = self.liveness();
        let is_eligible = self.0.lock().node_is_eligible;
        if let Some(fields) = body.as_object_mut() {
            fields.shift_insert(2, "nodeEligible".to_owned(), is_eligible.into());
        }
        (is_live && is_eligible, body)
    }

    /// `/readyz`: whether the rules have been right at least once, and changes still get through.
    pub fn readiness(&self) -> Verdict {
        let is_live = self.is_live();
        let facts = self.0.lock();
        let has_own_tables = is_live && facts.last_sync.is_some();
        let is_ready = has_own_tables && !facts.is_sharing_pending;
        let awaited = match has_own_tables {
            _ if is_ready || !facts.awaited.is_empty() => &facts.awaited[..],
            true => &["the shared tables"],
            false => &["the kernel"],
        };
        (is_ready, json!({ "ready": is_ready, "waitingFor": awaited }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts(health: &Health) -> [bool; 3] {
        [health.liveness().0, health.fitness().0, health.readiness().0]
    }

    #[test]
    fn only_an_overdue_change_fails_every_route() {
        let health = Health::default();
        assert_eq!(verdicts(&health), [true, false, false]);
        health.set_node_eligible(true);
        health.note_synced();
        assert_eq!(verdicts(&health), [true; 3]);
        health.note_pending(Duration::ZERO);
        health.note_pending(Duration::MAX);
        assert_eq!(verdicts(&health), [false; 3]);
        health.note_synced();
        health.set_node_eligible(false);
        assert_eq!(verdicts(&health), [true, false, true]);
    }
}
