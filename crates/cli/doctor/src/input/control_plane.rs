//! Where the cluster's API servers are.

use std::cell::OnceCell;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use kubeconfig::ServerUrl;
use model::kubeadm::{self, ClusterConfiguration};
use model::{Error, Source, control_plane};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct ControlPlane {
    /// The API servers' own addresses. The list is never empty.
    pub servers: Result<Vec<SocketAddr>, Error>,
    /// The ClusterIPs of the Service `default/kubernetes`.
    pub cluster_ips: Result<Vec<IpAddr>, Error>,
    /// The text of kubeadm's ClusterConfiguration.
    pub kubeadm: Result<String, Error>,
    /// kubeadm's `controlPlaneEndpoint`.
    pub endpoint: Option<ServerUrl>,
    /// The server that doctor itself talks to.
    pub in_use: Option<ServerUrl>,
    is_endpoint_down: OnceCell<bool>,
}

impl ControlPlane {
    pub fn read(source: &Source) -> Self {
        let data = source.require(&kubeadm::config_map()).map(|it: ConfigMap| it.data.unwrap_or_default());
        let kubeadm = data.map(|mut data| data.remove(kubeadm::KEY).unwrap_or_default());
        Self {
            servers: control_plane::servers(source),
            cluster_ips: control_plane::cluster_ips(source),
            endpoint: kubeadm.as_deref().ok().and_then(kubeadm_endpoint),
            kubeadm,
            in_use: source.api().and_then(|api| ServerUrl::parse(&api.server(), true).ok()),
            is_endpoint_down: OnceCell::new(),
        }
    }

    pub fn is_server(&self, address: SocketAddr) -> bool {
        self.servers.as_ref().is_ok_and(|servers| servers.contains(&address))
    }

    /// kubeadm's endpoint, unless that is just one of the servers, or is down.
    pub fn load_balancer(&self) -> Option<&ServerUrl> {
        // A loopback address means each node's own load balancer, which cannot be tried from here.
        let is_down = |it: SocketAddr| !it.ip().is_loopback() && self.is_listening(it) == Some(false);
        let is_unfit = |it| self.is_server(it) || *self.is_endpoint_down.get_or_init(|| is_down(it));
        self.endpoint.as_ref().filter(|endpoint| !endpoint.address().is_some_and(is_unfit))
    }

    /// The best single address to give a daemon, as `HOST:PORT`.
    pub fn best_address(&self) -> Option<String> {
        let first_server = || Some(self.servers.as_ref().ok()?.first()?.to_string());
        self.load_balancer().map(ServerUrl::authority).or_else(first_server)
    }

    /// Whether `address` accepts a TCP connection, on which nothing is sent. `None` if this machine cannot tell.
    pub fn is_listening(&self, address: SocketAddr) -> Option<bool> {
        let in_use = self.in_use.as_ref()?.address();
        // A link-local address would be some other host here than on the nodes, such as the metadata service.
        let is_link_local = match address.ip().to_canonical() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        let first_server = *self.servers.as_ref().ok().filter(|_| !is_link_local)?.first()?;
        let accepts = |it| Some(it) == in_use || TcpStream::connect_timeout(&it, CONNECT_TIMEOUT).is_ok();
        // A failure proves something only on a machine that reaches the API servers' own addresses.
        let reaches_servers = || in_use.is_some_and(|it| self.is_server(it)) || accepts(first_server);
        if accepts(address) { Some(true) } else { reaches_servers().then_some(false) }
    }
}

fn kubeadm_endpoint(configuration: &str) -> Option<ServerUrl> {
    let endpoint = ClusterConfiguration::parse(configuration).ok()?.control_plane_endpoint;
    let has_port = endpoint.parse::<IpAddr>().is_err() && endpoint.contains(':');
    let authority = if has_port { endpoint } else { control_plane::authority(&endpoint, "6443") };
    ServerUrl::parse(&authority, true).ok()
}
