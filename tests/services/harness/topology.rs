//! The cluster, nodes and pods that scenarios reuse, one after another.

use std::net::IpAddr;
use std::sync::{LazyLock, OnceLock};

use testbed::{Cluster, DualStack, Echo, Family, Host, Node, Pod, Service, Target, eventually, ranges};

/// The port on which every backend listens.
pub const TARGET_PORT: u16 = 8080;
/// A second port on which every backend listens.
pub const OTHER_PORT: u16 = 9090;

/// Addresses for `externalIPs`, which no node owns.
pub static EXTERNAL_IP: LazyLock<DualStack<IpAddr>> = LazyLock::new(|| ranges::EXTERNAL.nth(10));
/// Addresses for a load balancer, which no node owns.
pub static BALANCER: LazyLock<DualStack<IpAddr>> = LazyLock::new(|| ranges::EXTERNAL.nth(20));

/// A cluster with two nodes.
pub struct Topology {
    pub cluster: Cluster,
    pub a: TestNode,
    pub b: TestNode,
}

/// A node and the hosts around it.
pub struct TestNode {
    /// Also a client, and a host-network backend.
    pub node: Node,
    /// Addresses that the node has but its Node object does not list.
    pub spare_ips: DualStack<IpAddr>,
    pub one: Pod,
    pub two: Pod,
    /// A client pod on a routed veth.
    pub client: Pod,
    /// A client pod on the node's bridge.
    pub bridged: Pod,
    /// A client outside the cluster, whose traffic to Services arrives at this node.
    pub external_client: Host,
    crowd: OnceLock<Vec<Pod>>,
    _servers: Vec<Echo>,
}

impl Topology {
    pub fn new() -> Self {
        let cluster = Cluster::start(1);
        // Whatever a proxy lets pass ends at the gateway. A server there can answer at any address, which
        // tells a packet that the proxy ignored from one that it dropped.
        let gateway = cluster.gateway();
        for range in ranges::SERVICES.into_iter().chain(ranges::EXTERNAL) {
            gateway.exec("ip", &["route", "add", "local", &range.to_string(), "dev", "lo"]);
        }
        gateway.namespace().set_sysctl("ipv6/ip_nonlocal_bind", "1").expect("let servers bind anywhere");
        let topology =
            Self { a: TestNode::new(&cluster, "a", 1), b: TestNode::new(&cluster, "b", 2), cluster };
        topology.check_every_path();
        topology
    }

    /// Shows that every client reaches every backend and the gateway while no proxy runs. A later drop is then
    /// the proxy's doing, and not that of a link that is still coming up.
    fn check_every_path(&self) {
        let (gateway, test_nodes) = (self.cluster.gateway(), [&self.a, &self.b]);
        let _server = gateway.serve(TARGET_PORT);
        let backends = test_nodes
            .into_iter()
            .flat_map(|test_node| [test_node.node.ips(), test_node.one.ips(), test_node.two.ips()]);
        let addresses: Vec<_> = backends.chain([gateway.ips()]).flatten().collect();
        for test_node in test_nodes {
            for client in test_node.clients().into_iter().chain([&*test_node.bridged]) {
                for target in addresses.iter().map(|ip| Target::udp(*ip, TARGET_PORT)) {
                    eventually(&format!("{} reaches {target}", client.name()), || client.probe_once(target));
                }
            }
        }
    }
}

impl TestNode {
    fn new(cluster: &Cluster, name: &str, number: u32) -> Self {
        let node = cluster.add_node(name);
        let spare_ips = ranges::EXTERNAL.nth(number);
        for ip in spare_ips {
            node.namespace().add_address("lo", ip.into()).expect("give a node a spare address");
        }
        let [one, two, client] = ["one", "two", "client"].map(|role| node.add_pod(&format!("{name}-{role}")));
        let external_client = cluster.add_external_client(&format!("{name}-external"), &node);
        let backends: [&Host; 3] = [&node, &one, &two];
        Self {
            _servers: backends
                .iter()
                .flat_map(|host| [host.serve(TARGET_PORT), host.serve(OTHER_PORT)])
                .collect(),
            bridged: node.add_bridged_pod(&format!("{name}-bridged")),
            crowd: OnceLock::new(),
            external_client,
            node,
            spare_ips,
            one,
            two,
            client,
        }
    }

    /// One client of each kind: a pod, the node itself and an external client.
    pub fn clients(&self) -> [&Host; 3] {
        [&self.client, &self.node, &self.external_client]
    }

    /// Many client pods, which are added when a scenario first needs them.
    pub fn crowd(&self) -> &[Pod] {
        let add = |number| self.node.add_pod(&format!("{}-crowd-{number}", self.node.name()));
        self.crowd.get_or_init(|| (0..24).map(add).collect())
    }

    /// The NodePorts of `service` on this node.
    pub fn node_ports(&self, service: &Service) -> Vec<Target> {
        let targets = service.node_port_targets(self.node.ips());
        assert!(!targets.is_empty(), "the Service has no NodePort to check");
        targets
    }

    /// Every frontend of an [`exposed`] Service but its ClusterIPs.
    pub fn external_frontends(&self, service: &Service) -> Vec<Target> {
        [self.node_ports(service), service.targets(*EXTERNAL_IP), service.targets(*BALANCER)].concat()
    }

    /// Every frontend of an [`exposed`] Service.
    pub fn frontends(&self, service: &Service) -> Vec<Target> {
        [service.cluster_targets(), self.external_frontends(service)].concat()
    }
}

/// A Service of both families with TCP and UDP on port 80, so that one check covers all four.
pub fn dual_stack(name: &str) -> Service {
    Service::new(name).families(&Family::BOTH).tcp("tcp", 80).udp("udp", 80)
}

/// Gives `service` every kind of frontend.
pub fn exposed(service: Service) -> Service {
    service.external_ips(*EXTERNAL_IP).load_balancer(*BALANCER)
}

pub fn tcp_and_udp(ips: impl IntoIterator<Item = IpAddr>, port: u16) -> Vec<Target> {
    ips.into_iter().flat_map(|ip| [Target::tcp(ip, port), Target::udp(ip, port)]).collect()
}
