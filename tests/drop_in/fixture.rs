//! One node with a client and two servers, and a Service between them.

use std::path::PathBuf;

use testbed::{
    Cluster, Echo, EndpointSlice, Family, Host, Node, Pod, Program, Proxy, Service, Target, eventually,
    eventually_eq,
};

pub const BINARY: &str = env!("CARGO_BIN_EXE_nodegate");
pub const TARGET_PORT: u16 = 8080;

pub struct Fixture {
    pub cluster: Cluster,
    pub node: Node,
    pub client: Pod,
    pub servers: [Pod; 2],
    /// A dual-stack NodePort Service that starts with the first server.
    pub web: Service,
    _echoes: [Echo; 2],
}

/// Runs `test` on a new fixture, in sealed namespaces.
pub fn with_fixture(test: impl FnOnce(&Fixture)) {
    testbed::sealed(|| {
        let cluster = Cluster::start(1);
        let node = cluster.add_node("node-1");
        let (client, servers) = (node.add_pod("client"), ["first", "second"].map(|name| node.add_pod(name)));
        let _echoes = [&servers[0], &servers[1]].map(|server| server.serve(TARGET_PORT));
        let web =
            cluster.api().create(Service::new("web").tcp("http", 80).families(&Family::BOTH).node_port());
        let fixture = Fixture { cluster, node, client, servers, web, _echoes };
        fixture.set_endpoints(&fixture.web, &fixture.servers[..1]);
        test(&fixture);
    });
}

impl Fixture {
    pub fn nodegate(&self) -> Proxy {
        self.cluster.proxy(&self.node, Program::Nodegate(PathBuf::from(BINARY)))
    }

    pub fn started(&self) -> Proxy {
        let mut proxy = self.nodegate();
        proxy.start().wait_until_synced();
        proxy
    }

    /// Makes these pods a Service's endpoints.
    pub fn set_endpoints(&self, service: &Service, pods: &[Pod]) {
        for family in service.cluster_ips().into_iter().map(Family::of) {
            let slice = EndpointSlice::new(service, family, TARGET_PORT);
            self.cluster.api().apply(slice.endpoints(pods.iter().map(Pod::endpoint)));
        }
    }

    /// Waits until the client reaches this server through every ClusterIP of `service`.
    #[track_caller]
    pub fn await_answer(&self, service: &Service, server: &str) {
        for target in service.cluster_targets() {
            await_backend(&self.client, target, server);
        }
    }

    pub fn ruleset(&self) -> String {
        self.node.exec("nft", &["list", "ruleset"])
    }

    /// Waits for an Event with this reason, and returns it.
    #[track_caller]
    pub fn await_event(&self, reason: &str) -> serde_json::Value {
        eventually(&format!("an Event {reason}"), || {
            let list = self.cluster.api().get("/apis/events.k8s.io/v1/events");
            list["items"]
                .as_array()
                .unwrap()
                .iter()
                .find(|event| event["reason"] == reason)
                .cloned()
                .ok_or("none")
        })
    }
}

#[track_caller]
pub fn await_backend(client: &Host, target: Target, server: &str) {
    eventually_eq(&format!("{target:?} answers"), Ok(server.to_owned()), || {
        client.probe_once(target).map(|it| it.backend)
    });
}

/// The value of a series. `series` includes its labels, exactly as `/metrics` prints them.
pub fn metric(proxy: &Proxy, series: &str) -> Option<f64> {
    let text = proxy.get(Proxy::METRICS_PORT, "/metrics").ok()?.body;
    text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}
