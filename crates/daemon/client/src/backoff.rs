//! Spacing of retries, and of the complaints about them.

use std::time::Duration;

use tokio::time::Instant;

/// Delays that double up to a limit, each shortened at random so that nodes drift apart.
pub struct Backoff {
    next: Duration,
    limit: Duration,
}

impl Backoff {
    /// Starts at about `first`.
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

/// Lets a message through when it is new, and again each minute while it stays the same.
#[derive(Default)]
pub struct Repeats(Option<(String, Instant)>);

impl Repeats {
    pub fn is_due(&mut self, message: &str) -> bool {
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
