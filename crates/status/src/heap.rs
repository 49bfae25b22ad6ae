//! Gives freed memory back to the kernel.
//!
//! glibc keeps what a list or a repair has freed, so a daemon would otherwise stay as large as its worst moment.

#![expect(unsafe_code, reason = "no library wraps these two calls")]

use std::time::Duration;

const TRIM_INTERVAL: Duration = Duration::from_secs(10);
/// How much may lie free at the end of a thread's heap. It is glibc's own first value.
const SPARE_BYTES: libc::c_int = 128 << 10;

/// Stops glibc from raising that limit after each large block, since trimming does not reach those ends. Its limit for
/// mapping a block on its own then stays at 128 KiB too.
pub fn limit_spare_room() {
    // SAFETY: it takes no pointer, and sets one number before the daemon starts any thread.
    unsafe { libc::mallopt(libc::M_TRIM_THRESHOLD, SPARE_BYTES) };
}

/// Releases the free pages between blocks, for ever.
pub async fn keep_trimming() {
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        // SAFETY: it takes no pointer, locks each heap in turn, and touches only memory that is free.
        unsafe { libc::malloc_trim(0) };
    }
}
