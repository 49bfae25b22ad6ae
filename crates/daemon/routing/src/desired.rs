//! The routes that one Service would get if no other Service claimed its frontends.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use crate::api_servers::ApiServers;
use crate::claim::{ClaimKind, MAX_FRONTENDS, requests};
use crate::select::Candidates;
use crate::service::Port;
use crate::{
    Action, Affinity, Exposure, Forward, Frontend, FrontendAddress, HealthCheck, Load, NodeContext, Notice,
    Protocol, Route, Schedule, Scheduler, Service, Slice, load,
};

/// The limit on one Service's frontends times usable endpoints, so that no Service can use up a node's memory.
const MAX_SIZE: usize = 500_000;

/// The limit on one Service's frontends times selected endpoints under session affinity. It is lower, because every
/// change rewrites all of a frontend's affinity rules.
const MAX_SIZE_WITH_AFFINITY: usize = 10_000;

/// The result of [`desired_routes`].
#[derive(Default)]
pub(crate) struct DesiredRoutes {
    pub routes: BTreeMap<Frontend, Route>,
    pub notices: BTreeSet<Notice>,
    pub without_local_endpoints: [[u32; 2]; 2],
}

pub(crate) fn desired_routes(
    service: &Service,
    slices: &[Slice],
    context: &NodeContext,
    api_servers: &ApiServers,
    load: Option<&Load>,
) -> DesiredRoutes {
    let mut desired = DesiredRoutes::default();
    desired.notices.extend(scheduler_notices(service, context));
    let mut candidates = BTreeMap::new();
    let (mut size, mut size_with_affinity, mut scheduling_size) = (0, 0, 0);
    for (count, (frontend, kind, port)) in requests(service).enumerate() {
        if count == MAX_FRONTENDS || size > MAX_SIZE {
            desired.notices.insert(Notice::TooLarge(if size > MAX_SIZE { MAX_SIZE } else { MAX_FRONTENDS }));
            break;
        }
        if desired.routes.contains_key(&frontend) {
            continue;
        }
        if kind == ClaimKind::ExternalIp && context.ignores_external_ips {
            desired.notices.insert(Notice::ExternalIpsDisabled);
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
                api_servers.allowed_behind(frontend, context).filter(|_| kind != ClaimKind::Allocated)
            {
                let servers = candidates.among(allowed);
                let route = to_api_servers(service, (frontend, kind), &servers, context);
                desired.notices.extend(match route {
                    None => Some(Notice::CapturesApiServer(frontend)),
                    Some(_) => {
                        (servers.len() < candidates.len()).then_some(Notice::NotAllApiServers(frontend))
                    }
                });
                desired.routes.extend(route.map(|route| (frontend, route)));
                continue;
            }
            let is_cluster_ip = kind == ClaimKind::Allocated
                && matches!(frontend, Frontend::Port(FrontendAddress::Address(_), ..));
            route.action = action(service, port, candidates, is_cluster_ip, context);
            let policies = [service.internal_is_local, service.external_is_local];
            if is_cluster_ip
                && policies != [false; 2]
                && route.action != Action::Reject
                && candidates.local().targets.is_empty()
            {
                for (count, is_local) in
                    desired.without_local_endpoints[usize::from(is_ipv6)].iter_mut().zip(policies)
                {
                    *count += u32::from(is_local);
                }
            }
            if port.protocol == Protocol::Udp {
                route.serving = candidates.serving();
            }
            if kind == ClaimKind::LoadBalancer {
                route.allowed_sources = allowed_sources(service, is_ipv6, &[], context);
            }
            if candidates.exceed_limit() {
                desired.notices.insert(Notice::TooManyEndpoints);
            }
            size += route.allowed_sources.as_ref().map_or(0, |ranges| ranges.len());
            if let Action::Forward(forward) = &mut route.action {
                size_with_affinity += forward.largest_selection();
                if forward.affinity.take_if(|_| size_with_affinity > MAX_SIZE_WITH_AFFINITY).is_some() {
                    desired.notices.insert(Notice::TooLargeForAffinity(MAX_SIZE_WITH_AFFINITY));
                }
                let extra = extra_size(forward);
                scheduling_size += extra;
                if extra > 0 && scheduling_size > MAX_SIZE {
                    forward.schedule = Schedule::Random;
                    desired.notices.insert(Notice::TooLargeForScheduler);
                }
            }
        }
        desired.routes.insert(frontend, route);
    }
    if let Some(load) = load {
        weigh(&mut desired.routes, load, MAX_SIZE.saturating_sub(size));
    }
    desired
}

/// What a scheduler adds in the kernel, in elements. A chain counts as 500, since every later one validates it again.
fn extra_size(forward: &Forward) -> usize {
    let count = forward.endpoints.targets.len() + forward.local_targets().len();
    match forward.schedule {
        _ if forward.affinity.is_some() || forward.largest_selection() < 2 => 0,
        Schedule::RoundRobin { .. } => 500 + count,
        Schedule::SourceHash => 8 * count,
        Schedule::Random | Schedule::LeastConnections => 0,
    }
}

