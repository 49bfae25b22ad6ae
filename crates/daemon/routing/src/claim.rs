//! The frontends that a Service asks for, and the route that it wants for each.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use crate::api_servers::ApiServers;
use crate::select::Candidates;
use crate::service::Port;
use crate::{
    Action, Affinity, Exposure, Forward, Frontend, FrontendAddress, HealthCheck, NodeContext, Notice,
    Protocol, Route, Selection, Service, Slice,
};

/// The most frontends that one Service gets.
const MAX_FRONTENDS: usize = 65_536;
/// The most frontends times usable endpoints that one Service gets, so that none can use up a node's memory.
const MAX_SIZE: usize = 500_000;

/// The most frontends times endpoints in use that it gets with session affinity, whose rules are all rewritten for each change.
const MAX_SIZE_WITH_AFFINITY: usize = 10_000;

/// By what right a Service asks for a frontend. An earlier one beats a later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Title {
    /// The API server allocated it, as a ClusterIP or NodePort.
    Allocated,
    /// A load balancer's controller assigned it.
    Balancer,
    /// The Service's author wrote it down.
    ExternalIp,
}

/// The frontends that a Service asks for, each once, in a fixed order.
pub(crate) fn claims(service: &Service) -> BTreeMap<Frontend, Title> {
    let mut claims = BTreeMap::new();
    for (frontend, title, _) in requests(service).take(MAX_FRONTENDS) {
        claims.entry(frontend).or_insert(title);
    }
    claims
}

/// ClusterIPs first, then by title, so that a repeat or what is past a limit is the weaker claim.
pub(crate) fn requests(service: &Service) -> impl Iterator<Item = (Frontend, Title, Option<usize>)> {
    let ports = || service.ports.iter().enumerate();
    let has_family =
        |address: &&IpAddr| service.cluster_ips.iter().any(|it| it.is_ipv6() == address.is_ipv6());
    let external = service.external.as_deref().into_iter();
    let balancers = external.clone().flat_map(|it| &it.balancer_ips).filter(has_family);
    let external_ips = external.flat_map(|it| &it.external_ips).filter(has_family);
    let on_every_port = move |address: &IpAddr, title| {
        let entrance = FrontendAddress::Address(*address);
        ports().map(move |(index, port)| {
            (Frontend::Port(entrance, port.protocol, port.number), title, Some(index))
        })
    };
    let node_ports = service.cluster_ips.iter().flat_map(move |address| {
        let entrance = FrontendAddress::NodePort { is_ipv6: address.is_ipv6() };
        ports().filter_map(move |(index, port)| {
            Some((Frontend::Port(entrance, port.protocol, port.node_port?), Title::Allocated, Some(index)))
        })
    });
    (service.cluster_ips.iter().map(|address| (Frontend::OtherPorts(*address), Title::Allocated, None)))
        .chain(service.cluster_ips.iter().flat_map(move |address| on_every_port(address, Title::Allocated)))
        .chain(node_ports)
        .chain(balancers.flat_map(move |address| on_every_port(address, Title::Balancer)))
        .chain(external_ips.flat_map(move |address| on_every_port(address, Title::ExternalIp)))
}

/// What a Service would get if no other claimed the same frontends.
#[derive(Default)]
pub(crate) struct Wishes {
    pub routes: BTreeMap<Frontend, Route>,
    pub notices: BTreeSet<Notice>,
    pub without_local_endpoints: [[u32; 2]; 2],
}

pub(crate) fn wishes(
    service: &Service,
    slices: &[Slice],
    surroundings: &NodeContext,
    api_servers: &ApiServers,
) -> Wishes {
    let mut wishes = Wishes::default();
    let mut candidates = BTreeMap::new();
    let (mut size, mut size_with_affinity) = (0, 0);
    for (count, (frontend, title, port)) in requests(service).enumerate() {
        if count == MAX_FRONTENDS || size > MAX_SIZE {
            wishes.notices.insert(Notice::TooLarge(if size > MAX_SIZE { MAX_SIZE } else { MAX_FRONTENDS }));
            break;
        }
        if wishes.routes.contains_key(&frontend) {
            continue;
        }
        if title == Title::ExternalIp && surroundings.ignores_external_ips {
            wishes.notices.insert(Notice::ExternalIpsDisabled);
            continue;
        }
        let mut route = Route {
            service: service.name.clone(),
            allowed_sources: None,
            action: Action::Reject,
            serving: [].into(),
        };
        if let Some(index) = port {
            let (port, is_ipv6) = (&service.ports[index], frontend.is_ipv6());
            let candidates = candidates
                .entry((index, is_ipv6))
                .or_insert_with(|| Candidates::usable(slices, port, is_ipv6));
            size += candidates.len();
            if let Some(allowed) =
                api_servers.allowed_behind(frontend, surroundings).filter(|_| title != Title::Allocated)
            {
                let servers = candidates.among(allowed);
                let route = to_api_servers(service, (frontend, title), &servers, surroundings);
                wishes.notices.extend(match route {
                    None => Some(Notice::CapturesApiServer(frontend)),
                    Some(_) => {
                        (servers.len() < candidates.len()).then_some(Notice::NotAllApiServers(frontend))
                    }
                });
                wishes.routes.extend(route.map(|route| (frontend, route)));
                continue;
            }
            let is_cluster_ip = title == Title::Allocated
                && matches!(frontend, Frontend::Port(FrontendAddress::Address(_), ..));
            route.action = action(service, port, candidates, is_cluster_ip, surroundings);
            let policies = [service.internal_is_local, service.external_is_local];
            if is_cluster_ip
                && policies != [false; 2]
                && route.action != Action::Reject
                && candidates.local().targets.is_empty()
            {
                for (count, is_local) in
                    wishes.without_local_endpoints[usize::from(is_ipv6)].iter_mut().zip(policies)
                {
                    *count += u32::from(is_local);
                }
            }
            if port.protocol == Protocol::Udp {
                route.serving = candidates.serving();
            }
            if title == Title::Balancer {
                route.allowed_sources = allowed_sources(service, is_ipv6, &[], surroundings);
            }
            if candidates.exceed_limit() {
                wishes.notices.insert(Notice::TooManyEndpoints);
            }
            size += route.allowed_sources.as_ref().map_or(0, |ranges| ranges.len());
            if let Action::Forward(forward) = &mut route.action {
                size_with_affinity += largest_selection(forward);
                if forward.affinity.take_if(|_| size_with_affinity > MAX_SIZE_WITH_AFFINITY).is_some() {
                    wishes.notices.insert(Notice::TooLargeForAffinity(MAX_SIZE_WITH_AFFINITY));
                }
            }
        }
        wishes.routes.insert(frontend, route);
    }
    wishes
}

