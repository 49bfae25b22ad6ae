//! The engine's inputs: the cluster as the watches report it, the configuration, and the layout that follows from
//! them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use client::{Event, ListPart};
use ipnet::IpNet;
use proxy_config::{Config, Mode};
use routing::{Node, NodeContext, Router, Service, ServiceName, Slice, SliceName};

use crate::input::HostState;
use dataplane::from_config;
use dataplane::{Layout, Sharing, Versions};
use host::features::Features;
use host::sysctls;

/// An earlier process's rules stay as they are until all of these have been listed. Treating a missing list as empty
/// would remove correct rules.
const REQUIRED: [&str; 4] = [NODE, SERVICES, SLICES, SERVICE_CIDRS];
const NODE: &str = "the Node";
const SERVICES: &str = "Services";
const SLICES: &str = "EndpointSlices";
const SERVICE_CIDRS: &str = "ServiceCIDRs";

pub struct View {
    pub router: Router,
    pub config: Arc<Config>,
    /// The Node as last seen. It is kept after the Node is deleted, since its pods may still be draining.
    node: Node,
    networks: BTreeMap<String, Vec<IpNet>>,
    /// The resource versions of the Services and of the slices in the router.
    versions: [Option<u64>; 2],
    pub api_servers: BTreeSet<SocketAddr>,
    /// Whether the client is connected to an API server. If not, nodegate's own rules may be the cause, so the
    /// layout is relaxed: a ServiceCIDR may cover a name server, an HTTP proxy, or an address that a server has
    /// moved to.
    pub is_connected: bool,
    pub host_state: HostState,
    can_hash: bool,
    can_count: bool,
    /// The kinds of object whose first list has not arrived yet.
    pub awaited: Vec<&'static str>,
    /// The system Services that the first list has not had so far. If it ends without them, they are gone.
    unlisted_services: HashSet<ServiceName>,
    /// The same for their slices.
    unlisted_slices: HashSet<SliceName>,
    /// The layout that follows from the other fields, as of the last [`Self::refresh`].
    pub layout: Layout,
    /// Whether the layout has changed since the last successful sync.
    pub is_layout_pending: bool,
}

impl View {
    /// `service_networks` are those in the existing rules. They stay until the ServiceCIDRs can be listed.
    pub fn new(
        config: Arc<Config>,
        host_state: HostState,
        features: &Features,
        service_networks: Vec<IpNet>,
    ) -> Self {
        let mut view = Self {
            router: Router::default(),
            config,
            node: Node::default(),
            networks: [(String::new(), service_networks)].into(),
            versions: [None; 2],
            api_servers: BTreeSet::new(),
            is_connected: true,
            host_state,
            can_hash: features.can_hash,
            can_count: features.can_count,
            awaited: REQUIRED.into(),
            unlisted_services: HashSet::new(),
            unlisted_slices: HashSet::new(),
            layout: Layout { can_reject: features.can_reject, ..Layout::default() },
            is_layout_pending: true,
        };
        view.router.collect_early_updates(true);
        view.refresh();
        view
    }

    /// Whether a partial sync has anything to write.
    pub fn has_changes(&self) -> bool {
        self.is_layout_pending || self.router.has_updates()
    }

    /// Returns how many Services changed.
    pub fn update_services(&mut self, event: Event<Service>) -> usize {
        self.awaited.retain(|list| *list != SERVICES);
        self.versions[0] = event.version();
        match event {
            Event::Listed(services, _) => self.router.replace_services(services),
            Event::Changed(metadata, service) => self.router.set_service((&metadata).into(), service).into(),
            Event::Unavailable { .. } => 0,
        }
    }

    /// Returns how many slices changed.
    pub fn update_slices(&mut self, event: Event<Slice>) -> usize {
        self.awaited.retain(|list| *list != SLICES);
        self.versions[1] = event.version();
        match event {
            Event::Listed(slices, _) => self.router.replace_slices(slices),
            Event::Changed(metadata, slice) => self.router.set_slice((&metadata).into(), slice).into(),
            Event::Unavailable { .. } => 0,
        }
    }