fn scheduler_notices(service: &Service, context: &NodeContext) -> impl Iterator<Item = Notice> {
    let unknown = service.scheduler.as_deref().filter(|name| Scheduler::named(name).is_none());
    let cannot_hash = context.cannot_hash && service.scheduler_or(context.scheduler) == Scheduler::SourceHash;
    let unknown = unknown.map(|name| Notice::UnknownScheduler(name.to_owned()));
    unknown.into_iter().chain(cannot_hash.then_some(Notice::CannotHash))
}

/// Weighs the endpoints of `least-connections` routes, until that has added `room` repeats.
fn weigh(routes: &mut BTreeMap<Frontend, Route>, load: &Load, mut room: usize) {
    for (frontend, route) in routes {
        if let (Frontend::Port(_, protocol, _), Action::Forward(forward)) = (frontend, &mut route.action)
            && forward.schedule == Schedule::LeastConnections
            && room > 0
        {
            let before = forward.largest_selection();
            load::weigh(&mut forward.endpoints, *protocol, load);
            if let Exposure::ExternalLocal(local) = &mut forward.exposure {
                load::weigh(local, *protocol, load);
            }
            room = room.saturating_sub(forward.largest_selection() - before);
        }
    }
}

/// The route of a frontend through which the node reaches its API servers. If none of its endpoints is an API
/// server there is no route, and connections reach the address untranslated.
fn to_api_servers(
    service: &Service,
    (frontend, kind): (Frontend, ClaimKind),
    servers: &Candidates<'_>,
    context: &NodeContext,
) -> Option<Route> {
    // Hints, affinity or a hash could tie the node to a server that has died.
    let endpoints = Some(servers.without_hints()).filter(|it| !it.targets.is_empty())?;
    // A Local policy does not apply to the node's own connections.
    let exposure =
        if service.external_is_local { Exposure::ExternalLocal(servers.local()) } else { Exposure::External };
    let allowed = || allowed_sources(service, frontend.is_ipv6(), &context.node_addresses, context);
    Some(Route {
        service: service.name.clone(),
        allowed_sources: (kind == ClaimKind::LoadBalancer).then(allowed).flatten(),
        action: Action::Forward(Box::new(Forward {
            endpoints,
            exposure,
            affinity: None,
            schedule: Schedule::Random,
            ejections: [].into(),
        })),
        serving: [].into(),
    })
}

fn action(
    service: &Service,
    port: &Port,
    candidates: &Candidates<'_>,
    is_cluster_ip: bool,
    context: &NodeContext,
) -> Action {
    let cluster = candidates.cluster(context);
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
    let schedule = context.schedule(service.scheduler_or(context.scheduler));
    Action::Forward(Box::new(Forward { endpoints, exposure, affinity, schedule, ejections: [].into() }))
}

/// The Service's source ranges and the addresses in `exempt`; `None` if anyone may connect.
fn allowed_sources(
    service: &Service,
    is_ipv6: bool,
    exempt: &[IpAddr],
    context: &NodeContext,
) -> Option<Box<[IpNet]>> {
    let external = service.external.as_deref()?;
    let mut ranges = external.source_ranges.as_deref()?.to_vec();
    ranges.extend(exempt.iter().map(|address| IpNet::from(*address)));
    ranges.retain(|range| range.addr().is_ipv6() == is_ipv6);
    if ranges.iter().any(|range| range.prefix_len() == 0) {
        return None;
    }
    // A node that has the load balancer's address on an interface uses it as the source of its own connections to
    // that address. So if the node is allowed, allow that address too.
    if context.node_addresses.iter().any(|address| ranges.iter().any(|range| range.contains(address))) {
        ranges.extend(
            external.load_balancer_ips.iter().filter(|it| it.is_ipv6() == is_ipv6).map(|it| IpNet::from(*it)),
        );
    }
    ranges.sort_unstable();
    ranges.dedup_by(|later, earlier| earlier.contains(&*later));
    Some(ranges.into())
}

pub(crate) fn health_checks(service: &Service, slices: &[Slice]) -> Vec<HealthCheck> {
    let Some(port) = service.health_port else { return Vec::new() };
    let check = |is_ipv6| {
        let slices = slices.iter().filter(|slice| slice.is_ipv6() == is_ipv6 && !slice.ports.is_empty());
        // Terminating endpoints are not counted: they still get traffic that arrives, but the load balancer should
        // stop sending it.
        let local = slices.flat_map(Slice::endpoints).filter(|it| it.is_local && it.ready);
        HealthCheck {
            is_ipv6,
            port,
            local_endpoints: local.map(|it| it.address).collect::<BTreeSet<_>>().len(),
        }
    };
    service.cluster_ips.iter().map(|address| check(address.is_ipv6())).collect()
}
