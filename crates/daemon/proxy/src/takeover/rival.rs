//! Decides whether kube-proxy's rules have a running process behind them, by whether they follow changes to
//! Services.

use std::time::{Duration, Instant};

/// A rival that has not followed a change within this time counts as stopped.
const TIMEOUT: Duration = Duration::from_secs(5);
/// The same timeout while another process holds the status ports. It is longer, but still finite, because that
/// process may not be kube-proxy.
const PORT_HOLDER_TIMEOUT: Duration = Duration::from_secs(60);
/// Rules that reappear this soon after a takeover must have a running process behind them.
const RETURN_WINDOW: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Rival {
    /// When the rival will count as stopped, unless it changes its rules first.
    pub deadline: Option<Instant>,
    /// Whether a process is known to run. Otherwise the rules may only have been restored from an old file.
    is_confirmed: bool,
    /// Whether nodegate has changed a route since the rival last changed its rules.
    pub is_behind: bool,
    /// A hash of the rival's rules in iptables-legacy when they were last read, since that back end sends no events.
    pub legacy_fingerprint: Option<u64>,
    last_departure: Option<Instant>,
}

impl Rival {
    pub fn note_arrival(&mut self, now: Instant, holds_ports: bool) {
        self.is_confirmed = holds_ports || self.last_departure.is_some_and(|at| now < at + RETURN_WINDOW);
        self.is_behind = false;
        self.note_write(now);
    }

    pub fn note_write(&mut self, now: Instant) {
        self.is_confirmed |= std::mem::take(&mut self.is_behind);
        self.deadline = (!self.is_confirmed).then_some(now + TIMEOUT);
    }

    /// Records that nodegate changed a route, which starts the time in which the rival must follow.
    pub fn note_change(&mut self, now: Instant, holds_ports: bool) {
        self.is_behind = true;
        self.deadline.get_or_insert(now + if holds_ports { PORT_HOLDER_TIMEOUT } else { TIMEOUT });
    }

    pub fn note_departure(&mut self, now: Instant) {
        *self = Self { last_departure: Some(now), ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_that_nobody_keeps_up_are_given_up_and_ones_that_come_back_are_not() {
        let (mut rival, start) = (Rival::default(), Instant::now());
        rival.note_arrival(start, false);
        assert_eq!(rival.deadline, Some(start + TIMEOUT));
        rival.note_departure(start + TIMEOUT);
        rival.note_arrival(start + TIMEOUT * 2, false);
        assert_eq!(rival.deadline, None);
    }

    #[test]
    fn one_that_has_followed_a_change_has_no_deadline_until_the_next() {
        let (mut rival, start) = (Rival::default(), Instant::now());
        rival.note_arrival(start, false);
        rival.note_change(start, false);
        rival.note_write(start);
        assert_eq!(rival.deadline, None);
        rival.note_change(start, true);
        assert_eq!(rival.deadline, Some(start + PORT_HOLDER_TIMEOUT));
    }
}