fn largest_selection(forward: &Forward) -> usize {
    let local = match &forward.exposure {
        Exposure::ExternalLocal(Selection { targets, .. }) => targets.len(),
        Exposure::Internal | Exposure::External => 0,
    };
    forward.endpoints.targets.len().max(local)
}

/// The route of a frontend through which the node reaches its API servers. With none of them to lead to, it has no
/// route, and connections go on to whoever holds the address.
fn to_api_servers(
    service: &Service,
    (frontend, title): (Frontend, Title),
    servers: &Candidates<'_>,
    surroundings: &NodeContext,
) -> Option<Route> {
    // Hints or affinity could tie the node to a server that has died.
    let endpoints = Some(servers.without_hints()).filter(|it| !it.targets.is_empty())?;
    // A Local policy does not apply to the node's own connections.
    let exposure =
        if service.external_is_local { Exposure::ExternalLocal(servers.local()) } else { Exposure::External };
    let allowed = || allowed_sources(service, frontend.is_ipv6(), &surroundings.node_addresses, surroundings);
    Some(Route {
        service: service.name.clone(),
        allowed_sources: (title == Title::Balancer).then(allowed).flatten(),
        action: Action::Forward(Box::new(Forward { endpoints, exposure, affinity: None })),
        serving: [].into(),
    })
}

fn action(
    service: &Service,
    port: &Port,
    candidates: &Candidates<'_>,
    is_cluster_ip: bool,
    surroundings: &NodeContext,
) -> Action {
    let cluster = candidates.cluster(surroundings);
    if cluster.targets.is_empty() {
        return Action::Reject;
    }
    let (endpoints, exposure) = match is_cluster_ip {
        true if service.internal_is_local => (candidates.local(), Exposure::Internal),
        true => (cluster, Exposure::Internal),
        false if service.external_is_local => (cluster, Exposure::ExternalLocal(candidates.local())),
        false => (cluster, Exposure::External),
    };
    let affinity = service
        .affinity_seconds
        .map(|timeout_seconds| Affinity { port_name: port.name.clone(), timeout_seconds });
    Action::Forward(Box::new(Forward { endpoints, exposure, affinity }))
}

/// The Service's source ranges and the addresses in `exempt`; `None` if anyone may connect.
fn allowed_sources(
    service: &Service,
    is_ipv6: bool,
    exempt: &[IpAddr],
    surroundings: &NodeContext,
) -> Option<Box<[IpNet]>> {
    let external = service.external.as_deref()?;
    let mut ranges = external.source_ranges.as_deref()?.to_vec();
    ranges.extend(exempt.iter().map(|address| IpNet::from(*address)));
    ranges.retain(|range| range.addr().is_ipv6() == is_ipv6);
    if ranges.iter().any(|range| range.prefix_len() == 0) {
        return None;
    }
    // A node that holds the balancer's address uses it as the source of its own connections to it.
    if surroundings.node_addresses.iter().any(|address| ranges.iter().any(|range| range.contains(address))) {
        ranges.extend(
            external.balancer_ips.iter().filter(|it| it.is_ipv6() == is_ipv6).map(|it| IpNet::from(*it)),
        );
    }
    ranges.sort_unstable();
    ranges.dedup_by(|later, earlier| earlier.contains(&*later));
    Some(ranges.into())
}

pub(crate) fn health_checks(service: &Service, slices: &[Slice]) -> Vec<HealthCheck> {
    let Some(port) = service.health_port else { return Vec::new() };
    let check = |is_ipv6| {
        let slices = slices.iter().filter(|slice| slice.is_ipv6 == is_ipv6 && !slice.ports.is_empty());
        // A terminating endpoint still gets what arrives, but the balancer should stop sending.
        let local = slices.flat_map(|slice| &slice.endpoints).filter(|it| it.is_local && it.ready);
        HealthCheck {
            is_ipv6,
            port,
            local_endpoints: local.map(|it| it.address).collect::<BTreeSet<_>>().len(),
        }
    };
    service.cluster_ips.iter().map(|address| check(address.is_ipv6())).collect()
}
