//! What the engine knows: the cluster as the watches report it, the configuration, and the layout that follows.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use client::Event;
use ipnet::IpNet;
use proxy_config::{Config, Mode};
use routing::{Node, Router, Service, Slice};

use crate::takeover::Conditions;
use dataplane::from_config;
use dataplane::{Layout, Sharing};
use host::sysctls;

/// The lists without which nothing is written: an empty one would remove rules that are right.
const REQUIRED: [&str; 4] = [NODE, SERVICES, SLICES, NETWORKS];
const NODE: &str = "the Node";
const SERVICES: &str = "Services";
const SLICES: &str = "EndpointSlices";
const NETWORKS: &str = "ServiceCIDRs";

pub struct View {
    pub router: Router,
    pub config: Arc<Config>,
    /// As last seen. A deleted Node keeps its addresses while its pods drain.
    node: Node,
    networks: BTreeMap<String, Vec<IpNet>>,
    pub api_servers: BTreeSet<SocketAddr>,
    /// Without a connection to an API server, our own rules may be what is in the way. A ServiceCIDR can cover a name
    /// server, a forward proxy, or an address that a server has moved to.
    pub is_connected: bool,
    pub conditions: Conditions,
    pub awaited: Vec<&'static str>,
}

impl View {
    pub fn new(config: Arc<Config>, conditions: Conditions) -> Self {
        Self {
            router: Router::default(),
            config,
            node: Node::default(),
            networks: BTreeMap::new(),
            api_servers: BTreeSet::new(),
            is_connected: true,
            conditions,
            awaited: REQUIRED.into(),
        }
    }

    /// Returns how many Services changed.
    pub fn take_services(&mut self, event: Event<Service>) -> usize {
        self.awaited.retain(|list| *list != SERVICES);
        match event {
            Event::Listed(services) => self.router.replace_services(services),
            Event::Changed(metadata, service) => self.router.set_service((&metadata).into(), service).into(),
            Event::Unavailable => 0,
        }
    }

    /// Returns how many slices changed.
    pub fn take_slices(&mut self, event: Event<Slice>) -> usize {
        self.awaited.retain(|list| *list != SLICES);
        match event {
            Event::Listed(slices) => self.router.replace_slices(slices),
            Event::Changed(metadata, slice) => self.router.set_slice((&metadata).into(), slice).into(),
            Event::Unavailable => 0,
        }
    }

    pub fn take_node(&mut self, node: Option<Node>) {
        self.awaited.retain(|list| *list != NODE);
        let Some(node) = node else { return };
        if (&node.addresses, &node.pod_networks) != (&self.node.addresses, &self.node.pod_networks) {
            tracing::info!(
                "The Node has the addresses {:?} and the pod ranges {:?}",
                node.addresses,
                node.pod_networks
            );
        }
        self.node = node;
    }

    pub fn take_networks(&mut self, event: Event<(String, Vec<IpNet>)>) {
        self.awaited.retain(|list| *list != NETWORKS);
        match event {
            Event::Listed(all) => self.networks = all.into_iter().collect(),
            Event::Changed(_, Some((name, networks))) => drop(self.networks.insert(name, networks)),
            Event::Changed(metadata, None) => drop(self.networks.remove(&metadata.name)),
            Event::Unavailable => {}
        }
    }

    /// The primary address of each family.
    pub fn node_addresses(&self) -> Vec<IpAddr> {
        from_config::node_addresses(&self.config, &self.node)
    }

    /// Tells the router of changes to anything but Services and slices.
    pub fn update_surroundings(&mut self) {
        self.router.set_node_context(from_config::node_context(
            &self.config,
            &self.node,
            self.api_servers.clone(),
        ));
    }

    pub fn layout(&self, can_reject: bool) -> Layout {
        let Conditions { has_ipvs_leftovers, shared_mode } = self.conditions;
        let mut layout = Layout {
            guards_loopback: self.config.localhost_node_ports() || sysctls::routes_localnet(),
            service_networks: IpNet::aggregate(&self.networks.values().flatten().copied().collect()),
            has_ipvs_leftovers,
            can_reject,
            ..from_config::layout(&self.config, &self.node)
        };
        match &mut layout.sharing {
            Sharing::Iptables { is_written, .. } => *is_written = shared_mode.is_some(),
            // In nftables mode nothing is served until the shared rules confirm it, so a change to it waits for them.
            sharing if shared_mode != Some(Mode::Nftables) => *sharing = Sharing::Nothing,
            _ => {}
        }
        if !self.is_connected {
            layout.drops_unallocated = false;
            layout.unreachable_servers.extend(&self.api_servers);
        }
        let needed: BTreeSet<_> =
            self.api_servers.iter().map(SocketAddr::ip).chain(self.node.addresses.iter().copied()).collect();
        let is_covered = |address: &IpAddr| layout.service_networks.iter().any(|it| it.contains(address));
        layout.exempt_addresses = needed.into_iter().filter(is_covered).collect();
        layout
    }
}
