//! The addresses of a cluster's API servers.

use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kubeconfig::ServerUrl;

use crate::{Error, ObjectRef, Source};

/// The API servers' own addresses, in the order of the EndpointSlice `default/kubernetes`. There is at least one.
pub fn servers(source: &Source) -> Result<Vec<SocketAddr>, Error> {
    let slice: EndpointSlice = source.require(&ObjectRef::of::<EndpointSlice>("default", "kubernetes"))?;
    let port = slice.ports.iter().flatten().find_map(|port| u16::try_from(port.port?).ok());
    let addresses =
        slice.endpoints.iter().flatten().filter_map(|endpoint| endpoint.addresses.first()?.parse().ok());
    let servers: Vec<_> = addresses.filter_map(|ip| Some(SocketAddr::new(ip, port?))).collect();
    if servers.is_empty() {
        return Err(Error::NotInCluster("endpoints for the kubernetes Service".into()));
    }
    Ok(servers)
}

/// The ClusterIPs of the Service `default/kubernetes`. They lead to the API servers only once a proxy runs.
pub fn cluster_ips(source: &Source) -> Result<Vec<IpAddr>, Error> {
    let service: Service = source.require(&ObjectRef::of::<Service>("default", "kubernetes"))?;
    let spec = service.spec.unwrap_or_default();
    Ok(spec.cluster_ips.iter().flatten().chain(&spec.cluster_ip).filter_map(|ip| ip.parse().ok()).collect())
}

/// Whether `url` names the Service `default/kubernetes` by DNS. On any port but 443, such a name is one that the
/// nodes' /etc/hosts gives to a load balancer.
pub fn is_service_name(url: &ServerUrl) -> bool {
    let host = url.host().trim_end_matches('.').to_lowercase();
    let is_short_name = matches!(&*host, "kubernetes" | "kubernetes.default" | "kubernetes.default.svc");
    url.port() == 443 && (is_short_name || host.starts_with("kubernetes.default.svc."))
}

/// `HOST:PORT`, with an IPv6 address in brackets.
pub fn authority(host: &str, port: &str) -> String {
    if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}
