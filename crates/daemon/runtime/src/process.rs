//! The standard `process_*` figures.

use rustix::process::{Resource, getrlimit};

/// The name, type, description and value of each figure that can be read.
pub fn figures() -> impl Iterator<Item = (&'static str, &'static str, &'static str, f64)> {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let (stat, machine, network) =
        (read("/proc/self/stat"), read("/proc/stat"), read("/proc/self/net/netstat"));
    // Fields are numbered as in proc(5). The second is the program's name, which may hold anything.
    let field =
        |number: usize| stat.rsplit_once(')')?.1.split_whitespace().nth(number - 3)?.parse::<f64>().ok();
    let seconds = |number| Some(field(number)? / rustix::param::clock_ticks_per_second() as f64);
    let boot = machine.lines().find_map(|line| line.strip_prefix("btime ")?.parse::<f64>().ok());
    let limit = |resource| Some(getrlimit(resource).current.unwrap_or(u64::MAX) as f64);
    let octets = |name| {
        let mut rows = network.lines().filter(|line| line.starts_with("IpExt:")).map(str::split_whitespace);
        rows.next()?.zip(rows.next()?).find(|(heading, _)| *heading == name)?.1.parse::<f64>().ok()
    };
    let sum = |one: Option<f64>, other: Option<f64>| Some(one? + other?);
    [
        ("cpu_seconds_total", "counter", "User and system CPU time", sum(seconds(14), seconds(15))),
        (
            "resident_memory_bytes",
            "gauge",
            "Resident memory",
            field(24).map(|pages| pages * rustix::param::page_size() as f64),
        ),
        ("virtual_memory_bytes", "gauge", "Virtual memory", field(23)),
        ("virtual_memory_max_bytes", "gauge", "The limit on virtual memory", limit(Resource::As)),
        (
            "open_fds",
            "gauge",
            "Open descriptors",
            std::fs::read_dir("/proc/self/fd").ok().map(|all| all.count() as f64),
        ),
        ("max_fds", "gauge", "The limit on open descriptors", limit(Resource::Nofile)),
        ("start_time_seconds", "gauge", "When the process started", sum(boot, seconds(22))),
        (
            "network_receive_bytes_total",
            "counter",
            "IPv4 bytes received in its network namespace",
            octets("InOctets"),
        ),
        (
            "network_transmit_bytes_total",
            "counter",
            "IPv4 bytes sent in its network namespace",
            octets("OutOctets"),
        ),
    ]
    .into_iter()
    .filter_map(|(name, kind, help, value)| Some((name, kind, help, value?)))
}
