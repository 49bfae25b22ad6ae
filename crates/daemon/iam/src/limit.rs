//! Limits on how often something happens.

use std::time::Duration;

use tokio::time::Instant;

/// A steady rate, with room for a burst.
#[derive(Clone, Debug)]
pub struct Allowance {
    spacing: Duration,
    /// How far ahead of the steady rate the turns may run.
    credit: Duration,
    /// When all the turns taken so far would be over at that rate.
    repaid_at: Instant,
}

impl Allowance {
    /// One turn every `spacing`, and `burst` at once. A spacing of zero is no limit.
    pub fn new(spacing: Duration, burst: u32) -> Self {
        Self { spacing, credit: spacing * burst.saturating_sub(1), repaid_at: Instant::now() }
    }

    /// Takes a turn, if one is due.
    pub fn try_take(&mut self) -> bool {
        let is_due = self.delay().is_zero();
        if is_due {
            self.reserve();
        }
        is_due
    }

    /// Takes the next turn, and returns the time until it is due.
    pub fn reserve(&mut self) -> Duration {
        let delay = self.delay();
        self.repaid_at = self.repaid_at.max(Instant::now()) + self.spacing;
        delay
    }

    /// Whether it is as good as new, so that nothing is lost by forgetting it.
    pub fn is_unused(&self) -> bool {
        self.repaid_at <= Instant::now()
    }

    fn delay(&self) -> Duration {
        self.repaid_at.saturating_duration_since(Instant::now() + self.credit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_followed_by_the_steady_rate_and_idleness_saves_up_only_one_burst() {
        let mut allowance = Allowance::new(Duration::from_secs(1), 3);
        for (idle, turns) in [(0, 3), (0, 0), (2, 2), (100, 3)] {
            tokio::time::advance(Duration::from_secs(idle)).await;
            assert_eq!((0..10).filter(|_| allowance.try_take()).count(), turns);
        }
        assert_eq!([allowance.reserve(), allowance.reserve()], [1, 2].map(Duration::from_secs));
    }
}
