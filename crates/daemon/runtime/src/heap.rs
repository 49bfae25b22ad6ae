//! Gives freed memory back to the kernel.
//!
//! glibc keeps what a list or a repair has freed, so a daemon would otherwise stay as large as its worst moment.

#![expect(unsafe_code, reason = "no library wraps these two calls")]

use std::time::Duration;

const TRIM_INTERVAL: Duration = Duration::from_secs(10);

/// Makes all threads share the main heap, since trimming does not reach the free end of any other.
///
/// A fixed `M_TRIM_THRESHOLD` would, but then each change to a large Service maps and faults in its buffers afresh.
pub fn share_between_threads() {
    // SAFETY: it takes no pointer, and sets one number before the daemon starts any thread.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Releases the heap's free pages.
pub fn trim_heap() {
    // SAFETY: it takes no pointer, holds the heap's lock, and touches only memory that is free.
    unsafe { libc::malloc_trim(0) };
}

/// Likewise, for ever.
pub async fn keep_trimming() {
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        trim_heap();
    }
}
