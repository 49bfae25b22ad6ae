//! Sysctls and process limits. One that cannot be set is a warning, since Services work without it.

use std::path::{Path, PathBuf};

use proxy_config::Config;
use rustix::process::{Resource, Rlimit};

const SYSCTLS: &str = "/proc/sys/net";
/// Where the pod may mount the host's `/proc/sys/net`. An unprivileged container's own `/proc/sys` is read-only.
const MOUNTED_SYSCTLS: &str = "/host/proc/sys/net";
const CONNTRACK_MAX: &str = "netfilter/nf_conntrack_max";
const HASH_SIZE: &str = "netfilter/nf_conntrack_buckets";
const BE_LIBERAL: &str = "netfilter/nf_conntrack_tcp_be_liberal";
const ROUTE_LOCALNET: &str = "ipv4/conf/all/route_localnet";

/// The path of a sysctl. Both directories show the network namespace of the process that opens them.
fn path(name: &str) -> PathBuf {
    let is_mounted =
        rustix::fs::statfs(MOUNTED_SYSCTLS).is_ok_and(|it| it.f_type == rustix::fs::PROC_SUPER_MAGIC);
    Path::new(if is_mounted { MOUNTED_SYSCTLS } else { SYSCTLS }).join(name)
}

fn read(name: &str) -> Option<i64> {
    std::fs::read_to_string(path(name)).ok()?.trim().parse().ok()
}

/// Sets a sysctl unless it has the value already, so that an unprivileged proxy does not warn after `--init-only`
/// has run.
fn set(name: &str, value: i64) {
    if read(name) == Some(value) {
        return;
    }
    match std::fs::write(path(name), value.to_string()) {
        Ok(()) => tracing::info!("Set {SYSCTLS}/{name} to {value}"),
        Err(error) => tracing::warn!(
            "Cannot set {SYSCTLS}/{name} to {value}: {error}. Set it on the host, mount the host's {SYSCTLS} at \
             {MOUNTED_SYSCTLS}, or run the proxy once with --init-only in a privileged container"
        ),
    }
}

/// The name of the sysctl that keeps conntrack from sending events, if it is set so.
pub fn conntrack_events_switched_off() -> Option<&'static str> {
    (read("netfilter/nf_conntrack_events") == Some(0)).then_some("net.netfilter.nf_conntrack_events")
}

/// Applies the `conntrack` section of the configuration.
pub fn apply_conntrack(config: &Config) {
    let conntrack = config.conntrack();
    let cpus = rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count() as usize);
    if let Some(max) = conntrack.max(cpus).map(|max| i64::try_from(max).unwrap_or(i64::MAX)) {
        set(CONNTRACK_MAX, max);
        // The hash table is shared by the whole machine, so only the initial network namespace may resize it.
        let can_resize = std::fs::OpenOptions::new().write(true).open(path(HASH_SIZE)).is_ok();
        if can_resize && read(HASH_SIZE).is_some_and(|size| size < max / 4) {
            set(HASH_SIZE, max / 4);
        }
    }
    for (name, timeout) in [
        ("tcp_timeout_established", conntrack.tcp_established_timeout),
        ("tcp_timeout_close_wait", conntrack.tcp_close_wait_timeout),
        ("udp_timeout", conntrack.udp_timeout),
        ("udp_timeout_stream", conntrack.udp_stream_timeout),
    ] {
        if let Some(timeout) = timeout {
            set(&format!("netfilter/nf_conntrack_{name}"), timeout.as_secs().cast_signed());
        }
    }
    if conntrack.tcp_be_liberal {
        set(BE_LIBERAL, 1);
    }
}

/// Applies `oomScoreAdj`, and raises the limit on open files.
pub fn apply_to_process(config: &Config) {
    // Lowering the score needs CAP_SYS_RESOURCE. The kubelet already gives a critical pod -997, so a failure is
    // harmless.
    if let Err(error) = std::fs::write("/proc/self/oom_score_adj", config.oom_score_adj().to_string()) {
        tracing::debug!("Cannot set oom_score_adj: {error}");
    }
    // Each health-check port takes a descriptor.
    let Rlimit { maximum, .. } = rustix::process::getrlimit(Resource::Nofile);
    if let Err(error) = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!("Cannot raise the limit on open files: {error}");
    }
}

/// The name of the sysctl for forwarding in `family`, if it is known to be off.
pub fn forwarding_switched_off(family: netfilter::Family) -> Option<String> {
    let name = family.choose("ipv4/ip_forward", "ipv6/conf/all/forwarding");
    (read(name) == Some(0)).then(|| format!("net.{}", name.replace('/', ".")))
}

/// Whether the node answers ARP on one link for the addresses of another. kube-proxy's `strictARP` switches that off.
pub(crate) fn answers_arp_for_any_link() -> bool {
    !matches!(read("ipv4/conf/all/arp_ignore"), Some(1 | 2 | 8))
}

/// Whether `route_localnet` is on.
pub fn routes_localnet() -> bool {
    read(ROUTE_LOCALNET) == Some(1)
}

/// Sets `route_localnet`, which NodePorts on localhost need. Install the loopback guard chain before turning it on.
pub fn set_route_localnet(is_on: bool) {
    set(ROUTE_LOCALNET, is_on.into());
}
