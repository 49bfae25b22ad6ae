//! The reasons behind a route, for `explain`. The proxy does not need them, so they are computed on request.

use std::net::SocketAddr;

use crate::api_servers::ApiServers;
use crate::claim::{self, ClaimKind};
use crate::select::Candidates;
use crate::slice::Endpoint;
use crate::{Basis, Frontend, FrontendAddress, NodeContext, Selection, Service, Slice};

/// Which of its Service's addresses a frontend is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Role {
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalIp,
}

/// Why an endpoint of the right port and family gets no new connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Omission {
    /// The endpoint is neither ready nor terminating.
    NotReady,
    /// The endpoint is terminating and no longer serving.
    Stopped,
    /// The endpoint is terminating and still serving, but other endpoints are ready.
    Terminating,
    /// The traffic policy is Local, and the endpoint is on another node.
    OnAnotherNode,
    /// Other endpoints have a hint for this node.
    HintedForOtherNodes,
    /// Other endpoints have a hint for this node's zone.
    HintedForOtherZones,
    /// [`MAX_ENDPOINTS`](crate::MAX_ENDPOINTS) others come before it.
    OverLimit,
    /// The node reaches its API servers at this frontend, and the endpoint is not an API server.
    NotAnApiServer,
}

/// The reasons behind the route of one port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reasons {
    /// Which of the Service's addresses the frontend is.
    pub role: Role,
    /// The name of the Service's port.
    pub port_name: Box<str>,
    /// Whether the traffic policy for this role is Local.
    pub is_policy_local: bool,
    /// Whether some ready endpoint has hints, and none are followed on this node.
    pub ignores_hints: bool,
    /// The endpoints that a Cluster policy leaves out, sorted.
    pub left_out: Vec<(SocketAddr, Omission)>,
    /// The endpoints that a Local policy leaves out, sorted.
    pub left_out_locally: Vec<(SocketAddr, Omission)>,
}

pub(crate) fn reasons(
    service: &Service,
    slices: &[Slice],
    context: &NodeContext,
    api_servers: &ApiServers,
    frontend: Frontend,
) -> Option<Reasons> {
    let (_, kind, port) = claim::requests(service).find(|(requested, ..)| *requested == frontend)?;
    let port = &service.ports[port?];
    let role = match (kind, frontend) {
        (ClaimKind::LoadBalancer, _) => Role::LoadBalancer,
        (ClaimKind::ExternalIp, _) => Role::ExternalIp,
        (ClaimKind::Allocated, Frontend::Port(FrontendAddress::NodePort { .. }, ..)) => Role::NodePort,
        (ClaimKind::Allocated, _) => Role::ClusterIp,
    };
    let candidates = Candidates::all(slices, port, frontend.is_ipv6());
    let allowed = api_servers.allowed_behind(frontend, context).filter(|_| kind != ClaimKind::Allocated);
    let (cluster, local) = match allowed.map(|allowed| candidates.among(allowed)) {
        Some(servers) => (servers.without_hints(), servers.local()),
        None => (candidates.cluster(context), candidates.local()),
    };
    let left_out = |chosen: &Selection, is_local: bool| {
        let why = |target, endpoint| match allowed {
            Some(allowed) if !allowed.contains(target) => Omission::NotAnApiServer,
            _ => omission(endpoint, chosen.basis, is_local, context),
        };
        let others = candidates.iter().filter(|(target, _)| chosen.targets.binary_search(target).is_err());
        others.map(|(target, endpoint)| (*target, why(target, endpoint))).collect()
    };
    let has_hints =
        |it: &Endpoint<'_>| it.ready && (it.is_for_this_node.is_some() || !it.for_zones.is_empty());
    Some(Reasons {
        role,
        port_name: port.name.clone(),
        is_policy_local: if role == Role::ClusterIp {
            service.internal_is_local
        } else {
            service.external_is_local
        },
        ignores_hints: allowed.is_none()
            && cluster.basis == Basis::Ready
            && candidates.iter().any(|(_, it)| has_hints(it)),
        left_out: left_out(&cluster, false),
        left_out_locally: left_out(&local, true),
    })
}

fn omission(endpoint: &Endpoint<'_>, basis: Basis, is_local: bool, context: &NodeContext) -> Omission {
    match basis {
        _ if !endpoint.ready && !endpoint.terminating => Omission::NotReady,
        _ if !endpoint.ready && !endpoint.serving => Omission::Stopped,
        _ if is_local && !endpoint.is_local => Omission::OnAnotherNode,
        Basis::Terminating => Omission::OverLimit,
        _ if !endpoint.ready => Omission::Terminating,
        Basis::NodeHint if endpoint.is_for_this_node != Some(true) => Omission::HintedForOtherNodes,
        Basis::ZoneHint if !endpoint.is_for_zone(context) => Omission::HintedForOtherZones,
        _ => Omission::OverLimit,
    }
}
