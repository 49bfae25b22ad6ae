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

/// Resident memory apart from the binary's own pages, which come and go with the machine's cache.
pub fn anonymous_kib(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("read the proxy's status");
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
    line.and_then(|it| it.trim().strip_suffix(" kB")?.parse().ok()).expect("Linux reports RssAnon")
}

/// Takes evenly spaced samples of one process. Its first quarter is for warming up.
pub fn assert_memory_is_level(samples: &[u64]) {
    assert!(samples.len() >= 8, "the machine was too slow for memory to be checked; soak for longer");
    let [first, early, third, late] = [0, 1, 2, 3].map(|quarter| {
        let mut part = samples[samples.len() * quarter / 4..samples.len() * (quarter + 1) / 4].to_vec();
        part.sort_unstable();
        part[part.len() / 2]
    });
    println!(
        "Anonymous memory, median of each quarter of the last process's life: {first}, {early}, {third}, {late} KiB"
    );
    assert!(late <= early + SLACK_KIB, "memory grows; in KiB after each step: {samples:?}");
}
