//! The API servers that a daemon starts from.

use std::net::IpAddr;

use kubeconfig::ServerUrl;
use model::Component;
use model::control_plane::is_service_name;

use crate::{Settings, Style, quoted, syntax};

const MAX_SERVERS: usize = 32;
const WHERE_TO_LOOK: &str =
    "`kubectl get endpointslice kubernetes -n default` lists the servers' own addresses";

/// The distinct servers, in the order given. No part of their URLs needs escaping in YAML or in an argument.
pub(crate) fn parse_all(settings: &Settings, problems: &mut Vec<String>) -> Vec<ServerUrl> {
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
    if settings.api_servers.len() > MAX_SERVERS {
        problems.push(format!(
            "--api-server names over {MAX_SERVERS} servers; name a few, and the rest are found"
        ));
    }
    let mut servers = Vec::new();
    for text in settings.api_servers.iter().take(MAX_SERVERS) {
        match ServerUrl::parse(text, true) {
            Ok(url) => match fault(text, &url, settings) {
                Some(fault) => problems.push(format!("--api-server: {} {fault}", quoted(&url.to_string()))),
                None if servers.contains(&url) => {}
                None => servers.push(url),
            },
            Err(error) => problems.push(format!("--api-server: {error}")),
        }
    }
    servers
}

fn fault(written: &str, url: &ServerUrl, settings: &Settings) -> Option<String> {
    let (address, path) = (url.address().map(|address| address.ip()), url.prefix());
    let name = url.host().strip_suffix('.').unwrap_or(url.host());
    let is_name = syntax::is_domain(name) && !name.chars().all(|c| c.is_ascii_digit() || c == '.');
    let is_service = address.map_or(is_service_name(url), |it| is_first(it) && url.port() == 443);
    Some(if !url.is_tls() {
        "is plain HTTP, over which no credentials are sent; write https://".to_owned()
    } else if address.map_or(!is_name, |address| address.is_unspecified() || address.is_multicast()) {
        "has no machine's name or address; write it as https://HOST:PORT".to_owned()
    } else if written.contains(['?', '#', '@'])
        || !path.chars().all(|c| c.is_ascii_alphanumeric() || "/-_.~".contains(c))
    {
        "may have a plain path after the port, and nothing else; write it as https://HOST:PORT".to_owned()
    } else if !path.is_empty() && settings.style == Style::InCluster {
        "has a path, which the environment cannot hold; use --style configmap".to_owned()
    } else if is_service && !settings.not_cluster_ip {
        format!(
            "looks like the kubernetes Service, which works only once a proxy runs; {WHERE_TO_LOOK}. If it is \
             one of them, or their load balancer, add --not-cluster-ip"
        )
    } else {
        return None;
    })
}

/// Whether `address` looks like the first of a Service range, which is the ClusterIP of the `kubernetes` Service.
/// Without a cluster, this can only be a guess.
fn is_first(address: IpAddr) -> bool {
    !address.is_loopback()
        && match address {
            IpAddr::V4(address) => address.octets()[3] == 1,
            IpAddr::V6(address) => address.segments()[7] == 1,
        }
}
