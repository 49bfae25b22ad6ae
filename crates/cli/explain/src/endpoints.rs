//! Puts names to endpoints, and words to why they are left out.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use routing::{Frontend, MAX_ENDPOINTS, Omission};

use crate::report::LeftOut;
use crate::subject::{self, Service};

/// A Service's endpoints, as one port of one family sees them.
pub struct Directory<'a> {
    /// The pod and node behind each address that routing considers.
    owners: HashMap<IpAddr, (Option<&'a str>, &'a str)>,
    /// The endpoints that it never sees, because of their slice.
    unseen: Vec<LeftOut>,
}

impl<'a> Directory<'a> {
    pub fn new(service: &'a Service, frontend: Frontend, port_name: &str) -> Self {
        let (mut owners, mut unseen) = (HashMap::new(), Vec::new());
        let other_family = if frontend.is_ipv6() { "IPv4" } else { "IPv6" };
        for slice in service.slices().iter().filter(|slice| slice.object.address_type != other_family) {
            let flaw = flaw(&slice.object, frontend, port_name);
            for (endpoint, pod) in slice.object.endpoints.iter().zip(&slice.pods) {
                let owner = (pod.as_deref(), endpoint.node_name.as_str());
                match (&flaw, subject::address(endpoint)) {
                    // Of two pods that have had one address, routing counts the livelier.
                    (None, Some(ip)) if endpoint.conditions.ready != Some(false) => {
                        owners.insert(ip, owner);
                    }
                    (None, Some(ip)) => {
                        owners.entry(ip).or_insert(owner);
                    }
                    _ => {
                        let (id, reason) =
                            flaw.clone().unwrap_or(("not-an-address", "not an IP address".into()));
                        let (pod, node) = names(owner);
                        let address = endpoint.addresses.first().cloned().unwrap_or_default();
                        unseen.push(LeftOut { address, pod, node, id, reason });
                    }
                }
            }
        }
        unseen.retain(|it| api::parse_address(&it.address).is_none_or(|ip| !owners.contains_key(&ip)));
        Self { owners, unseen }
    }

    /// The names of the pod and the node behind an address.
    pub fn whose(&self, address: IpAddr) -> (Option<String>, Option<String>) {
        self.owners.get(&address).copied().map(names).unwrap_or_default()
    }

    /// Those that routing left out, then those that it never saw.
    pub fn left_out(&self, omitted: &[(SocketAddr, Omission)]) -> Vec<LeftOut> {
        let describe = |(address, omission): &(SocketAddr, Omission)| {
            let (id, reason) = match omission {
                Omission::NotReady => ("not-ready", "not ready".into()),
                Omission::Stopped => ("stopped", "terminating, and no longer serving".into()),
                Omission::Terminating => ("terminating", "terminating, while others are ready".into()),
                Omission::OnAnotherNode => ("other-node", "not on the node".into()),
                Omission::HintedForOtherNodes => ("node-hint", "hinted for other nodes".into()),
                Omission::HintedForOtherZones => ("zone-hint", "hinted for other zones".into()),
                Omission::OverLimit => ("over-limit", format!("past the limit of {MAX_ENDPOINTS} endpoints")),
                Omission::NotAnApiServer => {
                    ("not-an-api-server", "not an API server, though the node reaches those here".into())
                }
            };
            let (pod, node) = self.whose(address.ip());
            LeftOut { address: address.to_string(), pod, node, id, reason }
        };
        omitted.iter().map(describe).chain(self.unseen.iter().cloned()).collect()
    }
}

fn names((pod, node): (Option<&str>, &str)) -> (Option<String>, Option<String>) {
    (pod.map(str::to_owned), Some(node.to_owned()).filter(|name| !name.is_empty()))
}

/// Why a slice gives this port no endpoints.
fn flaw(slice: &api::EndpointSlice, frontend: Frontend, port_name: &str) -> Option<(&'static str, String)> {
    let Frontend::Port(_, protocol, _) = frontend else { return None };
    let (name, protocol) = (&slice.metadata.name, protocol.to_string());
    let is_the_port = |port: &api::EndpointPort| {
        let has_protocol = port.protocol == protocol || port.protocol.is_empty() && protocol == "TCP";
        port.name == port_name && has_protocol && api::parse_port(port.port).is_some()
    };
    if let Some(label) = routing::skipping_label(&slice.metadata) {
        Some(("skipped-slice", format!("EndpointSlice {name} has the label {label}")))
    } else if !["IPv4", "IPv6"].contains(&slice.address_type.as_str()) {
        Some(("not-an-address", format!("the addressType of EndpointSlice {name} is not IPv4 or IPv6")))
    } else if !slice.ports.iter().any(is_the_port) {
        let port = match port_name {
            "" => format!("unnamed {protocol} port"),
            _ => format!("{protocol} port named {port_name}"),
        };
        Some(("no-such-port", format!("EndpointSlice {name} has no {port}")))
    } else {
        None
    }
}
