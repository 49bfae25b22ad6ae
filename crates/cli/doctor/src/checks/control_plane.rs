//! Where the cluster's API servers are.

use std::cell::OnceCell;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use client::ServerUrl;
use ops::json::{items, text};
use ops::servers::{authority, listed_in};

use crate::inventory::{Inventory, Kind};

const CONNECT_LIMIT: Duration = Duration::from_secs(2);

pub struct ControlPlane {
    /// From the EndpointSlice `default/kubernetes`; never empty.
    pub servers: Result<Vec<SocketAddr>, String>,
    /// Those of the Service `default/kubernetes`.
    pub cluster_ips: Result<Vec<IpAddr>, String>,
    /// kubeadm's `controlPlaneEndpoint`.
    pub endpoint: Option<ServerUrl>,
    /// The server that this audit talks to.
    pub own: Option<ServerUrl>,
    is_endpoint_gone: OnceCell<bool>,
}

impl ControlPlane {
    pub fn of(inventory: &Inventory) -> Self {
        let get = |kind: Kind| {
            let absent = || format!("the {} default/kubernetes does not exist", kind.name);
            inventory.get(kind, "default", "kubernetes")?.ok_or_else(absent)
        };
        let servers = get(Kind::ENDPOINT_SLICE).and_then(|slice| {
            Some(listed_in(&slice))
                .filter(|it| !it.is_empty())
                .ok_or("the kubernetes Service has no endpoints".to_owned())
        });
        let cluster_ips = get(Kind::SERVICE).map(|service| {
            let listed = items(&service["spec"]["clusterIPs"]).iter().chain([&service["spec"]["clusterIP"]]);
            listed.filter_map(|ip| text(ip).parse().ok()).collect()
        });
        let endpoint = inventory.kubeadm().ok().flatten().and_then(|(_, config)| {
            let endpoint = config["controlPlaneEndpoint"].as_str().filter(|it| !it.is_empty())?;
            let has_port = endpoint.parse::<IpAddr>().is_err() && endpoint.contains(':');
            let full = if has_port { endpoint.to_owned() } else { authority(endpoint, "6443") };
            ServerUrl::parse(&full, true).ok()
        });
        let own = inventory.api.as_ref().and_then(|api| ServerUrl::parse(&api.server(), true).ok());
        Self { servers, cluster_ips, endpoint, own, is_endpoint_gone: OnceCell::new() }
    }

    /// The endpoint, unless it is just one of the servers, or gone.
    pub fn balancer(&self) -> Option<&ServerUrl> {
        let is_server = |address| self.servers.as_ref().is_ok_and(|servers| servers.contains(&address));
        // A loopback address means each node's own balancer, which cannot be tried from here.
        let is_gone = |address: SocketAddr| {
            *self
                .is_endpoint_gone
                .get_or_init(|| !address.ip().is_loopback() && self.answers(address) == Some(false))
        };
        self.endpoint.as_ref().filter(|it| !it.address().is_some_and(|it| is_server(it) || is_gone(it)))
    }

    /// The best single address for a daemon, as `HOST:PORT`.
    pub fn best(&self) -> Option<String> {
        let first = || Some(self.servers.as_ref().ok()?.first()?.to_string());
        self.balancer().map(ServerUrl::authority).or_else(first)
    }

    /// Whether something listens at `address`; `None` if that cannot be told from this machine. Nothing is sent.
    pub fn answers(&self, address: SocketAddr) -> Option<bool> {
        let own = self.own.as_ref()?.address();
        let is_link_local = match address.ip().to_canonical() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        // Silence means something only on the servers' own network.
        let servers = self.servers.as_ref().ok().filter(|_| !is_link_local)?;
        let accepts =
            |it: &SocketAddr| Some(*it) == own || TcpStream::connect_timeout(it, CONNECT_LIMIT).is_ok();
        let is_near = || own.is_some_and(|own| servers.contains(&own)) || accepts(&servers[0]);
        if accepts(&address) { Some(true) } else { is_near().then_some(false) }
    }
}
