//! A Service whose traffic shows which of its updates a proxy has applied.

use crate::{Api, Cluster, Echo, Endpoint, EndpointSlice, Failure, Family, Host, Service, eventually_eq};

const FIRST_PORT: u16 = 8000;

/// A TCP and UDP Service whose only endpoint is the gateway, at a new port after each update.
/// A cluster can have one.
#[derive(Debug)]
pub struct Canary {
    service: Service,
    backend: Host,
    port: u16,
    servers: Vec<Echo>,
}

impl Canary {
    /// Creates the Service and its slice.
    pub fn new(cluster: &Cluster) -> Self {
        let service = cluster.api().create(Service::new("canary").tcp("tcp", 80).udp("udp", 80));
        let backend = cluster.gateway().clone();
        let mut canary = Self { service, backend, port: FIRST_PORT, servers: Vec::new() };
        canary.update(cluster.api());
        canary
    }

    /// The Service as it was stored.
    pub fn service(&self) -> &Service {
        &self.service
    }

    /// The port of the latest update. Each is one higher than the one before.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Moves the endpoint to the next port, through `api`. The earlier ports keep answering.
    #[track_caller]
    pub fn update(&mut self, api: &Api) {
        self.port += 1;
        self.servers.push(self.backend.serve(self.port));
        let endpoint = Endpoint::new("canary", self.backend.ips(), self.backend.name(), "zone-0");
        api.apply(EndpointSlice::new(&self.service, Family::V4, self.port).endpoints([endpoint]));
    }

    /// The port that a connection from `node` reaches now.
    pub fn port_at(&self, node: &Host) -> Result<u16, Failure> {
        node.probe(self.service.cluster_targets()[0]).map(|answer| answer.port)
    }

    /// Waits until connections from `node` follow the latest update.
    #[track_caller]
    pub fn wait_at(&self, node: &Host) {
        let reached = || node.probe_once(self.service.cluster_targets()[0]).map(|answer| answer.port);
        eventually_eq(&format!("{} follows the latest update", node.name()), Ok(self.port), reached);
    }
}
