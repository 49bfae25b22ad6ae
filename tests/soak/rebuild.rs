//! Holds the node's kernel against what a new proxy writes into an empty one.

use std::collections::BTreeSet;

use testbed::{Host, Proxy, eventually, ruleset_contents};

use crate::plan::Plan;
use crate::site::Site;

/// A proxy on another machine that takes itself for the node, and runs only during a comparison.
pub struct Twin<'a> {
    node: &'a Host,
    proxy: Proxy,
}

impl<'a> Twin<'a> {
    pub fn new(site: &'a Site, plan: &Plan) -> Self {
        let mut proxy = site.cluster.proxy(&site.cluster.add_node("twin"), plan.program.clone());
        proxy.flag(format!("--hostname-override={}", site.node.name()));
        Self { node: &site.node, proxy }
    }

    /// Nothing may change in the cluster meanwhile.
    pub fn assert_equals_node(&mut self) {
        eventually("the kernel equals a rebuild from scratch", || {
            // Anew each time, since a twin that began from a stale cache would have caught up step by step.
            self.proxy.node().exec("nft", &["flush ruleset"]);
            self.proxy.start().wait_until_synced().kill();
            let (found, rebuilt) = (contents(self.node), contents(self.proxy.node()));
            assert!(rebuilt.len() > 1000, "the listing was not understood");
            let only = |ours: &BTreeSet<_>, theirs| Vec::from_iter(ours.difference(theirs).take(5).cloned());
            match (only(&found, &rebuilt), only(&rebuilt, &found)) {
                (extra, missing) if extra.is_empty() && missing.is_empty() => Ok(()),
                (extra, missing) => {
                    Err(format!("extra {extra:?}, missing {missing:?}").replace(['\\', '"'], ""))
                }
            }
        });
    }
}

/// Without the counts of packets, which iptables rules always have.
fn contents(host: &Host) -> BTreeSet<String> {
    ruleset_contents(&host.exec("nft", &["--json", "--stateless", "list", "ruleset"]))
}
