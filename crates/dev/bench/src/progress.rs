//! Progress messages on standard error.

use std::fmt::Display;
use std::sync::LazyLock;
use std::time::Instant;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Prints `text` after the minutes and seconds that have passed since the first message.
pub fn progress(text: impl Display) {
    let seconds = START.elapsed().as_secs();
    eprintln!("[{:2}:{:02}] {text}", seconds / 60, seconds % 60);
}
