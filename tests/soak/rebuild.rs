//! Compares the node's rules with those that a new proxy writes into an empty ruleset.

use std::collections::BTreeSet;

use testbed::{Host, Proxy, eventually, ruleset_contents};

use crate::plan::Plan;
use crate::topology::Topology;

/// A proxy on another machine that uses the node's name. It runs only during a comparison.
pub struct ReferenceProxy<'a> {
    node: &'a Host,
    proxy: Proxy,
}

impl<'a> ReferenceProxy<'a> {
    pub fn new(topology: &'a Topology, plan: &Plan) -> Self {
        let mut proxy = topology.cluster.proxy(&topology.cluster.add_node("reference"), plan.program.clone());
        proxy.flag(format!("--hostname-override={}", topology.node.name()));
        Self { node: &topology.node, proxy }
    }

    /// Nothing may change in the cluster meanwhile.
    pub fn assert_equals_node(&mut self) {
        eventually("the kernel equals a rebuild from scratch", || {
            // Restart for each attempt: a proxy that listed from a stale cache would catch up incrementally, and its
            // rules would no longer be a rebuild.
            self.proxy.node().exec("nft", &["flush ruleset"]);
            self.proxy.start().wait_until_synced().kill();
            let (found, rebuilt) = (contents(self.node), contents(self.proxy.node()));
            assert!(rebuilt.len() > 1000, "the listing was not understood");
            let only = |left: &BTreeSet<_>, right| Vec::from_iter(left.difference(right).take(5).cloned());
            match (only(&found, &rebuilt), only(&rebuilt, &found)) {
                (extra, missing) if extra.is_empty() && missing.is_empty() => Ok(()),
                (extra, missing) => {
                    Err(format!("extra {extra:?}, missing {missing:?}").replace(['\\', '"'], ""))
                }
            }
        });
    }
}

/// The host's ruleset, without the packet counters that iptables rules always have.
fn contents(host: &Host) -> BTreeSet<String> {
    ruleset_contents(&host.exec("nft", &["--json", "--stateless", "list", "ruleset"]))
}
