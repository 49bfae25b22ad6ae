//! When the engine may sync next. It reads no clock.

use std::time::{Duration, Instant};

use super::state::State;

/// The minimum pause between repairs, so that a program which keeps changing the tables cannot cost a whole core.
pub const REPAIR_GAP: Duration = Duration::from_millis(100);
/// The base of the exponential back-off after repeated failures.
const RETRY_BASE: Duration = Duration::from_millis(50);

pub struct Schedule {
    /// The earliest time for a partial sync.
    pub partial: Instant,
    /// The earliest time for a full sync.
    pub full: Instant,
    /// The earliest time for a sync that only checks suspects.
    pub repair: Instant,
    /// When a full sync retries the Services that were set aside, if there are any.
    pub retry: Option<Instant>,
}

impl Schedule {
    /// When the next sync is due. `None` if there is nothing to do.
    pub fn next_sync(&self, state: &State, has_changes: bool) -> Option<Instant> {
        let partial = (state.allows_partial_sync() && has_changes).then_some(self.partial);
        let full = if state.needs_full_sync() { Some(self.full) } else { self.retry };
        partial.into_iter().chain(full).min()
    }

    /// Whether a sync that starts now is a full one.
    pub fn is_full_due(&self, state: &State, now: Instant) -> bool {
        state.needs_full_sync() && self.full <= now || self.retry.is_some_and(|due| due <= now)
    }
}

/// The pause after a full sync that took this long.
pub fn pause_after_full_sync(duration: Duration) -> Duration {
    duration.clamp(REPAIR_GAP, Duration::from_secs(1))
}

/// The pause after this many failures in a row.
pub fn back_off(failures: u32, sync_period: Duration) -> Duration {
    RETRY_BASE.saturating_mul(1 << failures.min(20)).min(sync_period)
}

#[cfg(test)]
mod tests {
    use super::super::state::tests::{after, drift, failed, succeeded};
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn schedule() -> Schedule {
        let now = Instant::now();
        Schedule { partial: now, full: now + SECOND, repair: now, retry: None }
    }

    #[test]
    fn a_synced_engine_without_changes_has_no_timer() {
        assert_eq!(schedule().next_sync(&after([succeeded()]), false), None);
    }

    #[test]
    fn a_change_does_not_wait_for_a_pending_repair() {
        let (schedule, state) = (schedule(), after([succeeded(), drift("nft")]));
        assert_eq!(schedule.next_sync(&state, true), Some(schedule.partial));
        assert_eq!(
            [schedule.partial, schedule.full].map(|now| schedule.is_full_due(&state, now)),
            [false, true]
        );
    }

    #[test]
    fn after_a_failure_a_change_waits_for_the_full_sync() {
        let schedule = schedule();
        assert_eq!(schedule.next_sync(&after([succeeded(), failed()]), true), Some(schedule.full));
    }

    #[test]
    fn services_that_were_set_aside_are_retried_by_a_full_sync() {
        let (due, state) = (Instant::now() + 30 * SECOND, after([succeeded()]));
        let schedule = Schedule { retry: Some(due), ..schedule() };
        assert_eq!(schedule.next_sync(&state, false), Some(due));
        assert!(schedule.is_full_due(&state, due));
    }

    #[test]
    fn the_back_off_doubles_up_to_the_sync_period() {
        let pauses = [2, 3, u32::MAX].map(|failures| back_off(failures, 30 * SECOND).as_millis());
        assert_eq!(pauses, [200, 400, 30_000]);
    }
}
