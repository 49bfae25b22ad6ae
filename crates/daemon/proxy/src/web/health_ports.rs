//! Each Service's `healthCheckNodePort`, which tells its load balancer whether this node has endpoints.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use netfilter::Family;
use routing::{HealthCheck, ServiceName};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::events::Recorder;
use crate::health::Health;
use crate::input::NodeSettings;
use dataplane::Layout;
use dataplane::layout::all_addresses;
use runtime::server::{self, Connections, Response};

/// How often to try a port that is taken, and to look for new addresses of this machine.
const RECHECK: Duration = Duration::from_secs(5);

type Checks = HashMap<ServiceName, Vec<HealthCheck>>;
type Listener = (ServiceName, SocketAddr);

/// The health-check ports to keep open. Only a change of ports wakes the task that opens them; the endpoint counts
/// are read for each request.
#[derive(Clone)]
pub struct HealthPorts(watch::Sender<Checks>);

impl HealthPorts {
    pub fn start(
        node_settings: watch::Receiver<NodeSettings>,
        health: Arc<Health>,
        events: Recorder,
    ) -> Self {
        let ports = Self(watch::Sender::default());
        let listeners = Listeners {
            checks: ports.0.subscribe(),
            node_settings,
            health,
            events,
            connections: Connections::default(),
        };
        tokio::spawn(listeners.run());
        ports
    }

    pub fn serves(&self, service: &ServiceName) -> bool {
        self.0.borrow().contains_key(service)
    }

    /// The ports of IPv4 and of IPv6.
    pub fn numbers(&self) -> [BTreeSet<u16>; 2] {
        let all = self.0.borrow();
        let ports =
            |is_ipv6| all.values().flatten().filter(|it| it.is_ipv6 == is_ipv6).map(|it| it.port).collect();
        [false, true].map(ports)
    }

    /// Replaces the checks of these Services. Returns whether any port changed.
    pub fn update(&self, changes: Checks) -> bool {
        let ports = |checks: &[HealthCheck]| {
            checks.iter().map(|check| (check.is_ipv6, check.port)).collect::<Vec<_>>()
        };
        self.0.send_if_modified(|all| {
            let mut ports_changed = false;
            for (service, checks) in changes {
                ports_changed |= ports(&all.remove(&service).unwrap_or_default()) != ports(&checks);
                if !checks.is_empty() {
                    all.insert(service, checks);
                }
            }
            ports_changed
        })
    }
}

/// The task that opens and closes the ports.
struct Listeners {
    checks: watch::Receiver<Checks>,
    node_settings: watch::Receiver<NodeSettings>,
    health: Arc<Health>,
    events: Recorder,
    connections: Connections,
}

impl Listeners {
    async fn run(mut self) {
        let mut open: HashMap<Listener, JoinHandle<()>> = HashMap::new();
        let mut failing = HashSet::new();
        loop {
            let wanted = self.wanted();
            let unwanted: Vec<_> = open.extract_if(|listener, _| !wanted.contains(listener)).collect();
            for (_, task) in unwanted {
                task.abort();
                // Wait until the port is closed, since another Service may want it next.
                let _ = task.await;
            }
            failing.retain(|listener| wanted.contains(listener));
            for listener in wanted {
                if open.contains_key(&listener) {
                    continue;
                }
                match self.open(listener.clone()) {
                    Ok(task) => drop(open.insert(listener, task)),
                    Err(error) if failing.insert(listener.clone()) => {
                        let (service, address) = listener;
                        let note = format!(
                            "Cannot open {address}, the health-check port of Service {service}: {error}; free it"
                        );
                        self.events.warn_of_node("FailedToStartServiceHealthcheck", &note);
                    }
                    Err(_) => {}
                }
            }
            let has_checks = !self.checks.borrow().is_empty();
            tokio::select! {
                Ok(()) = self.checks.changed() => {}
                Ok(()) = self.node_settings.changed() => {}
                () = tokio::time::sleep(RECHECK), if has_checks => {}
                else => return,
            }
        }
    }

    fn wanted(&self) -> HashSet<Listener> {
        if self.checks.borrow().is_empty() {
            return HashSet::new();
        }
        let addresses = addresses(&self.node_settings.borrow().layout);
        let mut wanted = HashSet::new();
        for (service, checks) in self.checks.borrow().iter() {
            for check in checks {
                let of_family = addresses.iter().filter(|address| address.is_ipv6() == check.is_ipv6);
                wanted.extend(
                    of_family.map(|address| (service.clone(), SocketAddr::new(*address, check.port))),
                );
            }
        }
        wanted
    }

    fn open(&self, (service, address): Listener) -> std::io::Result<JoinHandle<()>> {
        let (checks, health) = (self.checks.clone(), Arc::clone(&self.health));
        let answer = move |_: &str| {
            let checks = checks.borrow();
            let check =
                checks.get(&service).into_iter().flatten().find(|check| check.is_ipv6 == address.is_ipv6());
            answer(&service, check.map_or(0, |check| check.local_endpoints), health.is_live())
        };
        Ok(tokio::spawn(server::serve(server::listen(address, false)?, self.connections.clone(), answer)))
    }
}

/// The addresses to listen on: the wildcard in a family where NodePorts answer on every address, and otherwise each
/// address on which they answer.
fn addresses(layout: &Layout) -> Vec<IpAddr> {
    let wildcards =
        Family::ALL.map(all_addresses).into_iter().filter(|all| layout.node_port_networks.contains(all));
    let wildcards: Vec<_> = wildcards.map(|all| all.addr()).collect();
    let mut addresses = client::local_addresses();
    addresses.retain(|it| {
        layout.has_node_ports_on(*it) && wildcards.iter().all(|wildcard| wildcard.is_ipv6() != it.is_ipv6())
    });
    [addresses, wildcards].concat()
}

fn answer(service: &ServiceName, local_endpoints: usize, is_live: bool) -> Response {
    let (namespace, name) = service.parts();
    let (namespace, name) = (serde_json::Value::from(namespace), serde_json::Value::from(name));
    let body = format!(
        "{{\n\t\"service\": {{\n\t\t\"namespace\": {namespace},\n\t\t\"name\": {name}\n\t}},\n\
         \t\"localEndpoints\": {local_endpoints},\n\t\"serviceProxyHealthy\": {is_live}\n}}"
    );
    let mut response = server::health_response(local_endpoints > 0 && is_live, body);
    response.headers_mut().insert("x-load-balancing-endpoint-weight", local_endpoints.into());
    response
}
