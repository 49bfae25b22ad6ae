//! A named network namespace with an address of each family.

use std::net::IpAddr;
use std::ops::Range;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ipnet::IpNet;
use netns::Namespace;

use crate::seal::require_seal;
use crate::{DualStack, Family};

/// Source ports for probes. The range avoids the proxy's own ports, NodePorts and the kernel's ephemeral ports.
const SOURCE_PORTS: Range<u16> = 11_000..30_000;

const SYSCTLS: [(&str, &str); 9] = [
    // No ICMP rate limit: a rejected packet without its ICMP error would look dropped.
    ("ipv4/icmp_ratemask", "0"),
    ("ipv6/icmp/ratemask", ""),
    // After an ICMP redirect, a client would bypass the node under test.
    ("ipv4/conf/all/send_redirects", "0"),
    ("ipv4/conf/default/send_redirects", "0"),
    ("ipv6/conf/default/accept_redirects", "0"),
    // A new namespace inherits these from the machine.
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/default/rp_filter", "0"),
    ("ipv4/conf/default/forwarding", "0"),
    ("ipv4/ip_forward", "0"),
];

/// Anything with a network stack: a node, a pod, an API server's machine or an outside client.
/// Clones refer to the same host.
#[derive(Clone, Debug)]
pub struct Host(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    name: String,
    ips: DualStack<IpAddr>,
    namespace: Namespace,
    flows_opened: AtomicUsize,
}

impl Host {
    /// A host with no links yet.
    pub(super) fn new(name: &str, ips: DualStack<IpAddr>) -> Self {
        require_seal();
        let namespace = Namespace::new().expect("create a host");
        for (path, value) in SYSCTLS {
            namespace.set_sysctl(path, value).expect("configure a host");
        }
        // Bridges behave the same whether or not the machine has br_netfilter.
        if Path::new("/proc/sys/net/bridge").exists() {
            for path in ["bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables"] {
                namespace.set_sysctl(path, "0").expect("configure a host");
            }
        }
        Self(Arc::new(Shared { name: name.to_owned(), ips, namespace, flows_opened: AtomicUsize::new(0) }))
    }

    /// The name that the host's echo servers answer with.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The host's address in `family`.
    pub fn ip(&self, family: Family) -> IpAddr {
        self.0.ips[family]
    }

    /// The host's two addresses.
    pub fn ips(&self) -> DualStack<IpAddr> {
        self.0.ips
    }

    /// The host's network namespace, for further addresses, routes and sysctls.
    pub fn namespace(&self) -> &Namespace {
        &self.0.namespace
    }

    /// Runs `work` on this host. Sockets and threads that it creates stay there.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.namespace().run(work).expect("enter a host")
    }

    /// Runs a program on this host and returns its standard output. It must succeed.
    #[track_caller]
    pub fn exec(&self, program: &str, arguments: &[&str]) -> String {
        let mut command = Command::new(program);
        command.args(arguments).stdin(Stdio::null());
        match self.run(|| command.output()) {
            Ok(output) if output.status.success() => String::from_utf8_lossy(&output.stdout).into_owned(),
            Ok(output) => {
                panic!("{command:?} failed on {}: {}", self.name(), String::from_utf8_lossy(&output.stderr))
            }
            Err(error) => panic!("cannot start {program}, which scripts/prerequisites installs: {error}"),
        }
    }

    /// Adds an nftables rule for packets that arrive for this host itself, in the table `inet test`.
    #[track_caller]
    pub fn filter_input(&self, rule: &str) {
        self.exec(
            "nft",
            &[&format!(
                "table inet test {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}"
            )],
        );
    }

    /// Source ports are used in sequence. A random one would sometimes match an earlier flow's conntrack entry,
    /// and the packet would then bypass the NAT rules.
    pub(crate) fn next_source_port(&self) -> u16 {
        SOURCE_PORTS.start + (self.0.flows_opened.fetch_add(1, Ordering::Relaxed) % SOURCE_PORTS.len()) as u16
    }

    pub(super) fn add_address(&self, link: &str, address: IpNet) {
        self.namespace().add_address(link, address).expect("address a host");
    }

    pub(super) fn add_route(&self, link: &str, destination: IpNet, gateway: Option<IpAddr>) {
        self.namespace().add_route(link, destination, gateway).expect("give a host a route");
    }
}
