//! The nodes, and how a node's rules classify a client.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Result, bail};
use dataplane::{Layout, PodTraffic, from_config};
use ipnet::IpNet;
use k8s_openapi::api::core::v1 as core;
use model::{Query, Source, placement};
use proxy_config::LocalDetector;
use routing::NodeContext;
use service_model::Service;
use terminal::short_list;

use crate::assignment::{assign_proxies, report_unserved};
use crate::proxies::Proxy;
use crate::question::Origin;
use crate::report::Report;

/// Stands for the nodes without an endpoint when Nodes cannot be read. No Node can have this name.
pub const ANY_OTHER_NODE: &str = "any other node";

pub struct Node {
    pub name: String,
    pub proxy: Arc<Proxy>,
    pub layout: Layout,
    pub context: NodeContext,
    /// Whether its Node was read. If not, its addresses and pod CIDRs are unknown rather than absent.
    pub is_known: bool,
    /// The addresses that its Node lists. The machine may have more.
    pub addresses: Vec<IpAddr>,
    /// Whether its proxy is known to be meant for it, and is not just the first that was found.
    pub is_covered: bool,
    object: routing::Node,
}

/// A client, as a node's rules classify it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Client {
    /// `None` if the proxy cannot tell pods from other clients.
    pub is_pod: Option<bool>,
    pub is_node: bool,
}

/// Whether a client is within `loadBalancerSourceRanges`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum InRanges {
    Yes,
    No,
    /// Only some clients of its kind are.
    Partly,
}

/// The node called `only`, or else all nodes, sorted by name.
pub fn read(
    source: &Source,
    proxies: &[Arc<Proxy>],
    only: Option<&str>,
    services: &[Service],
    report: &mut Report,
) -> Result<Vec<Node>> {
    let both_views =
        |node: core::Node| Some((service_model::to_api::<api::Node>(&node), placement::Node::from(node)));
    let listed =
        report.check("The Nodes", source.filter_map(&Query::named("", only.unwrap_or_default()), both_views));
    if let (Some(name), Some([])) = (only, listed.as_deref())
        && (source.api().is_some() || source.first(&Query::<core::Node>::all())?.is_some())
    {
        bail!("there is no Node {name}; use a name that `kubectl get nodes` shows");
    }
    let Some(listed) = listed.filter(|listed| !listed.is_empty()) else {
        let assumption = "With no Nodes to read, their names and zones come from the endpoints, and their addresses are unknown.";
        report.assumed.push(assumption.into());
        return Ok(inferred(only, services, &proxies[0]));
    };
    let (linux, others): (Vec<_>, Vec<_>) = listed.iter().partition(|(_, node)| node.is_linux());
    if !others.is_empty() {
        let names = short_list(others.iter().map(|(_, node)| &node.name));
        report.not_checked.push(format!("Nodes that do not run Linux: {names}"));
        report.is_incomplete |= linux.is_empty();
    }
    let placed: Vec<_> = linux.iter().map(|(_, node)| node).collect();
    let assigned = assign_proxies(source, &placed, proxies, report);
    report_unserved(placed.into_iter().filter(|it| !assigned.contains_key(&*it.name)), &proxies[0], report);
    let nodes = linux.into_iter().map(|(object, _)| {
        let name = &object.metadata.name;
        let mut node = Node::new(name, object.into(), assigned.get(&**name).unwrap_or(&proxies[0]));
        node.addresses
            .extend(object.status.addresses.iter().filter_map(|it| api::parse_address(&it.address)));
        Node { is_known: true, is_covered: assigned.contains_key(&**name), ..node }
    });
    Ok(nodes.collect())
}

/// The nodes that the endpoints name, and one that stands for the rest.
fn inferred(only: Option<&str>, services: &[Service], proxy: &Arc<Proxy>) -> Vec<Node> {
    let zones: BTreeMap<_, _> = services.iter().flat_map(|it| &it.slices).flat_map(|it| &it.zones).collect();
    let hosts = services.iter().flat_map(|it| it.endpoints()).map(|it| it.node_name.as_str());
    let hosts: BTreeSet<_> = hosts.filter(|name| !name.is_empty()).collect();
    let names = only.map_or_else(|| hosts.into_iter().chain([ANY_OTHER_NODE]).collect(), |name| vec![name]);
    let node = |name: &str| {
        let zone = zones.get(&name.to_owned()).map(ToString::to_string);
        Node::new(name, routing::Node { zone, ..routing::Node::default() }, proxy)
    };
    names.into_iter().map(node).collect()
}

