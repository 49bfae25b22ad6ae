//! Everything that the checks know of the machine that doctor runs on.

use host::report::{Fact, FamilyReport, NodeReport};
use rustix::thread::{CapabilitySet, capabilities};

use crate::commands::Commands;
use crate::finding::Findings;

/// kube-proxy's health and metrics ports, 10256 and 10249, as `/proc/net/tcp` writes them.
const PROXY_PORTS: [&str; 2] = [":2810", ":2809"];
/// The state `LISTEN` in `/proc/net/tcp`.
const LISTEN: &str = "0A";

pub struct Host {
    pub name: String,
    pub report: NodeReport,
    /// Whether a program listens on kube-proxy's health or metrics port.
    pub is_proxy_listening: bool,
    pub has_net_admin: bool,
    pub commands: Commands,
}

impl Host {
    pub fn inspect(commands: Commands) -> Self {
        Self {
            name: rustix::system::uname().nodename().to_string_lossy().trim().to_lowercase(),
            report: NodeReport::take(),
            is_proxy_listening: ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().any(has_proxy_listener),
            has_net_admin: capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::NET_ADMIN)),
            commands,
        }
    }

    /// The IP families that the machine uses, each after its name. With no address yet, that is taken to be IPv4.
    pub fn families_in_use(&self) -> impl Iterator<Item = (&'static str, &FamilyReport)> {
        let is_used = |family: &FamilyReport| family.in_use.get() != Ok(&false);
        let has_ipv6 = is_used(&self.report.ipv6);
        self.report
            .families()
            .into_iter()
            .filter(move |(name, it)| is_used(it) || *name == "IPv4" && !has_ipv6)
    }

    /// Whether `family` is IPv6 beside IPv4. Many machines have an IPv6 address in a cluster with no IPv6 Services.
    pub fn is_optional(&self, family: &str) -> bool {
        family == "IPv6" && self.report.ipv4.in_use.get() == Ok(&true)
    }

    /// The value of a fact. If it is unknown, the running check is listed under "Not checked".
    pub fn require<'a, T>(&self, fact: &'a Fact<T>, out: &mut Findings) -> Option<&'a T> {
        let hint = if self.has_net_admin { "" } else { "; run doctor as root, with CAP_NET_ADMIN" };
        out.require(fact.get().map_err(|reason| format!("{reason}{hint}")))
    }
}

fn has_proxy_listener(socket_table: &str) -> bool {
    std::fs::read_to_string(socket_table).unwrap_or_default().lines().any(|line| {
        let columns = Vec::from_iter(line.split_whitespace());
        matches!(columns[..], [_, local, _, LISTEN, ..] if PROXY_PORTS.iter().any(|port| local.ends_with(port)))
    })
}
