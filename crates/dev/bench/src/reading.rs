//! A measured value, and a stopwatch that measures how long a condition takes to become true.

use std::thread;
use std::time::{Duration, Instant};

const SHORTEST_PAUSE: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
pub struct Reading {
    pub value: f64,
    /// Whether the wait was given up, so that the true value is larger.
    pub is_cut_off: bool,
}

impl Reading {
    /// Divides a total evenly among `count` operations.
    pub fn each_of(self, count: u32) -> Self {
        Self { value: self.value / f64::from(count), ..self }
    }
}

impl From<f64> for Reading {
    fn from(value: f64) -> Self {
        Self { value, is_cut_off: false }
    }
}

impl From<usize> for Reading {
    fn from(count: usize) -> Self {
        (count as f64).into()
    }
}

impl From<Duration> for Reading {
    fn from(duration: Duration) -> Self {
        duration.as_secs_f64().into()
    }
}

/// The nearest-rank percentile, which is always one of the readings. Panics if there are none.
pub fn percentile(readings: &[Reading], percent: usize) -> Reading {
    let mut sorted = readings.to_vec();
    sorted.sort_by(|one, other| one.value.total_cmp(&other.value));
    sorted[(sorted.len() * percent).div_ceil(100).saturating_sub(1)]
}

/// Measures the time since `start`, and stops waiting at the cut-off.
#[derive(Clone, Copy)]
pub struct Stopwatch {
    start: Instant,
    cut_off: Duration,
}

impl Stopwatch {
    pub fn start(cut_off: Duration) -> Self {
        Self { start: Instant::now(), cut_off }
    }

    pub fn elapsed(self) -> Duration {
        self.start.elapsed()
    }

    /// The pause between polls: 1% of the time so far. That is precise enough, and leaves the CPU to a slow proxy.
    pub fn resolution(self) -> Duration {
        (self.elapsed() / 100).max(SHORTEST_PAUSE)
    }

    /// Polls `is_done`, at least once, and returns the elapsed time when it is first true.
    pub fn until(self, mut is_done: impl FnMut() -> bool) -> Reading {
        while !is_done() {
            if self.elapsed() > self.cut_off {
                return Reading { value: self.cut_off.as_secs_f64(), is_cut_off: true };
            }
            thread::sleep(self.resolution());
        }
        self.elapsed().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_go_by_nearest_rank() {
        let readings: Vec<Reading> = (1..=300).rev().map(|n: usize| n.into()).collect();
        assert_eq!([50, 99, 100].map(|it| percentile(&readings, it).value), [150.0, 297.0, 300.0]);
        assert_eq!(percentile(&readings[..3], 99).value, 300.0);
    }

    #[test]
    fn what_never_happens_is_marked_as_cut_off() {
        assert!(Stopwatch::start(Duration::ZERO).until(|| false).is_cut_off);
        assert!(!Stopwatch::start(Duration::ZERO).until(|| true).is_cut_off);
    }
}
