//! The latency and the CPU time of changes to EndpointSlices.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use super::measures::{AFTER_WRITE, CHANGE};
use super::turn::{CutOff, Turn};
use crate::comparison::Target;
use crate::reading::{Reading, Stopwatch, percentile};
use crate::unit::Unit;

pub const CHANGES_PER_SECOND: u32 = 50;
/// Under churn, one change in this many is timed.
const TIMED_SHARE: usize = 5;
/// The step from one changed slice to the next. It is a prime, so that the changes reach every slice.
const STRIDE: usize = 7919;

impl Turn<'_> {
    pub fn time_changes(&mut self) -> Result<(), CutOff> {
        // kube-proxy syncs at most once a second. With a shorter pause, the figure would include that wait.
        let pause = Duration::from_millis(if self.proxy_node.contender.is_nodegate() { 20 } else { 1100 });
        let usual = self.workload.shape.slice_len();
        let (mut writes, mut moves, start) = (Vec::new(), Vec::new(), Instant::now());
        for number in 0..self.limits.timed_changes as usize {
            // Every change alters the number of endpoints, even in a slice that an earlier proxy's run left resized.
            let count = match self.workload.slice_len(number * STRIDE % self.workload.len()) {
                present if present != usual => usual,
                _ if number % 2 == 0 || usual == 1 => usual + 1,
                _ => usual - 1,
            };
            thread::sleep(pause);
            let (write, moved) = self.move_traffic(number, count);
            writes.push(write);
            moves.push(moved);
            if moved.is_cut_off || start.elapsed() > self.limits.timing_budget {
                break;
            }
        }
        self.add(CHANGE, Unit::Seconds, percentile(&moves, 50));
        self.add("The same, p99", Unit::Seconds, percentile(&moves, 99));
        self.add_uncompared("The write alone, median", Unit::Seconds, percentile(&writes, 50));
        let lag =
            |(moved, write): (&Reading, &Reading)| Reading { value: moved.value - write.value, ..*moved };
        let lags = Vec::from_iter(moves.iter().zip(&writes).map(lag));
        self.add_with_target(AFTER_WRITE, Unit::Seconds, percentile(&lags, 50), Target::AtMost(0.001));
        self.add_uncompared("Changes timed", Unit::Count, moves.len());
        if moves.iter().any(|moved| moved.is_cut_off) { Err(CutOff) } else { Ok(()) }
    }

    /// Returns the rate at which the API server took the changes, and the proxy's CPU time for them all.
    pub fn count_cpu_under_churn(&mut self) -> (f64, Reading) {
        let (changes, before, start) = (self.limits.churn as usize, self.cpu_time(), Instant::now());
        for number in 1..changes {
            self.workload.replace_one(number * STRIDE % self.workload.len()).write(self.api);
            keep_pace(start, number);
        }
        let rate = (changes - 1) as f64 / start.elapsed().as_secs_f64();
        // Changes arrive in order, so once the last shows in traffic the work is done.
        let (_, moved) = self.move_traffic(changes, self.workload.shape.slice_len());
        (rate, Reading { is_cut_off: moved.is_cut_off, ..self.cpu_time().saturating_sub(before).into() })
    }

    /// Times changes amid a stream of others. Each timed change goes to an even-numbered slice of its own, and the
    /// others go to odd-numbered slices, so that no change overwrites one that is being timed.
    pub fn time_changes_under_churn(&mut self) -> Result<(), CutOff> {
        let pairs = self.workload.len() / 2;
        let changes = (self.limits.churn as usize).min(pairs * TIMED_SHARE);
        let (client, (timed, awaited)) = (&self.proxy_node.client, mpsc::channel());
        let moves: Vec<_> = thread::scope(|scope| {
            let time = |(stopwatch, expectation)| client.time_until(stopwatch, &[expectation]);
            let watcher = scope.spawn(move || awaited.into_iter().map(time).collect());
            let start = Instant::now();
            for number in 0..changes {
                if number % TIMED_SHARE == 0 {
                    let slice = number / TIMED_SHARE * 2;
                    let change = self.workload.replace_all(slice, self.workload.shape.slice_len());
                    let stopwatch = Stopwatch::start(self.cut_off);
                    change.write(self.api);
                    timed.send((stopwatch, self.workload.expectation(slice))).expect("the client runs");
                } else {
                    self.workload.replace_one(number * STRIDE % pairs * 2 + 1).write(self.api);
                }
                keep_pace(start, number + 1);
            }
            drop(timed);
            watcher.join().expect("the client does not panic")
        });
        if moves.is_empty() {
            return Ok(());
        }
        self.require("Slice write begun until traffic moves under that churn, p99", percentile(&moves, 99))
    }

    /// Gives a slice `count` new endpoints. Returns the time until the API server answers the write, and the time
    /// until traffic reaches a new endpoint.
    pub fn move_traffic(&mut self, number: usize, count: usize) -> (Reading, Reading) {
        let slice = number * STRIDE % self.workload.len();
        let (change, expectation) =
            (self.workload.replace_all(slice, count), self.workload.expectation(slice));
        let stopwatch = Stopwatch::start(self.cut_off);
        change.write(self.api);
        (stopwatch.elapsed().into(), self.proxy_node.client.time_until(stopwatch, &[expectation]))
    }
}

fn keep_pace(start: Instant, changes_made: usize) {
    let due = Duration::from_secs(changes_made as u64) / CHANGES_PER_SECOND;
    thread::sleep(due.saturating_sub(start.elapsed()));
}