impl Node {
    fn new(name: &str, node: routing::Node, proxy: &Arc<Proxy>) -> Self {
        let api_servers = proxy.api_servers.iter().filter_map(|url| url.address()).collect();
        let context = from_config::node_context(&proxy.config, &node, api_servers);
        Self {
            name: name.to_owned(),
            proxy: proxy.clone(),
            layout: from_config::layout(&proxy.config, &node),
            is_known: false,
            addresses: context.node_addresses.clone(),
            context,
            is_covered: false,
            object: node,
        }
    }

    /// Gives the node another proxy, and whatever follows from its settings.
    pub fn set_proxy(&mut self, proxy: &Arc<Proxy>) {
        let Self { proxy, layout, context, .. } = Self::new(&self.name, self.object.clone(), proxy);
        (self.proxy, self.layout, self.context) = (proxy, layout, context);
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.addresses.contains(&address)
    }

    /// Whether NodePorts are known to answer on all its addresses of this family.
    pub fn has_node_ports_everywhere(&self, is_ipv6: bool) -> bool {
        self.is_known && of_family(&self.layout.node_port_networks, is_ipv6).any(|it| it.prefix_len() == 0)
    }

    pub fn client(&self, origin: Origin, is_ipv6: bool) -> Client {
        let is_node = matches!(origin, Origin::Address(it) if self.has_address(it)) || origin == Origin::Node;
        let is_pod = match (self.pod_ranges(is_ipv6), self.sources(origin, is_ipv6)) {
            (Some(ranges), _) if ranges.is_empty() => None,
            (Some(ranges), Some(sources)) => Some(ranges.iter().any(|range| overlap(range, &sources))),
            // The proxy detects pods by their interface. Assume that the node's own pods use that interface.
            (None, Some(sources)) if matches!(origin, Origin::Address(_)) => {
                Some(!is_node && self.object.pod_networks.iter().any(|range| range.contains(&sources)))
            }
            _ => Some(origin == Origin::Pod),
        };
        Client { is_pod, is_node }
    }

    pub fn is_in_ranges(&self, origin: Origin, is_ipv6: bool, ranges: &[IpNet]) -> InRanges {
        let all_pods = || self.pod_ranges(is_ipv6)?.first().copied().filter(|_| origin == Origin::Pod);
        match self.sources(origin, is_ipv6).or_else(all_pods) {
            Some(sources) if ranges.iter().any(|range| range.contains(&sources)) => InRanges::Yes,
            Some(sources) if !ranges.iter().any(|range| overlap(range, &sources)) => InRanges::No,
            _ if ranges.is_empty() => InRanges::No,
            _ => InRanges::Partly,
        }
    }

    /// The ranges by which the proxy detects pods. `None` if it goes by interface, or if the ranges are unknown.
    fn pod_ranges(&self, is_ipv6: bool) -> Option<Vec<IpNet>> {
        let PodTraffic::Networks(ranges) = &self.layout.pods else { return None };
        let needs_node = *self.proxy.config.local_detector() == LocalDetector::NodeCidr;
        (!self.proxy.is_assumed && (self.is_known || !needs_node))
            .then(|| of_family(ranges, is_ipv6).collect())
    }

    /// The source addresses that a client may have, if they are known.
    fn sources(&self, origin: Origin, is_ipv6: bool) -> Option<IpNet> {
        match origin {
            Origin::Pod => of_family(&self.object.pod_networks, is_ipv6).next(),
            Origin::Node => self.addresses.iter().find(|it| it.is_ipv6() == is_ipv6).map(|it| (*it).into()),
            Origin::External => None,
            Origin::Address(address) => Some(address.into()),
        }
    }
}

pub fn of_family(networks: &[IpNet], is_ipv6: bool) -> impl Iterator<Item = IpNet> {
    networks.iter().copied().filter(move |network| network.addr().is_ipv6() == is_ipv6)
}

fn overlap(one: &IpNet, other: &IpNet) -> bool {
    one.contains(other) || other.contains(one)
}
