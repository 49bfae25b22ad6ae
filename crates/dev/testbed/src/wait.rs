//! Waiting for conditions rather than for time.

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

use crate::guest::scaled;

/// Timeout for anything that must eventually happen. It is generous because only a failing test waits
/// that long, and because the machine may be busy.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

/// Repeats `attempt` until it succeeds. After [`WAIT_TIMEOUT`] it panics with `expectation` and the last
/// error, and the daemons print the ends of their logs as the panic unwinds.
#[track_caller]
pub fn eventually<T, E: Debug>(expectation: &str, attempt: impl FnMut() -> Result<T, E>) -> T {
    eventually_within(WAIT_TIMEOUT, expectation, attempt)
}

/// Waits like [`eventually`] until `observe` returns `expected`.
#[track_caller]
pub fn eventually_eq<T: PartialEq<U> + Debug, U: Debug>(
    expectation: &str,
    expected: U,
    mut observe: impl FnMut() -> T,
) {
    eventually(&format!("{expectation} ({expected:?})"), || match observe() {
        seen if seen == expected => Ok(()),
        seen => Err(seen),
    });
}

/// [`eventually`] with a deadline of the caller's choosing.
#[track_caller]
pub fn eventually_within<T, E: Debug>(
    timeout: Duration,
    expectation: &str,
    mut attempt: impl FnMut() -> Result<T, E>,
) -> T {
    let (start, timeout) = (Instant::now(), scaled(timeout));
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(last) if start.elapsed() > timeout => {
                panic!("timed out after {timeout:?} waiting until {expectation}; last seen: {last:?}")
            }
            // The interval grows, so that a quick condition is noticed early and a slow one costs little CPU.
            Err(_) => thread::sleep((start.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)),
        }
    }
}

const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
