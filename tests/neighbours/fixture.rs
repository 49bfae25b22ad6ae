//! The node on which a scenario runs. Each gets a new one, since iptables-legacy's tables cannot be deleted.

use std::cell::RefCell;
use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::Value;
use testbed::{
    Cluster, Echo, EndpointSlice, Failure, Family, Host, Iptables, Node, Object, Pod, Program, Proxy,
    Service, Target, eventually_eq,
};

pub const TARGET_PORT: u16 = 8080;

/// kube-proxy's mode, and the back end of iptables that everything on the node uses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Iptables,
    IptablesLegacy,
    Nftables,
}

impl Mode {
    pub const ALL: &[Self] = &[Self::Iptables, Self::IptablesLegacy, Self::Nftables];
    pub const IPTABLES: &[Self] = &[Self::Iptables, Self::IptablesLegacy];
    pub const LEGACY: &[Self] = &[Self::IptablesLegacy];
    pub const NFT_BACK_END: &[Self] = &[Self::Iptables, Self::Nftables];
    pub const NFTABLES: &[Self] = &[Self::Nftables];

    pub fn name(self) -> &'static str {
        match self {
            Self::Iptables => "iptables",
            Self::IptablesLegacy => "legacy",
            Self::Nftables => "nftables",
        }
    }

    pub fn back_end(self) -> Iptables {
        if self == Self::IptablesLegacy { Iptables::Legacy } else { Iptables::Nft }
    }
}

pub fn nodegate() -> Program {
    Program::Nodegate(env!("CARGO_BIN_EXE_nodegate").into())
}

pub struct Fixture<'c> {
    pub cluster: &'c Cluster,
    pub program: Program,
    pub mode: Mode,
    pub node: Node,
    pub client: Pod,
    /// The endpoint of Services.
    pub server: Pod,
    /// The pod to which other programs' DNAT rules point.
    pub other: Pod,
    pub external_client: Host,
    objects: RefCell<Vec<Value>>,
    _echoes: [Echo; 2],
}

impl<'c> Fixture<'c> {
    pub fn new(cluster: &'c Cluster, program: Program, mode: Mode) -> Self {
        static NUMBER: AtomicUsize = AtomicUsize::new(1);
        let node = cluster.add_node(&format!("node-{}", NUMBER.fetch_add(1, Ordering::Relaxed)));
        mode.back_end().hint(&node);
        let [client, server, other] = ["client", "server", "other"].map(|name| node.add_pod(name));
        Self {
            _echoes: [&server, &other].map(|pod| pod.serve(TARGET_PORT)),
            external_client: cluster.add_external_client("external", &node),
            objects: RefCell::default(),
            cluster,
            program,
            mode,
            node,
            client,
            server,
            other,
        }
    }

    pub fn is_nodegate(&self) -> bool {
        self.program != Program::KubeProxy
    }

    /// The proxy under test, once it has synced.
    #[track_caller]
    pub fn start(&self) -> Proxy {
        let mut proxy = self.proxy(self.program.clone());
        proxy.start().wait_until_synced();
        proxy
    }

    pub fn proxy(&self, program: Program) -> Proxy {
        let mut proxy = self.cluster.proxy(&self.node, program);
        proxy.set("mode", if self.mode == Mode::Nftables { "nftables" } else { "iptables" });
        proxy.iptables(self.mode.back_end());
        proxy
    }

    /// A dual-stack NodePort Service with TCP and UDP on port 80, not yet stored.
    pub fn service(&self, name: &str) -> Service {
        let name = format!("{name}-{}", self.node.name());
        Service::new(&name).families(&Family::BOTH).tcp("tcp", 80).udp("udp", 80).node_port()
    }

    /// Stores a Service whose endpoint is the server.
    pub fn deploy(&self, service: Service) -> Service {
        let service = self.store(service);
        self.set_endpoints(&service, &[&self.server]);
        service
    }

    /// Stores an object until the end of the scenario.
    pub fn store<T: Object>(&self, object: T) -> T {
        let stored = self.cluster.api().apply(object);
        self.forget(&stored);
        self.objects.borrow_mut().push(stored.json().clone());
        stored
    }

    pub fn delete(&self, object: &impl Object) {
        self.forget(object);
        self.cluster.api().delete(object);
    }

    fn forget(&self, object: &impl Object) {
        let uid = &object.json()["metadata"]["uid"];
        self.objects.borrow_mut().retain(|known| known["metadata"]["uid"] != *uid);
    }

    pub fn set_endpoints(&self, service: &Service, pods: &[&Pod]) {
        for family in Family::BOTH {
            let endpoints = pods.iter().map(|pod| pod.endpoint());
            self.store(EndpointSlice::new(service, family, TARGET_PORT).endpoints(endpoints));
        }
    }

    pub fn node_ports(&self, service: &Service) -> Vec<Target> {
        service.node_port_targets(self.node.ips())
    }

    /// Runs iptables for both families. `{other}`, `{node}` and `{pods}` stand for that family's address and
    /// port of the other pod, address of the node, and network of its pods.
    #[track_caller]
    pub fn iptables(&self, arguments: &str) {
        for family in Family::BOTH {
            let arguments = arguments
                .replace("{other}", &Target::tcp(self.other.ip(family), TARGET_PORT).address.to_string())
                .replace("{node}", &self.node.ip(family).to_string())
                .replace("{pods}", &self.node.pod_cidrs()[family].to_string());
            self.mode.back_end().run(&self.node, family, &arguments);
        }
    }

    pub fn saved(&self) -> String {
        self.mode.back_end().save(&self.node)
    }

    /// Sets the policy of `INPUT` to `DROP`, with the usual exceptions that let the node still use the network.
    pub fn drop_input_by_default(&self) {
        self.iptables("-A INPUT -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT");
        self.iptables("-A INPUT -i lo -j ACCEPT");
        self.iptables("-A INPUT -p ipv6-icmp -j ACCEPT");
        self.iptables("-P INPUT DROP");
    }
}

impl Drop for Fixture<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.objects.borrow().iter().for_each(|object| self.cluster.api().delete(object));
        }
    }
}

pub fn tcp_and_udp(ips: impl IntoIterator<Item = IpAddr>, port: u16) -> Vec<Target> {
    ips.into_iter().flat_map(|ip| [Target::tcp(ip, port), Target::udp(ip, port)]).collect()
}

/// Asserts that each target has this outcome now: the name of the host that answers, or the failure.
#[track_caller]
pub fn expect(client: &Host, targets: &[Target], expected: Result<&str, Failure>) {
    assert!(!targets.is_empty());
    for target in targets {
        // `probe` would wait a long time for TCP's retransmissions, while `probe_once` proves the drop.
        let outcome = if expected == Err(Failure::Dropped) {
            client.probe_once(*target)
        } else {
            client.probe(*target)
        };
        assert_eq!(
            outcome.map(|it| it.backend),
            expected.map(str::to_owned),
            "from {} to {target}",
            client.name()
        );
    }
}

/// Waits until each target has this outcome.
#[track_caller]
pub fn await_outcome(client: &Host, targets: &[Target], expected: Result<&str, Failure>) {
    assert!(!targets.is_empty());
    for target in targets {
        eventually_eq(&format!("from {} to {target}", client.name()), expected.map(str::to_owned), || {
            client.probe_once(*target).map(|it| it.backend)
        });
    }
}
