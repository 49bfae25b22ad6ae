//! The messages to and from the engine.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use client::Event;
use dataplane::Layout;
use ipnet::IpNet;
use proxy_config::{Config, Mode};
use routing::{Node, Service, Slice};

/// A message to the engine.
pub enum Input {
    Services(Event<Service>),
    Slices(Event<Slice>),
    Node(Option<Node>),
    /// Each ServiceCIDR is its name and its networks.
    ServiceCidrs(Event<(String, Vec<IpNet>)>),
    ApiServers(BTreeSet<SocketAddr>),
    /// Whether the client is connected to any API server.
    Connected(bool),
    Config(Arc<Config>),
    HostState(HostState),
    /// nodegate's shared rules were written or restored. UDP flows that began before that may go to the wrong
    /// endpoint.
    SharedRulesChanged,
    /// Another process may have changed nodegate's tables. The text is the cause, for the log.
    Drift(String),
}

/// The node's settings as of the last sync, which the engine publishes for the HTTP ports.
#[derive(Clone, Default, PartialEq)]
pub struct NodeSettings {
    pub node_addresses: Vec<IpAddr>,
    pub layout: Layout,
}

/// What the takeover thread knows about the host that affects nodegate's own tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostState {
    pub has_ipvs_leftovers: bool,
    /// The mode for which the shared rules were written. `None` while they cannot be written.
    pub shared_mode: Option<Mode>,
}
