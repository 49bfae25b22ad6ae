//! Tries each path on one node.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1 as core;
use model::{KUBE_SYSTEM, Query, placement};
use node_pods::{PodError, Runner, RunningPod};
use parking_lot::Mutex;

use crate::cause::{self, Evidence};
use crate::on_node::echo::{self, PORTS};
use crate::on_node::probe::{Probe, Protocol, Reply};
use crate::path::{Client, Family, Kind, Outcome, Path, PathResult};
use crate::peers::Peers;
use crate::pods::{self, NodePods, address};
use crate::service::{LOCAL_PORT, REMOTE_PORT, Service};

/// For how long a path is tried once the proxy has had its time to write the rules.
const SETTLED_TIMEOUT: Duration = Duration::from_secs(5);
/// For how long a peer is waited for, before another is preferred.
const PEER_TIMEOUT: Duration = Duration::from_secs(2);
/// The paths, in the order in which they are tried. The change of endpoints comes before most, so that they meet the
/// rules of the proxy that runs now, and not those that an earlier proxy left.
const ROUNDS: [&[Kind]; 3] = [
    &[Kind::ClusterIp],
    &[Kind::EndpointChange],
    &[Kind::NodePort, Kind::OtherPod, Kind::Hairpin, Kind::Udp, Kind::Dns],
];

/// What the checks of all nodes share.
pub struct Traffic {
    /// Being first, they are deleted before their owner.
    peers: Mutex<Peers>,
    has_dns: bool,
    runner: Runner,
}

/// One node's pods and Service, with which its paths can be tried again and again.
pub struct NodeTraffic<'a> {
    service: Service,
    own: Arc<NodePods>,
    /// The node with the Service's endpoint. If there is no other, this is the node itself.
    remote: Arc<NodePods>,
    has_run: bool,
    traffic: &'a Traffic,
}

impl Traffic {
    /// Starts the peers, on the first of `nodes` that are ready. Fails if that shows that no pod of the image can run.
    pub fn start<'a>(
        runner: Runner,
        nodes: impl Iterator<Item = &'a placement::Node>,
    ) -> Result<Self, PodError> {
        let mut peers =
            Peers::new(nodes.filter(|node| node.is_ready).map(|node| node.name.clone()).collect());
        peers.current(&runner)?;
        let dns = Query::<core::Service>::within(KUBE_SYSTEM).labelled([("k8s-app", "kube-dns")]);
        Ok(Self { peers: peers.into(), has_dns: runner.api.first(&dns)?.is_some(), runner })
    }

    /// Starts the node's pods, and creates its Service.
    pub fn on_node(&self, node: &str) -> Result<NodeTraffic<'_>, PodError> {
        self.runner.renew()?;
        let peers = self.peers.lock().current(&self.runner)?;
        let own = match peers.iter().find(|it| it.node == node) {
            Some(peer) => Arc::clone(peer),
            None => Arc::new(NodePods::start(&self.runner, node)?),
        };
        let remote = Arc::clone(peers.iter().find(|it| it.node != node).unwrap_or(&own));
        Ok(NodeTraffic {
            service: Service::create(&self.runner, &own, &remote)?,
            own,
            remote,
            has_run: false,
            traffic: self,
        })
    }
}

