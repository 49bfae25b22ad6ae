//! The frontends that a Service claims. When several Services claim one, the router picks a winner.
//!
//! This has nothing to do with the data plane's claim on a connection, which is a connection mark.

use std::collections::BTreeMap;
use std::net::IpAddr;

use crate::{Frontend, FrontendAddress, Service};

/// The most frontends that one Service gets.
pub(crate) const MAX_FRONTENDS: usize = 65_536;

/// Where a claimed address comes from. An earlier variant wins over a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ClaimKind {
    /// The API server allocated it, as a ClusterIP or NodePort.
    Allocated,
    /// A load balancer's controller assigned it.
    LoadBalancer,
    /// The Service's author listed it in `externalIPs`.
    ExternalIp,
}

/// The frontends that a Service asks for, each once, in a fixed order.
pub(crate) fn claims(service: &Service) -> BTreeMap<Frontend, ClaimKind> {
    let mut claims = BTreeMap::new();
    for (frontend, kind, _) in requests(service).take(MAX_FRONTENDS) {
        claims.entry(frontend).or_insert(kind);
    }
    claims
}

/// Every frontend that a Service asks for, with the index of its port. Stronger claims come first, ClusterIPs
/// before all others, so that a duplicate or a frontend past a limit is always the weaker claim.
pub(crate) fn requests(service: &Service) -> impl Iterator<Item = (Frontend, ClaimKind, Option<usize>)> {
    let ports = || service.ports.iter().enumerate();
    let has_family =
        |address: &&IpAddr| service.cluster_ips.iter().any(|it| it.is_ipv6() == address.is_ipv6());
    let external = service.external.as_deref().into_iter();
    let balancers = external.clone().flat_map(|it| &it.load_balancer_ips).filter(has_family);
    let external_ips = external.flat_map(|it| &it.external_ips).filter(has_family);
    let on_every_port = move |address: &IpAddr, kind| {
        let address = FrontendAddress::Address(*address);
        ports().map(move |(index, port)| {
            (Frontend::Port(address, port.protocol, port.number), kind, Some(index))
        })
    };
    let node_ports = service.cluster_ips.iter().flat_map(move |address| {
        let address = FrontendAddress::NodePort { is_ipv6: address.is_ipv6() };
        ports().filter_map(move |(index, port)| {
            Some((Frontend::Port(address, port.protocol, port.node_port?), ClaimKind::Allocated, Some(index)))
        })
    });
    (service.cluster_ips.iter().map(|address| (Frontend::OtherPorts(*address), ClaimKind::Allocated, None)))
        .chain(
            service.cluster_ips.iter().flat_map(move |address| on_every_port(address, ClaimKind::Allocated)),
        )
        .chain(node_ports)
        .chain(balancers.flat_map(move |address| on_every_port(address, ClaimKind::LoadBalancer)))
        .chain(external_ips.flat_map(move |address| on_every_port(address, ClaimKind::ExternalIp)))
}
