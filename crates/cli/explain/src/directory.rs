//! Names the pod and node behind each endpoint, and says why an endpoint is left out.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use routing::{Frontend, MAX_ENDPOINTS, Omission};
use service_model::{Service, Slice};

use crate::report::LeftOut;

pub const NO_SUCH_PORT: &str = "no-such-port";

/// A Service's endpoints for one port and IP family.
pub struct Directory<'a> {
    /// The pod and the node of each address that the router considers.
    owners: HashMap<IpAddr, (Option<&'a String>, Option<&'a String>)>,
    /// The endpoints that the router ignores because of their slice.
    ignored: Vec<LeftOut>,
}

impl<'a> Directory<'a> {
    pub fn new(service: &'a Service, frontend: Frontend, port_name: &str) -> Self {
        let (mut owners, mut ignored) = (HashMap::new(), Vec::new());
        let other_family = if frontend.is_ipv6() { "IPv4" } else { "IPv6" };
        for slice in service.slices.iter().filter(|slice| slice.object.address_type != other_family) {
            let slice_fault = why_ignored(&slice.object, frontend, port_name);
            for endpoint in &slice.object.endpoints {
                let ip = Slice::address(endpoint);
                let pod = ip.and_then(|ip| slice.pods.get(&ip));
                let node = Some(&endpoint.node_name).filter(|name| !name.is_empty());
                let Some(ip) = ip.filter(|_| slice_fault.is_none()) else {
                    let (id, reason) =
                        slice_fault.clone().unwrap_or(("not-an-address", "not an IP address".into()));
                    let address = endpoint.addresses.first().cloned().unwrap_or_default();
                    ignored.push(LeftOut { address, pod: pod.cloned(), node: node.cloned(), id, reason });
                    continue;
                };
                // If an address is listed twice, the router uses the listing that is ready.
                if endpoint.conditions.ready != Some(false) || !owners.contains_key(&ip) {
                    owners.insert(ip, (pod, node));
                }
            }
        }
        ignored.retain(|it| api::parse_address(&it.address).is_none_or(|ip| !owners.contains_key(&ip)));
        Self { owners, ignored }
    }

    pub fn pod_and_node(&self, address: IpAddr) -> (Option<String>, Option<String>) {
        let (pod, node) = self.owners.get(&address).copied().unwrap_or_default();
        (pod.cloned(), node.cloned())
    }

    /// The endpoints that the router omitted, and then those that it ignores.
    pub fn left_out(&self, omitted: &[(SocketAddr, Omission)]) -> Vec<LeftOut> {
        let describe = |(address, omission): &(SocketAddr, Omission)| {
            let (id, reason) = match omission {
                Omission::NotReady => ("not-ready", "not ready"),
                Omission::Stopped => ("stopped", "terminating, and no longer serving"),
                Omission::Terminating => ("terminating", "terminating, while others are ready"),
                Omission::OnAnotherNode => ("other-node", "not on the node"),
                Omission::HintedForOtherNodes => ("node-hint", "hinted for other nodes"),
                Omission::HintedForOtherZones => ("zone-hint", "hinted for other zones"),
                Omission::OverLimit => {
                    ("over-limit", &*format!("past the limit of {MAX_ENDPOINTS} endpoints"))
                }
                Omission::NotAnApiServer => {
                    ("not-an-api-server", "not an API server, though the node reaches those here")
                }
            };
            let (pod, node) = self.pod_and_node(address.ip());
            LeftOut { address: address.to_string(), pod, node, id, reason: reason.to_owned() }
        };
        omitted.iter().map(describe).chain(self.ignored.iter().cloned()).collect()
    }
}

/// The id and the reason, if the slice gives this port no endpoints.
fn why_ignored(
    slice: &api::EndpointSlice,
    frontend: Frontend,
    port_name: &str,
) -> Option<(&'static str, String)> {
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
    } else if slice.ports.iter().any(is_the_port) {
        None
    } else if port_name.is_empty() {
        Some((NO_SUCH_PORT, format!("EndpointSlice {name} has no unnamed {protocol} port")))
    } else {
        Some((NO_SUCH_PORT, format!("EndpointSlice {name} has no {protocol} port named {port_name}")))
    }
}