    /// Returns how many Services changed.
    pub fn add_services(&mut self, ListPart { records, version }: ListPart<Service>) -> usize {
        let mut changes = 0;
        for service in records {
            self.unlisted_services.remove(service.name());
            changes += usize::from(self.router.set_service(service.name().clone(), Some(service)));
        }
        if let Some(version) = version {
            self.unlisted_services.drain().for_each(|name| _ = self.router.set_service(name, None));
            self.awaited.retain(|list| *list != SERVICES);
            self.versions[0] = version.parse().ok();
        }
        changes
    }

    /// Returns how many slices changed.
    pub fn add_slices(&mut self, ListPart { records, version }: ListPart<Slice>) -> usize {
        let mut changes = 0;
        for slice in records {
            self.unlisted_slices.remove(slice.name());
            changes += usize::from(self.router.set_slice(slice.name().clone(), Some(slice)));
        }
        if let Some(version) = version {
            self.unlisted_slices.drain().for_each(|name| _ = self.router.set_slice(name, None));
            self.awaited.retain(|list| *list != SLICES);
            self.versions[1] = version.parse().ok();
        }
        changes
    }

    /// Adds the separately listed Services of the system. What the first lists say takes precedence, since the watches continue
    /// from those.
    pub fn add_system_services(&mut self, services: Vec<Service>, slices: Vec<Slice>) {
        for service in services {
            let name = service.name().clone();
            if self.awaited.contains(&SERVICES) && self.router.service(&name).is_none() {
                self.unlisted_services.insert(name.clone());
                self.router.set_service(name, Some(service));
            }
        }
        for slice in slices {
            if self.awaited.contains(&SLICES) && !self.router.has_slice(slice.name()) {
                self.unlisted_slices.insert(slice.name().clone());
                self.router.set_slice(slice.name().clone(), Some(slice));
            }
        }
    }

    /// Whether the Node, on which the layout and the choice of endpoints depend, has been looked up.
    pub fn knows_node(&self) -> bool {
        !self.awaited.contains(&NODE)
    }

    pub fn update_node(&mut self, node: Option<Node>) {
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

    pub fn update_service_cidrs(&mut self, event: Event<(String, Vec<IpNet>)>) {
        self.awaited.retain(|list| *list != SERVICE_CIDRS);
        match event {
            Event::Listed(all, _) => self.networks = all.into_iter().collect(),
            Event::Changed(_, Some((name, networks))) => drop(self.networks.insert(name, networks)),
            Event::Changed(metadata, None) => drop(self.networks.remove(&metadata.name)),
            Event::Unavailable { .. } => {}
        }
    }

    pub fn versions(&self) -> Option<Versions> {
        Some(Versions { services: self.versions[0]?, slices: self.versions[1]? })
    }

    /// The primary address of each family.
    pub fn node_addresses(&self) -> Vec<IpAddr> {
        from_config::node_addresses(&self.config, &self.node)
    }

    /// Recomputes the router's node context and the layout, after a change to anything but Services and slices.
    pub fn refresh(&mut self) {
        let context = from_config::node_context(&self.config, &self.node, self.api_servers.clone());
        self.router.set_node_context(NodeContext { cannot_hash: !self.can_hash, ..context });
        let layout = self.current_layout();
        self.is_layout_pending |= layout != self.layout;
        self.layout = layout;
    }

    fn current_layout(&self) -> Layout {
        let HostState { has_ipvs_leftovers, shared_mode } = self.host_state;
        let mut layout = Layout {
            guards_loopback: self.config.localhost_node_ports() || sysctls::routes_localnet(),
            service_networks: IpNet::aggregate(&self.networks.values().flatten().copied().collect()),
            has_ipvs_leftovers,
            can_reject: self.layout.can_reject,
            ..from_config::layout(&self.config, &self.node)
        };
        layout.watches_replies &= self.can_count;
        layout.counts_connections &= self.can_count;
        match &mut layout.sharing {
            Sharing::Iptables { is_written, .. } => *is_written = shared_mode.is_some(),
            // In nftables mode nothing is served until the shared rules confirm it, so do not switch to that mode
            // until they exist.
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
