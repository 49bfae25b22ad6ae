//! Chooses the API servers that a daemon starts from.

use std::net::{IpAddr, SocketAddr};

use client::ServerUrl;
use manifests::{Component, Settings, Style};
use ops::Api;
use ops::json::text;

use crate::{Error, Result};

/// The daemon finds the rest by itself.
const MOST_SEEDS: usize = 5;

/// Completes the servers in `settings`, which are those given, those carried over, or none.
pub fn settle(api: &Api, settings: &mut Settings, are_given: bool, is_installed: bool) -> Result<()> {
    let service = api.get("/api/v1/namespaces/default/services/kubernetes")?.unwrap_or_default();
    let cluster_ip: Option<IpAddr> = text(&service["spec"]["clusterIP"]).parse().ok();
    let is_the_service = |url: &String| match address(url) {
        Some(address) => Some(address.ip()) == cluster_ip,
        None => url.contains("//kubernetes.default"),
    };
    let needs_one = settings.component == Component::Proxy || settings.style == Style::ConfigMap;
    if let Some(url) = settings.api_servers.iter().find(|url| are_given && needs_one && is_the_service(url)) {
        return Err(Error::Stopped(format!(
            "--api-server {url} is the kubernetes Service, which works only once a proxy runs; leave it out, and \
             the servers' own addresses are used"
        )));
    }
    // Unlike `manifests`, we need not guess.
    settings.not_cluster_ip = true;
    if are_given {
        return Ok(());
    }
    settings.api_servers.retain(|url| !is_the_service(url) && !url.starts_with("http://"));
    if !needs_one || is_installed && !settings.api_servers.is_empty() {
        return Ok(());
    }
    let members = members(api)?;
    // Any other address is a load balancer's or a relay's, which the operator chose.
    if settings.api_servers.iter().all(|url| address(url).is_some_and(|it| members.contains(&it))) {
        let known: Vec<_> = settings.api_servers.iter().filter_map(|url| address(url)).collect();
        let others = members.iter().filter(|member| !known.contains(member));
        settings.api_servers.extend(others.map(|member| format!("https://{member}")));
        settings.api_servers.truncate(MOST_SEEDS);
    }
    Ok(())
}

fn address(url: &str) -> Option<SocketAddr> {
    ServerUrl::parse(url, true).ok()?.address()
}

fn members(api: &Api) -> Result<Vec<SocketAddr>> {
    let slice = api.get("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes")?;
    let mut members = ops::servers::listed_in(&slice.unwrap_or_default());
    members.sort();
    Ok(members)
}
