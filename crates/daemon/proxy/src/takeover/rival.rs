//! Tells a kube-proxy that runs from rules that merely look like one, by when they change.

use std::time::{Duration, Instant};

/// A rival that has not followed a change within this time is taken to have stopped.
const PATIENCE: Duration = Duration::from_secs(5);
/// One that holds our ports gets longer, but not for ever: the holder may be something else.
const PORT_HOLDER_PATIENCE: Duration = Duration::from_secs(60);
/// Rules that come back this soon after we replaced them have a process behind them.
const MEMORY: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Rival {
    /// When it will count as stopped, unless it writes first.
    deadline: Option<Instant>,
    /// Until it has followed a change, its rules may only have been restored from an old file.
    is_proven: bool,
    owes_a_change: bool,
    last_given_up: Option<Instant>,
}

impl Rival {
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn owes_a_change(&self) -> bool {
        self.owes_a_change
    }

    pub fn note_arrival(&mut self, now: Instant, holds_ports: bool) {
        self.is_proven = holds_ports || self.last_given_up.is_some_and(|at| now < at + MEMORY);
        self.owes_a_change = false;
        self.note_write(now);
    }

    pub fn note_write(&mut self, now: Instant) {
        self.is_proven |= std::mem::take(&mut self.owes_a_change);
        self.deadline = (!self.is_proven).then_some(now + PATIENCE);
    }

    /// We changed a route, so it should too.
    pub fn note_change(&mut self, now: Instant, holds_ports: bool) {
        self.owes_a_change = true;
        self.deadline.get_or_insert(now + if holds_ports { PORT_HOLDER_PATIENCE } else { PATIENCE });
    }

    pub fn note_departure(&mut self, now: Instant) {
        *self = Self { last_given_up: Some(now), ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_that_nobody_keeps_up_are_given_up_and_ones_that_come_back_are_not() {
        let (mut rival, start) = (Rival::default(), Instant::now());
        rival.note_arrival(start, false);
        assert_eq!(rival.deadline(), Some(start + PATIENCE));
        rival.note_departure(start + PATIENCE);
        rival.note_arrival(start + PATIENCE * 2, false);
        assert_eq!(rival.deadline(), None);
    }

    #[test]
    fn one_that_has_followed_a_change_has_no_deadline_until_the_next() {
        let (mut rival, start) = (Rival::default(), Instant::now());
        rival.note_arrival(start, false);
        rival.note_change(start, false);
        rival.note_write(start);
        assert_eq!(rival.deadline(), None);
        rival.note_change(start, true);
        assert_eq!(rival.deadline(), Some(start + PORT_HOLDER_PATIENCE));
    }
}
