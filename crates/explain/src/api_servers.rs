//! The addresses that a proxy is given for the API servers. A Service on one of them is treated specially.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use ops::daemons::Daemon;
use ops::json::{items, parse, text};
use serde_json::Value;

const HTTPS_PORT: u16 = 443;

#[derive(Default)]
pub struct ApiServers {
    pub addresses: BTreeSet<SocketAddr>,
    /// Host names, which only the node can resolve, each with its port.
    pub names: BTreeSet<(String, u16)>,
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
        let first = master.or_else(|| kubeconfig.map_or_else(in_cluster, server_in));
        let listed = daemon.flags("api-server").flat_map(|list| list.split(','));
        let mut servers = Self::default();
        for (host, port) in first.as_deref().into_iter().chain(listed).filter_map(host_and_port) {
            match host.trim_matches(['[', ']']).parse::<IpAddr>() {
                Ok(ip) => servers.addresses.insert(SocketAddr::new(ip, port)),
                Err(_) => servers.names.insert((host, port)),
            };
        }
        servers
    }
}

fn server_in(kubeconfig: &str) -> Option<String> {
    let file = parse(kubeconfig.as_bytes(), "the kubeconfig").ok()?;
    let entry =
        |list: &str, name: &Value| items(&file[list]).iter().find(|it| text(&it["name"]) == text(name));
    let context = entry("contexts", &file["current-context"])?;
    Some(text(&entry("clusters", &context["context"]["cluster"])?["cluster"]["server"]).to_owned())
}

fn host_and_port(url: &str) -> Option<(String, u16)> {
    let uri: http::Uri = url.trim().parse().ok()?;
    Some((uri.host()?.to_owned(), uri.port_u16().unwrap_or(HTTPS_PORT)))
}
