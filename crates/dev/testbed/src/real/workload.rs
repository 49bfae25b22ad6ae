//! Backend pods and client pods.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use serde_json::{Value, json};

use super::connections::{Client, Connections};
use super::{BUSYBOX, RealCluster, RealNode};
use crate::{Family, Host, Object, Service, eventually};

const PORT: u16 = 8080;
/// Connect timeout while polling a new Service.
const POLL_TIMEOUT: Duration = Duration::from_millis(300);

/// In the namespace `default`, one pod on each node of the DaemonSets `backend`, which answers HTTP with its own
/// name, and `client`. They have the labels `app=backend` and `app=client`, a shell, and every toleration.
#[derive(Debug)]
pub struct Workload<'a> {
    cluster: &'a RealCluster,
    clients: Vec<Client>,
}

impl<'a> Workload<'a> {
    /// Starts the pods and waits until they run, for which they need no proxy.
    #[track_caller]
    pub fn start(cluster: &'a RealCluster) -> Self {
        cluster.api().create(daemon_set("backend", &["httpd", "-f", "-p", &PORT.to_string(), "-h", "/etc"]));
        cluster.api().create(daemon_set("client", &["sleep", "infinity"]));
        cluster.wait_for_pods("app=backend", 2);
        Self { cluster, clients: cluster.wait_for_pods("app=client", 2).iter().map(Client::new).collect() }
    }

    /// Creates a Service of the backends, waits until each client has reached each backend through it, and returns
    /// its address. Rules outlive a proxy, so only a new Service shows that a proxy is running.
    #[track_caller]
    pub fn add_service(&self, name: &str) -> SocketAddr {
        let address = cluster_address(&self.create(Service::new(name)));
        self.clients.iter().for_each(|client| self.wait_for_backends(client, address, 2));
        address
    }

    /// Has both clients connect to `address` again and again, until the result is dropped.
    pub fn keep_connecting(&self, address: SocketAddr) -> Connections {
        Connections::start(self.clients.iter().map(|client| (client, address)))
    }

    /// Creates `service` as a NodePort Service of the backends. Once it answers, both clients keep connecting to
    /// its ClusterIP, and `external` to its port on each node.
    #[track_caller]
    pub fn keep_connecting_from_all_sides(&self, service: Service, external: &Host) -> Connections {
        let (service, external) = (self.create(service.node_port()), Client::outside(external));
        let port = service.json()["spec"]["ports"][0]["nodePort"].as_u64().and_then(|it| it.try_into().ok());
        let on_node =
            |node: &RealNode| SocketAddr::new(node.ip(Family::V4), port.expect("it has a NodePort"));
        let routes: Vec<_> = (self.clients.iter().map(|client| (client, cluster_address(&service))))
            .chain(self.cluster.nodes().iter().map(|node| (&external, on_node(node))))
            .collect();
        routes.iter().for_each(|(client, address)| self.wait_for_backends(client, *address, 1));
        Connections::start(routes.into_iter())
    }

    fn create(&self, service: Service) -> Service {
        let spec = json!({"selector": {"app": "backend"}, "ports": [{"name": "http", "port": 80, "targetPort": PORT}]});
        self.cluster.api().create(service.spec(spec))
    }

    #[track_caller]
    fn wait_for_backends(&self, client: &Client, address: SocketAddr, count: usize) {
        let mut reached = BTreeSet::new();
        eventually(&format!("the client on {} reaches {count} backends at {address}", client.node), || {
            reached.insert(
                client.inside(|| Client::ask(address, POLL_TIMEOUT)).map_err(|error| error.to_string())?,
            );
            if reached.len() == count { Ok(()) } else { Err(format!("only {reached:?}")) }
        });
        // An attempt made before the rules existed leaves a conntrack entry without NAT for two minutes. Under any
        // proxy, a later connection from the same source port would fail. conntrack exits with 1 if nothing matches.
        let delete_entries = format!(
            "conntrack -D -p tcp --state SYN_SENT -d {} --dport {} 2>&1 || [ $? = 1 ]",
            address.ip(),
            address.port()
        );
        self.cluster.nodes().iter().for_each(|node| drop(node.shell(&delete_entries)));
    }
}

fn cluster_address(service: &Service) -> SocketAddr {
    SocketAddr::new(service.cluster_ip(Family::V4), 80)
}

fn daemon_set(name: &str, command: &[&str]) -> Value {
    let pod = json!({
        "containers": [{"name": name, "image": BUSYBOX, "command": command}],
        "terminationGracePeriodSeconds": 1,
        "tolerations": [{"operator": "Exists"}],
    });
    let labels = json!({"app": name});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "spec": spec}).named(name).in_namespace("default")
}