impl NodeTraffic<'_> {
    /// Tries every path. The proxy gets `timeout` to take up the Service, and again to follow a change.
    pub fn run(&mut self, timeout: Duration) -> Result<Vec<PathResult>, PodError> {
        let (runner, paths) = (&self.traffic.runner, self.paths());
        self.remote = self.choose_peer()?;
        let (mut replies, mut skipped) = (BTreeMap::new(), BTreeMap::new());
        for kinds in ROUNDS {
            let (_, port) = self.service.endpoint;
            let other_port = PORTS[usize::from(port == PORTS[0])];
            self.service.set_endpoint(
                runner,
                &self.remote,
                if kinds == [Kind::EndpointChange] { other_port } else { port },
            )?;
            let mut by_client = BTreeMap::<_, Vec<_>>::new();
            for path in paths.iter().filter(|path| kinds.contains(&path.kind)) {
                match self.probe_for(*path, &replies) {
                    Ok(probe) => by_client.entry(path.from).or_default().push((*path, probe)),
                    Err(reason) => drop(skipped.insert(*path, reason)),
                }
            }
            let timeout = if kinds.len() == 1 { timeout } else { SETTLED_TIMEOUT };
            let batches = model::parallel(&Vec::from_iter(by_client), |(client, probes)| {
                let (paths, probes): (Vec<_>, _) = probes.iter().cloned().unzip();
                pods::probe(self.pod_of(*client), probes, timeout)
                    .map(|replies| paths.into_iter().zip(replies))
            });
            replies.extend(batches.into_iter().collect::<Result<Vec<_>, _>>()?.into_iter().flatten());
        }
        self.has_run = true;
        let evidence = Evidence::gather(replies, &self.own, &self.remote);
        let result = |path: Path| {
            let reason =
                skipped.get(&path).map_or("the node's settings cannot be read", String::as_str).to_owned();
            PathResult {
                path,
                outcome: cause::judge(path, &evidence).unwrap_or(Outcome::NotChecked { reason }),
            }
        };
        Ok(paths.into_iter().map(result).collect())
    }

    /// The first peer that the node reaches without a Service, or else the first of all.
    fn choose_peer(&self) -> Result<Arc<NodePods>, PodError> {
        let mut peers = self.traffic.peers.lock().current(&self.traffic.runner)?;
        peers.retain(|peer| peer.node != self.own.node);
        for peer in peers.iter().filter(|_| peers.len() > 1) {
            let is_reachable = |ip: &&_| address(&self.own.on_host, Family::of(**ip)).is_some();
            let direct = |ip: &_| probe_of(peer, Protocol::Tcp, (*ip, PORTS[0]).into(), &PORTS);
            let probes = peer.server.addresses.iter().filter(is_reachable).map(direct).collect();
            if pods::probe(&self.own.on_host, probes, PEER_TIMEOUT)?.iter().all(|it| *it == Reply::Answered) {
                return Ok(Arc::clone(peer));
            }
        }
        Ok(Arc::clone(peers.first().unwrap_or(&self.own)))
    }

    fn paths(&self) -> Vec<Path> {
        let mut paths = Vec::new();
        for (index, family) in self.service.cluster_ips.iter().map(|ip| Family::of(*ip)).enumerate() {
            let is_in_use = address(&self.own.server, family).is_some();
            paths.extend((is_in_use && !self.has_run).then_some(Path {
                kind: Kind::Forwarding,
                from: Client::Node,
                family,
            }));
            // A pod's resolver has one address, of the cluster's first family.
            let kinds = ROUNDS
                .concat()
                .into_iter()
                .filter(|kind| *kind != Kind::Dns || self.traffic.has_dns && index == 0);
            paths.extend(
                kinds.flat_map(|kind| [Client::Node, Client::Pod].map(|from| Path { kind, from, family })),
            );
            paths.push(Path { kind: Kind::NodePort, from: Client::OtherNode, family });
        }
        paths
    }

    fn pod_of(&self, client: Client) -> &RunningPod {
        match client {
            Client::Node => &self.own.on_host,
            Client::Pod => &self.own.server,
            Client::OtherNode => &self.remote.on_host,
        }
    }

    /// The probe that tries `path`, or why there is none. `earlier` holds the replies so far.
    fn probe_for(&self, path: Path, earlier: &BTreeMap<Path, Reply>) -> Result<Probe, String> {
        let Path { kind, from, family } = path;
        let address_of =
            |pod, whose| address(pod, family).ok_or(format!("{whose} has no {family:?} address"));
        address_of(self.pod_of(from), if from == Client::Pod { "a pod" } else { "the node" })?;
        if self.remote.node == self.own.node && (kind == Kind::OtherPod || from == Client::OtherNode) {
            return Err("no other node runs a pod of the check".to_owned());
        }
        let server = if kind == Kind::Hairpin { &self.own } else { &self.remote };
        let server_address = address_of(&server.server, "a pod")?;
        let cluster_ip = self.service.cluster_ips.iter().find(|ip| Family::of(**ip) == family);
        let cluster_ip = *cluster_ip.ok_or("the Service has no such ClusterIP")?;
        let target = match kind {
            Kind::EndpointChange
                if earlier.get(&Path { kind: Kind::ClusterIp, ..path }) != Some(&Reply::Answered) =>
            {
                return Err("the ClusterIP did not answer before the change".to_owned());
            }
            Kind::NodePort => {
                let port = self
                    .service
                    .node_port
                    .as_ref()
                    .map_err(|error| format!("no NodePort was given: {error}"))?;
                (address_of(&self.own.on_host, "the node")?, *port)
            }
            Kind::OtherPod => (server_address, PORTS[0]),
            Kind::Hairpin => (cluster_ip, LOCAL_PORT),
            _ => (cluster_ip, REMOTE_PORT),
        };
        let protocol = match kind {
            Kind::Udp => Protocol::Udp,
            Kind::Dns => Protocol::Dns,
            _ => Protocol::Tcp,
        };
        let ports = if kind == Kind::EndpointChange { &[self.service.endpoint.1][..] } else { &PORTS };
        let tries_local_addresses = (kind, from) == (Kind::NodePort, Client::Node);
        Ok(Probe { tries_local_addresses, ..probe_of(server, protocol, target.into(), ports) })
    }
}

/// A probe to which `server` must answer, on one of `ports`.
fn probe_of(server: &NodePods, protocol: Protocol, target: SocketAddr, ports: &[u16]) -> Probe {
    let expected = ports.iter().map(|port| echo::answer(server.server.name(), *port)).collect();
    Probe { protocol, target, expected, tries_local_addresses: false }
}
