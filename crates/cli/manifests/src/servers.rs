//! The API servers that a daemon starts from.

use std::net::IpAddr;

use client::ServerUrl;

use crate::{Component, Settings, Style, quoted, syntax};

const MOST_SERVERS: usize = 32;
const WHERE_TO_LOOK: &str =
    "`kubectl get endpointslice kubernetes -n default` lists the servers' own addresses";

/// A server whose parts need no escaping anywhere.
#[derive(PartialEq)]
pub(crate) struct Server {
    pub url: String,
    /// A name, or an address without brackets.
    pub host: String,
    pub port: String,
}

/// The distinct servers, in the order given.
pub(crate) fn parse_all(settings: &Settings, problems: &mut Vec<String>) -> Vec<Server> {
    let need = match (settings.component, settings.style) {
        (Component::Proxy, _) => {
            Some("the proxy cannot use the kubernetes Service, which works only once it runs")
        }
        (_, Style::ConfigMap) => Some("the kubeconfig of --style configmap must name a server"),
        _ => None,
    };
    if let Some(need) = need.filter(|_| settings.api_servers.is_empty()) {
        problems.push(format!("--api-server is missing: {need}. Pass https://HOST:PORT; {WHERE_TO_LOOK}"));
    }
    if settings.api_servers.len() > MOST_SERVERS {
        problems.push(format!(
            "--api-server names over {MOST_SERVERS} servers; name a few, and the rest are found"
        ));
    }
    let mut servers = Vec::new();
    for text in settings.api_servers.iter().take(MOST_SERVERS) {
        match parse(text, settings) {
            Ok(server) if servers.contains(&server) => {}
            Ok(server) => servers.push(server),
            Err(problem) => problems.push(format!("--api-server: {problem}")),
        }
    }
    servers
}

fn parse(text: &str, settings: &Settings) -> Result<Server, String> {
    let parsed = ServerUrl::parse(text, true)?;
    let (url, authority) = (parsed.to_string(), parsed.authority());
    let (host, port) = authority.rsplit_once(':').unwrap_or_default();
    let path = url.split_once(&authority).unwrap_or_default().1;
    let address = parsed.address().map(|address| address.ip());
    let name = host.strip_suffix('.').unwrap_or(host);
    let is_name = syntax::is_domain(name) && !name.chars().all(|c| c.is_ascii_digit() || c == '.');
    let fault = if !url.starts_with("https:") {
        "is plain HTTP, over which no credentials are sent; write https://".to_owned()
    } else if address.map_or(!is_name, |address| address.is_unspecified() || address.is_multicast()) {
        "has no machine's name or address; write it as https://HOST:PORT".to_owned()
    } else if text.contains(['?', '#'])
        || !path.chars().all(|c| c.is_ascii_alphanumeric() || "/-_.~".contains(c))
    {
        "may have a plain path after the port, and nothing else; write it as https://HOST:PORT".to_owned()
    } else if !path.is_empty() && settings.style == Style::InCluster {
        "has a path, which the environment cannot hold; use --style configmap".to_owned()
    } else if !settings.not_cluster_ip
        && address.map_or(names_the_service(name), |it| is_first(it) && port == "443")
    {
        format!(
            "looks like the kubernetes Service, which works only once a proxy runs; {WHERE_TO_LOOK}. If it is \
             one of them, or their load balancer, add --not-cluster-ip"
        )
    } else {
        return Ok(Server { host: host.trim_matches(['[', ']']).to_owned(), port: port.to_owned(), url });
    };
    Err(format!("{} {fault}", quoted(&url)))
}

fn names_the_service(name: &str) -> bool {
    matches!(name, "kubernetes" | "kubernetes.default" | "kubernetes.default.svc")
        || name.starts_with("kubernetes.default.svc.")
}

/// The Service has the first address of its range, which offline can only be guessed.
fn is_first(address: IpAddr) -> bool {
    !address.is_loopback()
        && match address {
            IpAddr::V4(address) => address.octets()[3] == 1,
            IpAddr::V6(address) => address.segments()[7] == 1,
        }
}
