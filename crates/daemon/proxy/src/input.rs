//! The messages to and from the engine.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, mpsc};

use client::{Event, ListPart};
use dataplane::{Dataplane, Layout, Suspects, TableSnapshot, sets};
use ipnet::IpNet;
use netfilter::Protocol;
use proxy_config::{Config, Mode};
use routing::{Ejection, Frontend, Load, Node, Router, Service, ServiceName, Slice};

use crate::health::Health;

/// Sends messages to the engine. [`Health`] counts them, so an engine that has stopped taking any is found out.
#[derive(Clone)]
pub struct Inputs(mpsc::Sender<Input>, Arc<Health>);

impl Inputs {
    pub fn channel(health: Arc<Health>) -> (Self, mpsc::Receiver<Input>) {
        let (sender, receiver) = mpsc::channel();
        (Self(sender, health), receiver)
    }

    pub fn send(&self, input: Input) {
        self.1.note_input_sent();
        // The engine runs until the process exits.
        let _ = self.0.send(input);
    }

    /// Runs `question` on the engine's thread, so it must be quick. `None` while the engine has no routes.
    pub fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(Routes<'_>) -> T + Send + 'static,
    ) -> Option<T> {
        let (sender, answer) = mpsc::channel();
        self.send(Input::Question(Box::new(move |routes| _ = sender.send(question(routes)))));
        answer.recv().ok()
    }
}

/// What the engine lets other threads read.
pub struct Routes<'a> {
    pub router: &'a Router,
    pub dataplane: &'a Dataplane,
    pub layout: &'a Layout,
}

impl Routes<'_> {
    /// The frontend that takes new connections to `destination`, on a node that has `own_addresses`.
    pub fn frontend_at(
        &self,
        protocol: Protocol,
        destination: SocketAddr,
        own_addresses: &HashSet<IpAddr>,
    ) -> Option<Frontend> {
        let ([address, node_port], ip) = (sets::candidates(protocol, destination)?, destination.ip());
        let has_node_ports =
            (ip.is_loopback() || own_addresses.contains(&ip)) && self.layout.answers_node_ports_on(ip);
        [address]
            .into_iter()
            .chain(has_node_ports.then_some(node_port))
            .find(|it| self.dataplane.has_route(*it))
    }
}

/// A message to the engine.
pub enum Input {
    Services(Event<Service>),
    Slices(Event<Slice>),
    /// Part of the first list of Services.
    ServicePart(ListPart<Service>),
    /// Part of the first list of slices.
    SlicePart(ListPart<Slice>),
    /// The `kubernetes` Service or those of `kube-system`, with their slices, from a short list of their own.
    SystemServices(Vec<Service>, Vec<Slice>),
    Node(Option<Node>),
    /// Each ServiceCIDR is its name and its networks.
    ServiceCidrs(Event<(String, Vec<IpNet>)>),
    /// The open connections of the `least-connections` Services that have any.
    Loads(HashMap<ServiceName, Load>),
    /// The endpoints to avoid. They are sent again every second, or the ejections lapse.
    Ejections(HashMap<ServiceName, Vec<Ejection>>),
    /// See [`Inputs::ask`].
    Question(Box<dyn FnOnce(Routes<'_>) + Send>),
    ApiServers(BTreeSet<SocketAddr>),
    /// Whether the client is connected to any API server.
    Connected(bool),
    Config(Arc<Config>),
    HostState(HostState),
    /// nodegate's shared rules were written or restored. UDP flows that began before that may go to the wrong
    /// endpoint.
    SharedRulesChanged,
    /// Another process touched these parts of nodegate's tables. The text is the cause, for the log.
    Edited(String, Suspects),
    /// Events were lost, for this cause, so anything in nodegate's tables may have changed.
    EventsLost(String),
    /// The reader has read the tables.
    TablesRead(Listing),
}

/// nodegate's tables as the reader found them.
pub struct Listing {
    /// Why it was asked to read them.
    pub cause: String,
    pub started: std::time::Instant,
    pub tables: Result<Vec<TableSnapshot>, netfilter::Error>,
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
