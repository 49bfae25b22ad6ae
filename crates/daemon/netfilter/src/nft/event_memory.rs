//! Notices when the kernel's events about one transaction are about to use up the machine's memory.
//!
//! While anyone is subscribed, the kernel allocates up to 8 KiB for each element that a transaction adds or deletes, and
//! frees none of it before the end. A socket filter comes too late for that. Nothing announces such a transaction, so
//! the memory is polled, and more often the less of it there is.

use std::time::{Duration, Instant};

/// More than the kernel has been seen to allocate for events in a second, in KiB.
const FASTEST_GROWTH: f64 = 8e6;
/// Slower growth than this, in KiB a second, has other causes.
const SLOWEST_GROWTH: f64 = 4e3;
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Two figures of `/proc/meminfo`, in KiB.
#[derive(Clone, Copy)]
struct Reading {
    available: u64,
    /// The kernel's own objects that it cannot reclaim, which include events.
    slab: u64,
}

impl Reading {
    fn take() -> Option<Self> {
        let text = std::fs::read_to_string("/proc/meminfo").ok()?;
        let figure =
            |name| text.lines().find_map(|it| it.strip_prefix(name))?.split_whitespace().next()?.parse().ok();
        Some(Self { available: figure("MemAvailable:")?, slab: figure("SUnreclaim:")? })
    }

    /// Short enough that events cannot take more than half of what is available.
    fn pause(self) -> Duration {
        Duration::from_secs_f64(self.available as f64 / 2.0 / FASTEST_GROWTH)
            .clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }
}

pub struct EventMemory {
    pub next_check: Instant,
    last_check: Instant,
    /// The slab's size without events. It follows a fall at once, and a rise only at [`SLOWEST_GROWTH`].
    usual_slab: u64,
}

impl EventMemory {
    pub fn new() -> Self {
        Self { next_check: Instant::now(), last_check: Instant::now(), usual_slab: u64::MAX }
    }

    /// Whether the kernel has just taken half of the memory that was available. It reads only if a check is due.
    pub fn is_running_out(&mut self) -> bool {
        let now = Instant::now();
        if now < self.next_check {
            return false;
        }
        let (reading, elapsed) = (Reading::take(), now - self.last_check);
        (self.last_check, self.next_check) = (now, now + reading.map_or(LONGEST_PAUSE, Reading::pause));
        reading.is_some_and(|reading| self.note(reading, elapsed))
    }

    fn note(&mut self, Reading { available, slab }: Reading, elapsed: Duration) -> bool {
        let usual = self.usual_slab.saturating_add((SLOWEST_GROWTH * elapsed.as_secs_f64()) as u64).min(slab);
        let is_running_out = slab - usual > available;
        // Start afresh, or growth that stays would count again and again.
        self.usual_slab = if is_running_out { slab } else { usual };
        is_running_out
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdict on each pair of available and slab memory, in MiB, if they are read this many seconds apart.
    fn verdicts<const N: usize>(seconds: u64, readings: [(u64, u64); N]) -> [bool; N] {
        let mut memory = EventMemory::new();
        let readings =
            readings.map(|(available, slab)| Reading { available: available << 10, slab: slab << 10 });
        readings.map(|reading| memory.note(reading, Duration::from_secs(seconds)))
    }

    #[test]
    fn memory_runs_out_once_quick_growth_has_taken_half() {
        let readings = [(1000, 100), (700, 400), (700, 400), (400, 700), (400, 700)];
        assert_eq!(verdicts(1, readings), [false, false, false, true, false]);
        assert_eq!(verdicts(100, readings), [false; 5]);
    }

    #[test]
    fn a_machine_that_programs_have_filled_does_not_count() {
        assert_eq!(verdicts(1, [(1000, 500), (50, 500), (1, 501)]), [false; 3]);
    }

    #[test]
    fn the_less_is_available_the_sooner_it_is_read_again() {
        let pauses =
            [64_000_000, 1_600_000, 0].map(|available| Reading { available, slab: 0 }.pause().as_millis());
        assert_eq!(pauses, [1000, 100, 20]);
        assert!(Reading::take().is_some_and(|it| it.available > 0 && it.slab > 0));
    }
}
