//! Where lines go: straight to standard error, or through a queue so that a stalled reader stalls no daemon.

use std::io::Write;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// Lines are dropped while this many bytes are waiting.
const MAX_QUEUED: usize = 1 << 20;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { is_in_use: false, waiting: Vec::new(), is_writing: false, dropped: 0 });
static QUEUE_CHANGED: Condvar = Condvar::new();

struct Queue {
    is_in_use: bool,
    waiting: Vec<u8>,
    /// Whether lines have left `waiting` and are not written yet.
    is_writing: bool,
    dropped: u64,
}

/// Takes one whole line in each write.
pub(crate) struct Output;

impl Write for Output {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        let mut queue = QUEUE.lock();
        if !queue.is_in_use {
            std::io::stderr().write_all(line)?;
        } else if queue.waiting.len() >= MAX_QUEUED {
            queue.dropped += 1;
        } else {
            queue.waiting.extend_from_slice(line);
            QUEUE_CHANGED.notify_all();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// From now on a thread writes the lines, so logging never blocks. Call this once, and [`flush`] before exiting.
pub fn write_in_background() -> std::io::Result<()> {
    std::thread::Builder::new().name("log".to_owned()).spawn(write_queued_lines)?;
    QUEUE.lock().is_in_use = true;
    Ok(())
}

/// Waits until the queued lines are written, but not for a reader that has stalled.
pub fn flush() {
    let is_busy = |queue: &mut Queue| queue.is_writing || !queue.waiting.is_empty();
    QUEUE_CHANGED.wait_while_for(&mut QUEUE.lock(), is_busy, FLUSH_TIMEOUT);
}

/// How many lines were dropped because standard error was not being read.
pub fn dropped_lines() -> u64 {
    QUEUE.lock().dropped
}

fn write_queued_lines() {
    let mut reported = 0;
    loop {
        let mut queue = QUEUE.lock();
        queue.is_writing = false;
        QUEUE_CHANGED.notify_all();
        QUEUE_CHANGED.wait_while(&mut queue, |queue| queue.waiting.is_empty());
        queue.is_writing = true;
        let (lines, dropped) = (std::mem::take(&mut queue.waiting), queue.dropped);
        drop(queue);
        if dropped > reported {
            tracing::warn!(count = dropped - reported, "Dropped log lines, since they were not read in time");
            reported = dropped;
        }
        let _ = std::io::stderr().write_all(&lines);
    }
}
