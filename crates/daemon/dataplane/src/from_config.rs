//! Derives a node's routing context and layout from the configuration and the Node object alone. Nothing here looks
//! at the machine, so `explain` can use it for any node.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use netfilter::Family;
use netfilter::nft::Interface;
use proxy_config::{Config, EndpointHealth, LocalDetector, Mode, NodePortAddresses};
use routing::{Node, NodeContext};

use crate::layout::all_addresses;
use crate::{Layout, PodTraffic, Sharing};

/// The interface that identifies pod traffic, if `detectLocalMode` uses one.
fn pod_interface(config: &Config) -> Option<Interface> {
    let (name, is_prefix) = match config.local_detector() {
        LocalDetector::BridgeInterface(name) => (name, false),
        LocalDetector::InterfaceNamePrefix(prefix) => (prefix, true),
        LocalDetector::ClusterCidr(_) | LocalDetector::NodeCidr => return None,
    };
    // People write a trailing wildcard here: `+` for iptables, or `*` for nftables.
    let stem = name.strip_suffix(['+', '*']);
    Interface::new(stem.unwrap_or(name), is_prefix || stem.is_some())
}

/// The node's primary address in each IP family. A specific `bindAddress` overrides the Node's.
pub fn node_addresses(config: &Config, node: &Node) -> Vec<IpAddr> {
    let chosen = Some(config.bind_address()).filter(|it| !it.is_unspecified() && !it.is_loopback());
    let others =
        node.addresses.iter().filter(|it| chosen.is_none_or(|chosen| chosen.is_ipv4() != it.is_ipv4()));
    chosen.into_iter().chain(others.copied()).collect()
}

/// What the node's routes depend on, besides Services, slices and its kernel.
pub fn node_context(config: &Config, node: &Node, api_servers: BTreeSet<SocketAddr>) -> NodeContext {
    NodeContext {
        zone: node.zone.clone(),
        node_addresses: node_addresses(config, node),
        api_servers,
        ignores_node_hints: !config.prefer_same_traffic_distribution(),
        ignores_external_ips: !config.allow_service_external_ips(),
        scheduler: config.scheduler(),
        cannot_hash: false,
    }
}

/// The node's layout. Fields that depend on its kernel or on ServiceCIDRs keep their defaults.
pub fn layout(config: &Config, node: &Node) -> Layout {
    let pods = match (pod_interface(config), config.local_detector()) {
        (Some(interface), _) => PodTraffic::Interface(interface),
        (_, LocalDetector::ClusterCidr(networks)) => {
            PodTraffic::Networks(networks.iter().map(IpNet::trunc).collect())
        }
        _ => PodTraffic::Networks(node.pod_networks.clone()),
    };
    Layout {
        masquerade_mark: 1 << config.masquerade_bit(),
        masquerades_all: config.masquerade_all(),
        pods,
        node_port_networks: IpNet::aggregate(&node_port_networks(config, node)),
        localhost_node_ports: config.localhost_node_ports(),
        sharing: match config.mode() {
            Mode::Nftables => Sharing::Nftables,
            mode => Sharing::Iptables { keeps_claims: mode == Mode::Ipvs, is_written: true },
        },
        refuses_other_ports: config.mode() != Mode::Iptables,
        drops_unallocated: config.mode() == Mode::Nftables,
        watches_replies: config.endpoint_health() != EndpointHealth::Off,
        counts_connections: config.counts_connections(),
        ..Layout::default()
    }
}

/// The networks of `nodePortAddresses`. As in kube-proxy, a family with none listed is not restricted.
fn node_port_networks(config: &Config, node: &Node) -> Vec<IpNet> {
    let mut listed = Vec::new();
    if let NodePortAddresses::Only { primary, cidrs } = config.node_port_addresses() {
        listed.extend(cidrs);
        if *primary {
            listed.extend(config.primary_node_port_addresses(&node_addresses(config, node)).map(IpNet::from));
        }
    }
    let is_unlisted = |family: &Family| listed.iter().all(|it: &IpNet| Family::of(it.addr()) != *family);
    Family::ALL.into_iter().filter(is_unlisted).map(all_addresses).chain(listed.iter().copied()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_passes_validation_only_if_a_rule_can_name_it() {
        let endings =
            (0..=255u8).map(char::from).flat_map(|it| [format!("{it}"), format!("a{it}"), format!("a{it}b")]);
        let mut accepted = 0;
        for name in endings {
            let file = serde_json::json!({
                "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
                "kind": "KubeProxyConfiguration",
                "detectLocalMode": "InterfaceNamePrefix",
                "detectLocal": {"interfaceNamePrefix": name},
            });
            if let Ok(loaded) = proxy_config::check_bytes(file.to_string().as_bytes(), "") {
                assert!(pod_interface(&loaded.config).is_some(), "{name:?}");
                accepted += 1;
            }
        }
        assert!(accepted > 250, "{accepted}");
    }
}
