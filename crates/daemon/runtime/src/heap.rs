//! Gives freed memory back to the kernel.
//!
//! glibc keeps the memory that is freed after a large list or repair, so a daemon's resident memory would otherwise stay
//! at its peak.

#![expect(unsafe_code, reason = "no library wraps these two calls")]

use std::time::Duration;

const TRIM_INTERVAL: Duration = Duration::from_secs(10);

/// Makes all threads allocate from the main arena, because `malloc_trim` does not release the top of any other.
///
/// A fixed `M_TRIM_THRESHOLD` would trim every arena, but each change to a large Service would then map and fault in
/// its buffers again.
pub fn use_one_arena() {
    // SAFETY: the call takes no pointer, and sets one number before the daemon starts any thread.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Releases the heap's free pages.
pub fn trim_heap() {
    // SAFETY: the call takes no pointer, holds the heap's lock, and touches only memory that is free.
    unsafe { libc::malloc_trim(0) };
}

/// Calls [`trim_heap`] at intervals, for ever.
pub async fn trim_periodically() {
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        trim_heap();
    }
}
