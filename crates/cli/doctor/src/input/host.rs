//! Everything that the checks know of a machine: the one that doctor runs on, or a node.

use host::report::{Fact, FamilyReport, NodeReport};
use rustix::thread::{CapabilitySet, capabilities};

use crate::commands::Commands;
use crate::finding::Findings;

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
        let name = rustix::system::uname().nodename().to_string_lossy().trim().to_lowercase();
        let has_net_admin =
            capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::NET_ADMIN));
        Self { has_net_admin, ..Self::reported(name, NodeReport::take(), commands) }
    }

    /// A node, from the report of a pod there.
    pub fn reported(name: String, report: NodeReport, commands: Commands) -> Self {
        // An old image does not say, and a running proxy's rules must not be taken for leftovers.
        let is_proxy_listening = report.proxy_listens.unwrap_or(true);
        Self { name, report, is_proxy_listening, has_net_admin: true, commands }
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
