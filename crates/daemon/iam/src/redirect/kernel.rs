//! Facts about the running kernel.

use netfilter::Family;

/// Whether the kernel supports the IP family. IPv6 can be compiled out, or disabled at boot.
pub fn supports(family: Family) -> bool {
    family == Family::Ipv4 || std::path::Path::new("/proc/self/net/if_inet6").exists()
}

/// When the node booted, in seconds since 1970.
pub fn boot_time() -> i64 {
    jiff::Timestamp::now().as_second() - rustix::system::sysinfo().uptime
}
