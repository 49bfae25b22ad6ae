//! The takeover thread's state machine. It does no I/O.

use std::time::Instant;

/// Whose rules are in the shared tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// nodegate's own tables are not complete yet. Any rules of kube-proxy keep serving, and are left alone.
    WaitingForTables,
    /// Whatever kube-proxy has left is to be replaced at this time.
    TakingOver(Instant),
    /// The shared rules are nodegate's, and are repaired when someone changes them.
    Maintaining,
    /// A kube-proxy is running, so its rules are left alone.
    BesideRival,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// The engine has finished its first sync, and no running kube-proxy was seen.
    TablesComplete,
    /// A reloaded configuration has another mode, which needs other shared rules.
    ModeChanged,
    /// A kube-proxy has written its rules, or has rules and holds the status ports.
    RivalSeen,
    /// The rival has released the status ports, or has failed to follow a change.
    RivalStopped,
    /// The shared tables hold no rules of kube-proxy.
    NoRivalRules,
    TakeoverSucceeded,
    /// The takeover is to be retried at this time.
    TakeoverFailed(Instant),
}

impl State {
    /// The state after `event`. An event that is not listed for a state leaves it unchanged.
    pub fn step(self, event: Event, now: Instant) -> Self {
        match (self, event) {
            (Self::WaitingForTables, Event::TablesComplete)
            | (Self::Maintaining | Self::TakingOver(_), Event::ModeChanged)
            | (Self::BesideRival, Event::RivalStopped) => Self::TakingOver(now),
            (Self::WaitingForTables | Self::Maintaining, Event::RivalSeen) => Self::BesideRival,
            (Self::BesideRival, Event::NoRivalRules) | (Self::TakingOver(_), Event::TakeoverSucceeded) => {
                Self::Maintaining
            }
            (Self::TakingOver(_), Event::TakeoverFailed(retry)) => Self::TakingOver(retry),
            (state, _) => state,
        }
    }

    /// When the next attempt at a takeover is due, if one is pending.
    pub fn takeover_time(self) -> Option<Instant> {
        if let Self::TakingOver(due) = self { Some(due) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::Event::*;
    use super::*;

    fn after(events: &[Event], now: Instant) -> State {
        events.iter().fold(State::WaitingForTables, |state, event| state.step(*event, now))
    }

    #[test]
    fn nothing_is_taken_over_before_the_tables_are_complete() {
        let now = Instant::now();
        assert_eq!(after(&[ModeChanged, RivalStopped, NoRivalRules], now), State::WaitingForTables);
        assert_eq!(after(&[TablesComplete], now), State::TakingOver(now));
    }

    #[test]
    fn a_rival_is_left_alone_until_it_stops_even_if_the_mode_changes() {
        let now = Instant::now();
        assert_eq!(after(&[RivalSeen, ModeChanged], now), State::BesideRival);
        assert_eq!(after(&[RivalSeen, RivalStopped], now), State::TakingOver(now));
    }

    #[test]
    fn a_rival_whose_rules_were_removed_needs_no_takeover() {
        assert_eq!(after(&[RivalSeen, NoRivalRules], Instant::now()), State::Maintaining);
    }

    #[test]
    fn a_failed_takeover_is_retried_until_it_succeeds() {
        let now = Instant::now();
        let retry = now + Duration::from_secs(1);
        let failed = after(&[TablesComplete, TakeoverFailed(retry), NoRivalRules], now);
        assert_eq!(failed.takeover_time(), Some(retry));
        assert_eq!(failed.step(TakeoverSucceeded, retry), State::Maintaining);
    }
}
