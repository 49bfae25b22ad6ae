//! The addresses that a proxy is given for the API servers. A Service on one of them is treated specially.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use ops::daemons::Daemon;

const HTTPS_PORT: u16 = 443;

#[derive(Default)]
pub struct ApiServers {
    pub addresses: BTreeSet<SocketAddr>,
    /// Host names, which only the node can resolve, each with its port.
    pub names: BTreeSet<(String, u16)>,
    /// Whether it keeps to those, and never learns of the servers that `default/kubernetes` lists.
    pub is_discovery_off: bool,
}

impl ApiServers {
    /// `kubeconfig` is the text of the daemon's, if it has one that could be read.
    pub fn of(daemon: &Daemon<'_>, kubeconfig: Option<&str>) -> Self {
        let variable = |name| daemon.variable(name)?["value"].as_str();
        let in_cluster = || {
            let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
            Some(ops::servers::authority(host, port))
        };
        let master = daemon.flag("master").filter(|url| !url.is_empty()).map(str::to_owned);
        let in_file = || ops::kubeconfig::choose(kubeconfig?.as_bytes(), "the kubeconfig").ok()?.server;
        let first = master.or_else(in_file).or_else(in_cluster);
        let listed = daemon.flags("api-server").flat_map(|list| list.split(','));
        let mut servers = Self { is_discovery_off: daemon.switch("no-api-discovery"), ..Self::default() };
        for (host, port) in first.as_deref().into_iter().chain(listed).filter_map(host_and_port) {
            match host.trim_matches(['[', ']']).parse::<IpAddr>() {
                Ok(ip) => servers.addresses.insert(SocketAddr::new(ip, port)),
                Err(_) => servers.names.insert((host, port)),
            };
        }
        servers
    }
}

fn host_and_port(url: &str) -> Option<(String, u16)> {
    let uri: http::Uri = url.trim().parse().ok()?;
    Some((uri.host()?.to_owned(), uri.port_u16().unwrap_or(HTTPS_PORT)))
}
