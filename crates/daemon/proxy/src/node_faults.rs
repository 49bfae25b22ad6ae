//! Settings of the machine, or of the proxy, with which right rules still carry no traffic.

use std::net::IpAddr;

use netfilter::Family;
use tokio::sync::watch;

use crate::events::Recorder;
use crate::input::NodeSettings;

/// One sentence for each fault that the node has now, without a full stop.
pub fn current(settings: &NodeSettings) -> Vec<String> {
    // Many machines have an IPv6 address in a cluster without IPv6, so only the primary family must forward.
    let primary = settings.node_addresses.first().map(|it| Family::of(*it));
    let forwarding = primary.and_then(host::sysctls::forwarding_switched_off);
    let forwarding = forwarding.map(|sysctl| format!("{sysctl} is off, so pods cannot reach Services"));
    forwarding.into_iter().chain(without_node_ports(settings, client::local_addresses)).collect()
}

/// Warns whenever a new layout leaves the node without NodePorts.
pub async fn warn_of_node_ports(mut settings: watch::Receiver<NodeSettings>, events: Recorder) {
    let mut last = None;
    while settings.changed().await.is_ok() {
        let fault = without_node_ports(&settings.borrow(), client::local_addresses);
        if let Some(fault) = fault.as_ref().filter(|_| fault != last) {
            events
                .warn_of_node("NoNodePortAddress", &format!("{fault}; add one of its ranges, or `primary`"));
        }
        last = fault;
    }
}

/// A machine may have thousands of addresses, so `local_addresses` is only called if the Node's own are left out.
fn without_node_ports(
    NodeSettings { node_addresses, layout }: &NodeSettings,
    local_addresses: impl Fn() -> Vec<IpAddr>,
) -> Option<String> {
    let is_served = |address: &IpAddr| layout.has_node_ports_on(*address);
    let mut left_out = node_addresses.iter().filter(|it| !it.is_loopback() && !is_served(it));
    let has_another =
        |own: &IpAddr| local_addresses().iter().any(|it| it.is_ipv4() == own.is_ipv4() && is_served(it));
    let family = Family::of(*left_out.find(|own| !has_another(own))?);
    Some(format!("nodePortAddresses holds no {} address of the node, so no NodePort answers", family.label()))
}

#[cfg(test)]
mod tests {
    use dataplane::Layout;

    use super::*;

    fn fault(network: &str, local: &str) -> Option<String> {
        let layout = Layout { node_port_networks: vec![network.parse().unwrap()], ..Layout::default() };
        let settings = NodeSettings { node_addresses: vec!["203.0.113.5".parse().unwrap()], layout };
        without_node_ports(&settings, || vec![local.parse().unwrap()])
    }

    #[test]
    fn a_range_without_any_local_address_is_a_fault() {
        assert!(fault("198.19.1.0/24", "203.0.113.5").unwrap().contains("no IPv4 address"));
    }

    #[test]
    fn an_address_that_the_node_object_does_not_list_is_enough() {
        assert_eq!(fault("198.19.1.0/24", "198.19.1.7"), None);
    }
}
