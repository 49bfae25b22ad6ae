//! Why a route is as it is, for those who ask. The proxy never does, so routes do not carry this.

use std::net::SocketAddr;

use crate::api_servers::ApiServers;
use crate::claim::{self, Title};
use crate::select::Candidates;
use crate::slice::Endpoint;
use crate::{Basis, Frontend, FrontendAddress, NodeContext, Selection, Service, Slice};

/// Why no proxy of ours carries a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exemption {
    /// DNS alone answers for it.
    ExternalName,
    /// It has no ClusterIP, by request.
    Headless,
    /// It has this one of [`SKIPPED_LABELS`](crate::SKIPPED_LABELS).
    Labelled(&'static str),
}

impl Exemption {
    /// The one that applies to `service`, if any does.
    pub fn of(api::Service { metadata, spec, .. }: &api::Service) -> Option<Self> {
        if spec.r#type == "ExternalName" {
            Some(Self::ExternalName)
        } else if spec.cluster_ips.first().unwrap_or(&spec.cluster_ip) == "None" {
            Some(Self::Headless)
        } else {
            crate::skipping_label(metadata).map(Self::Labelled)
        }
    }
}

/// What a frontend is to its Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Role {
    ClusterIp,
    NodePort,
    Balancer,
    ExternalIp,
}

/// Why an endpoint of the right port and family gets no new connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Omission {
    /// It is neither ready nor terminating.
    NotReady,
    /// It is terminating, and no longer serves.
    Stopped,
    /// It still serves while it terminates, but others are ready.
    Terminating,
    /// The policy is Local, and it is not on this node.
    OnAnotherNode,
    /// Others are hinted for this node.
    HintedForOtherNodes,
    /// Others are hinted for this node's zone.
    HintedForOtherZones,
    /// [`MAX_ENDPOINTS`](crate::MAX_ENDPOINTS) others come before it.
    OverLimit,
    /// The node reaches its API servers at this frontend, and it is none of them.
    NotAnApiServer,
}

/// What lies behind the route of one port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reasons {
    /// What the frontend is.
    pub role: Role,
    /// The name of the Service's port.
    pub port_name: Box<str>,
    /// Whether the traffic policy for this role is Local.
    pub is_policy_local: bool,
    /// Whether some ready endpoint has hints, and none are followed on this node.
    pub ignores_hints: bool,
    /// What a Cluster policy leaves out. Sorted.
    pub left_out: Vec<(SocketAddr, Omission)>,
    /// What a Local policy leaves out. Sorted.
    pub left_out_locally: Vec<(SocketAddr, Omission)>,
}

pub(crate) fn reasons(
    service: &Service,
    slices: &[Slice],
    surroundings: &NodeContext,
    api_servers: &ApiServers,
    frontend: Frontend,
) -> Option<Reasons> {
    let (_, title, port) = claim::requests(service).find(|(requested, ..)| *requested == frontend)?;
    let port = &service.ports[port?];
    let role = match (title, frontend) {
        (Title::Balancer, _) => Role::Balancer,
        (Title::ExternalIp, _) => Role::ExternalIp,
        (Title::Allocated, Frontend::Port(FrontendAddress::NodePort { .. }, ..)) => Role::NodePort,
        (Title::Allocated, _) => Role::ClusterIp,
    };
    let candidates = Candidates::all(slices, port, frontend.is_ipv6());
    let allowed = api_servers.allowed_behind(frontend, surroundings).filter(|_| title != Title::Allocated);
    let (cluster, local) = match allowed.map(|allowed| candidates.among(allowed)) {
        Some(servers) => (servers.without_hints(), servers.local()),
        None => (candidates.cluster(surroundings), candidates.local()),
    };
    let left_out = |chosen: &Selection, is_local: bool| {
        let why = |target, endpoint| match allowed {
            Some(allowed) if !allowed.contains(target) => Omission::NotAnApiServer,
            _ => omission(endpoint, chosen.basis, is_local, surroundings),
        };
        let others = candidates.iter().filter(|(target, _)| chosen.targets.binary_search(target).is_err());
        others.map(|(target, endpoint)| (*target, why(target, endpoint))).collect()
    };
    let has_hints = |it: &Endpoint| it.ready && (it.is_for_this_node.is_some() || !it.for_zones.is_empty());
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

fn omission(endpoint: &Endpoint, basis: Basis, is_local: bool, surroundings: &NodeContext) -> Omission {
    match basis {
        _ if !endpoint.ready && !endpoint.terminating => Omission::NotReady,
        _ if !endpoint.ready && !endpoint.serving => Omission::Stopped,
        _ if is_local && !endpoint.is_local => Omission::OnAnotherNode,
        Basis::Terminating => Omission::OverLimit,
        _ if !endpoint.ready => Omission::Terminating,
        Basis::NodeHint if endpoint.is_for_this_node != Some(true) => Omission::HintedForOtherNodes,
        Basis::ZoneHint if !endpoint.is_for_zone(surroundings) => Omission::HintedForOtherZones,
        _ => Omission::OverLimit,
    }
}
