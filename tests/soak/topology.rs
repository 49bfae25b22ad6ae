//! Two API servers and one node, with its clients and one backend pod that holds the addresses of many.

use std::net::IpAddr;

use ipnet::IpNet;
use testbed::{
    Api, ApiServer, Cluster, DualStack, Echo, Endpoint, EndpointSlice, Family, Host, Node, Pod, Service,
    Target,
};

/// Enough endpoints for the data plane's highest tier.
pub const POOL: usize = 140;
/// The first few also answer on [`STEADY_PORT`].
pub const STEADY_POOL: usize = 12;
/// Untouched Services have a target port of their own, so that a misrouted connection is noticed.
pub const STEADY_PORT: u16 = 8081;
pub const CHANGING_PORT: u16 = 8080;
/// The server that watches Services and slices in etcd itself, where a compaction expires them at once.
pub const UNCACHED: usize = 1;

/// TCP would hide a lost SYN by sending it again, so a client lets only the first one out.
const ONE_SYN: &str = "table inet one-syn {
    set sent { type inet_service; flags dynamic, timeout; timeout 60s; }
    chain output {
        type filter hook output priority 0;
        tcp flags == syn tcp sport @sent drop
        tcp flags == syn add @sent { tcp sport }
    }
}";

pub struct Topology {
    pub cluster: Cluster,
    pub node: Node,
    pub pod: Pod,
    pub external: Host,
    /// Ready endpoints on the node, all of which answer all the time.
    pub pool: Vec<Endpoint>,
    backend: Pod,
    _echo: Echo,
}

impl Topology {
    pub fn start() -> Self {
        let mut index = 0..;
        let cluster = Cluster::start_with(2, |server| {
            if index.next() == Some(UNCACHED) {
                server.set_flag("watch-cache-sizes", "services#0,endpointslices.discovery.k8s.io#0");
            }
        });
        let node = cluster.add_node("worker");
        let (backend, pod) = (node.add_pod("backend"), node.add_pod("client"));
        let external = cluster.add_external_client("external", &node);
        for client in [&*pod, &external] {
            client.exec("nft", &[ONE_SYN]);
        }

        let addresses: Vec<_> = (100..).take(POOL).map(|offset| node.pod_cidrs().nth(offset)).collect();
        for family in Family::BOTH {
            let (network, via) = (node.pod_cidrs()[family].to_string(), backend.ip(family).to_string());
            node.exec("ip", &["route", "add", &network, "via", &via]);
        }
        for address in addresses.iter().copied().flatten() {
            backend.namespace().add_address("eth0", IpNet::from(address)).expect("address the backend");
        }
        let listeners = |addresses: &[DualStack<IpAddr>], port| -> Vec<_> {
            let ips = addresses.iter().copied().flatten();
            ips.flat_map(|ip| [Target::tcp(ip, port), Target::udp(ip, port)]).collect()
        };
        let echo = backend.serve_at(
            [listeners(&addresses, CHANGING_PORT), listeners(&addresses[..STEADY_POOL], STEADY_PORT)]
                .concat(),
        );
        let endpoint = |(number, ips)| Endpoint::new(&format!("pod-{number}"), ips, node.name(), node.zone());
        let pool = addresses.into_iter().enumerate().map(endpoint).collect();
        Self { cluster, node, pod, external, pool, backend, _echo: echo }
    }

    /// The kernels' counts of packets that they dropped or did not expect, to explain a failed connection.
    pub fn drop_counters(&self) -> String {
        let patterns = [
            "*Challenge*",
            "*Retrans*",
            "*AttemptFails",
            "*Unreach*",
            "*Drop*",
            "*Discard*",
            "*Overflow*",
            "*NoRoutes",
            "*Err*",
        ];
        let counters =
            |host: &Host| host.exec("nstat", &[&["--ignore", "--noupdate"][..], &patterns].concat());
        let hosts = [&*self.pod, &self.external, &*self.node, &*self.backend];
        let all = String::from_iter(hosts.map(|host| format!("{}: {}", host.name(), counters(host))));
        all + &self.node.exec("conntrack", &["--stats"])
    }

    pub fn server(&self, index: usize) -> &ApiServer {
        &self.cluster.servers()[index]
    }
}

/// Makes these the endpoints of `service` in each of its families.
pub fn set_endpoints(api: &Api, service: &Service, port: u16, endpoints: &[Endpoint]) {
    for slice in slices(service, port) {
        api.apply(slice.endpoints(endpoints.iter().cloned()));
    }
}

/// An empty slice for each family of `service`. A Service without a ClusterIP gets an IPv4 slice.
pub fn slices(service: &Service, port: u16) -> Vec<EndpointSlice> {
    let mut families: Vec<_> = service.cluster_ips().into_iter().map(Family::of).collect();
    families.extend(families.is_empty().then_some(Family::V4));
    families.into_iter().map(|family| EndpointSlice::new(service, family, port)).collect()
}
