//! Delays between retries, and between repeats of a log message.

use std::time::Duration;

use tokio::time::Instant;

/// Exponential backoff. Each delay is shortened at random, so that nodes do not retry together.
pub struct Backoff {
    next: Duration,
    limit: Duration,
}

impl Backoff {
    /// The first delay is at most `first`, and each doubles up to `limit`.
    pub fn new(first: Duration, limit: Duration) -> Self {
        Self { next: first, limit }
    }

    /// The next delay.
    #[allow(clippy::should_implement_trait, reason = "it never ends, so there is no `None`")]
    pub fn next(&mut self) -> Duration {
        let longest = self.next;
        self.next = (self.next * 2).min(self.limit);
        between(longest / 2, longest)
    }
}

/// A random duration in this range.
pub fn between(shortest: Duration, longest: Duration) -> Duration {
    shortest + (longest - shortest).mul_f64(fastrand::f64())
}

/// Suppresses a log message that repeats the previous one, except for once a minute.
#[derive(Default)]
pub struct LogThrottle(Option<(String, Instant)>);

impl LogThrottle {
    pub fn allows(&mut self, message: &str) -> bool {
        let is_repeat =
            self.0.as_ref().is_some_and(|(last, at)| last == message && at.elapsed().as_secs() < 60);
        if !is_repeat {
            self.0 = Some((message.to_owned(), Instant::now()));
        }
        !is_repeat
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_limit_and_differ_between_nodes() {
        let delays = || {
            let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(8));
            [(); 4].map(|()| backoff.next())
        };
        for (delay, longest) in delays().into_iter().zip([2.0, 4.0, 8.0, 8.0]) {
            assert!((longest / 2.0..=longest).contains(&delay.as_secs_f64()), "{delay:?}");
        }
        assert_ne!(delays(), delays());
    }
}
