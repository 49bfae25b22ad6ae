//! Whether the proxy's file descriptors and memory grow.

use std::fs;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use testbed::eventually;

/// The growth that is put down to the allocator, and not to a leak.
const SLACK_KIB: u64 = 512;

fn descriptors(pid: u32) -> Vec<PathBuf> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).expect("list the proxy's descriptors").flatten();
    entries.filter_map(|entry| fs::read_link(entry.path()).ok()).collect()
}

/// The least of several counts, which leaves out short-lived descriptors.
pub fn idle_descriptors(pid: u32) -> usize {
    let count = |_| {
        thread::sleep(Duration::from_millis(20));
        descriptors(pid).len()
    };
    (0..10).map(count).min().expect("there are counts")
}

/// The same Services must exist as when `idle` was counted, since some have a health check port.
pub fn assert_descriptors_return_to(idle: usize, pid: u32) {
    let now = eventually(&format!("the proxy is back at {idle} descriptors"), || match descriptors(pid) {
        open if open.len() <= idle => Ok(open.len()),
        open => Err(open),
    });
    println!("Descriptors: {idle} at the start, {now} at the end");
}

/// Resident memory apart from the binary's own pages, which come and go with the machine's cache. `None` once the
/// process has ended.
pub fn anonymous_kib(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse().ok())
}

/// Takes a sample of one process for each second. Its first quarter is for warming up.
///
/// Memory rises by a megabyte or two between the proxy's releases of free pages, which are 10 s apart. A leak raises
/// the lowest points.
pub fn assert_memory_is_level(samples: &[u64]) {
    assert!(samples.len() >= 160, "the machine was too slow for memory to be checked; soak for longer");
    let [first, early, third, late] = [0, 1, 2, 3].map(|quarter| {
        let part = &samples[samples.len() * quarter / 4..samples.len() * (quarter + 1) / 4];
        *part.iter().min().expect("there are samples")
    });
    println!(
        "Anonymous memory, lowest in each quarter of the last process's life: {first}, {early}, {third}, {late} KiB"
    );
    assert!(late <= early + SLACK_KIB, "memory grows; in KiB each second: {samples:?}");
}
