//! The `process_*` metrics of Prometheus's Go client, read from `/proc`.

use rustix::process::{Resource, getrlimit};

/// The name without `process_`, the help text and the value of each metric that can be read.
pub fn samples() -> impl Iterator<Item = (&'static str, &'static str, f64)> {
    let [stat, system, network] = ["/proc/self/stat", "/proc/stat", "/proc/self/net/netstat"]
        .map(|path| std::fs::read_to_string(path).unwrap_or_default());
    // Fields are numbered as in proc(5). The second is the program's name in parentheses, which may contain spaces.
    let field =
        |number: usize| stat.rsplit_once(')')?.1.split_whitespace().nth(number - 3)?.parse::<f64>().ok();
    let seconds = |number| Some(field(number)? / rustix::param::clock_ticks_per_second() as f64);
    let boot = system.lines().find_map(|line| line.strip_prefix("btime ")?.parse::<f64>().ok());
    let limit = |resource| Some(getrlimit(resource).current.unwrap_or(u64::MAX) as f64);
    // One `IpExt:` line holds the headings, and the next holds the values.
    let octets = |name| {
        let mut rows = network.lines().filter(|line| line.starts_with("IpExt:")).map(str::split_whitespace);
        rows.next()?.zip(rows.next()?).find(|(heading, _)| *heading == name)?.1.parse::<f64>().ok()
    };
    let sum = |one: Option<f64>, other: Option<f64>| Some(one? + other?);
    let resident = field(24).map(|pages| pages * rustix::param::page_size() as f64);
    let descriptors = std::fs::read_dir("/proc/self/fd").ok().map(|all| all.count() as f64);
    let samples = [
        ("cpu_seconds_total", "User and system CPU time", sum(seconds(14), seconds(15))),
        ("resident_memory_bytes", "Resident memory", resident),
        ("virtual_memory_bytes", "Virtual memory", field(23)),
        ("virtual_memory_max_bytes", "The limit on virtual memory", limit(Resource::As)),
        ("open_fds", "Open descriptors", descriptors),
        ("max_fds", "The limit on open descriptors", limit(Resource::Nofile)),
        ("start_time_seconds", "When the process started", sum(boot, seconds(22))),
        ("network_receive_bytes_total", "IPv4 bytes received in its network namespace", octets("InOctets")),
        ("network_transmit_bytes_total", "IPv4 bytes sent in its network namespace", octets("OutOctets")),
    ];
    samples.into_iter().filter_map(|(name, help, value)| Some((name, help, value?)))
}
