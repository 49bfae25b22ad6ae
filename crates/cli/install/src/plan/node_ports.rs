//! Refuses a `nodePortAddresses` with which nodes would serve no NodePort.

use std::net::IpAddr;

use model::placement::Node;
use proxy_config::NodePortAddresses;
use terminal::{counted, short_list};

use super::state::Plan;
use crate::error::{Error, Result};
use crate::record::{Goal, Objects};
use crate::snapshot::Snapshot;

impl Plan {
    /// A machine may have addresses that its Node does not list. So a value that is in use already is only warned of.
    pub(super) fn check_node_port_addresses(
        &mut self,
        snapshot: &Snapshot,
        wanted: &Objects,
        ignores: bool,
    ) -> Result<()> {
        let setting =
            |daemon, files| Some(snapshot.resolve(daemon, files).config()?.node_port_addresses().clone());
        let Some(addresses) = setting(&wanted.daemon_set.daemon, &wanted.supporting) else { return Ok(()) };
        let covered = self.nodes.iter().map(|node| &node.info).filter(|node| wanted.daemon_set.runs_on(node));
        let names =
            Vec::from_iter(covered.filter(|node| is_left_out(node, &addresses)).map(|node| &node.name));
        if names.is_empty() {
            return Ok(());
        }
        let fault = format!(
            "nodePortAddresses holds no address of {}, so no NodePort would answer there: {}",
            counted(names.len(), "node"),
            short_list(names)
        );
        // The DaemonSet of an unfinished run may have the same mistake, so what ran before that run counts.
        let in_use =
            match (self.found.as_ref().and_then(|it| it.fallback.as_ref()), snapshot.nodegate.first()) {
                (Some(Goal::Nodegate { objects, .. }), _) => {
                    setting(&objects.daemon_set.daemon, &objects.supporting)
                }
                (None, Some(live)) => setting(&live.daemon, &[]),
                _ => self
                    .record
                    .replaced
                    .as_ref()
                    .and_then(|it| setting(&it.daemon_set.daemon, &it.companions)),
            };
        if !ignores && in_use != Some(addresses) {
            return Err(Error::stopped(format_args!(
                "{fault}. Add their range or `primary`. If the machines have such addresses although `kubectl get nodes \
                 -o wide` does not show them, pass --ignore-node-port-addresses"
            )));
        }
        self.warnings
            .push(format!("{fault}, unless the machines have addresses that their Nodes do not list"));
        Ok(())
    }
}

/// Whether the node has addresses of a family that is restricted, and none of them is allowed.
fn is_left_out(node: &Node, setting: &NodePortAddresses) -> bool {
    let NodePortAddresses::Only { primary: false, cidrs } = setting else { return false };
    let own = Vec::from_iter(node.addresses.iter().filter_map(|text| text.parse::<IpAddr>().ok()));
    [true, false].into_iter().any(|is_ipv4| {
        let mut addresses = own.iter().filter(|ip| ip.is_ipv4() == is_ipv4).peekable();
        let is_restricted = cidrs.iter().any(|cidr| cidr.addr().is_ipv4() == is_ipv4);
        is_restricted
            && addresses.peek().is_some()
            && !addresses.any(|ip| cidrs.iter().any(|cidr| cidr.contains(ip)))
    })
}
