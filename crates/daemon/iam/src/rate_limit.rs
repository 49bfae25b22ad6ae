//! A rate limiter that uses the generic cell rate algorithm, which behaves like a token bucket.

use std::time::Duration;

use tokio::time::Instant;

/// Allows a steady rate, and bursts. It uses tokio's clock, so tests can pause time.
#[derive(Clone, Debug)]
pub struct RateLimiter {
    interval: Duration,
    /// How far callers may run ahead of the steady rate.
    tolerance: Duration,
    /// When the bucket will be full again.
    full_at: Instant,
}

impl RateLimiter {
    /// A bucket of `burst` tokens that gains one every `interval`. An interval of zero is no limit.
    pub fn new((interval, burst): (Duration, u32)) -> Self {
        Self { interval, tolerance: interval * burst.saturating_sub(1), full_at: Instant::now() }
    }

    /// Takes a token, if one is available now.
    pub fn try_take(&mut self) -> bool {
        self.delay().is_zero() && self.reserve().is_zero()
    }

    /// Takes the next token, and returns how long the caller must wait before using it.
    pub fn reserve(&mut self) -> Duration {
        let delay = self.delay();
        self.full_at = self.full_at.max(Instant::now()) + self.interval;
        delay
    }

    /// Whether the bucket is full, so that the limiter can be dropped and created again with no effect.
    pub fn is_full(&self) -> bool {
        self.full_at <= Instant::now()
    }

    fn delay(&self) -> Duration {
        self.full_at.saturating_duration_since(Instant::now() + self.tolerance)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_followed_by_the_steady_rate_and_idleness_saves_up_only_one_burst() {
        let mut limiter = RateLimiter::new((Duration::from_secs(1), 3));
        for (idle, tokens) in [(0, 3), (0, 0), (2, 2), (100, 3)] {
            tokio::time::advance(Duration::from_secs(idle)).await;
            assert_eq!((0..10).filter(|_| limiter.try_take()).count(), tokens);
        }
        assert_eq!([limiter.reserve(), limiter.reserve()], [1, 2].map(Duration::from_secs));
    }
}
