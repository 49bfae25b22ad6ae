//! The Services of a soak: some never touched, some always changing size, and some that come and go.

use fastrand::Rng;
use serde_json::json;
use testbed::{Endpoint, Family, Object, Service, ranges};

use crate::topology::{CHANGING_PORT, POOL, STEADY_POOL, STEADY_PORT, Topology, set_endpoints};

/// Endpoint counts on either side of 8 and of 128, where the data plane changes how it picks an endpoint.
const COUNTS: [usize; 12] = [1, 1, 2, 3, 7, 8, 9, 10, 17, 128, 129, POOL];

/// A Service whose number of endpoints changes all the time, but never to none.
pub struct Resizing {
    pub service: Service,
    /// Whether endpoints that leave stay listed as terminating. Otherwise the proxy deletes their UDP
    /// conntrack entries, which loses any answer in flight, so such a Service has only TCP.
    drains: bool,
    /// How many of the pool's endpoints the Service chooses from.
    pool_size: usize,
}

fn tcp(name: &str) -> Service {
    Service::new(name).tcp("tcp", 80).families(&Family::BOTH)
}

fn both(name: &str) -> Service {
    tcp(name).udp("udp", 53)
}

fn scheduled(service: Service, scheduler: &str) -> Service {
    service.with(json!({"metadata": {"annotations": {"nodegate/scheduler": scheduler}}}))
}

pub fn steady(topology: &Topology, plain: usize) -> Vec<Service> {
    let (api, external) = (topology.cluster.api(), |offset| ranges::EXTERNAL.nth(offset));
    let clients = ranges::LAN.into_iter().chain(ranges::PODS);
    let special = [
        both("node-port").node_port(),
        both("external").external_ips(external(1)),
        both("guarded").load_balancer(external(2)).source_ranges(clients),
        both("local").load_balancer(external(3)).external_local().internal_local(),
        both("sticky").affinity(5),
    ];
    let all = special.into_iter().chain((0..plain).map(|number| both(&format!("plain-{number}"))));
    let create = |(number, service)| {
        let service = api.create(service);
        set_endpoints(api, &service, STEADY_PORT, &topology.pool[..=number * 5 % STEADY_POOL]);
        service
    };
    all.enumerate().map(create).collect()
}

pub fn resizing(topology: &Topology) -> Vec<Resizing> {
    let api = topology.cluster.api();
    let create = |(service, drains, pool_size)| {
        let service = api.create(service);
        set_endpoints(api, &service, CHANGING_PORT, &topology.pool[..1]);
        Resizing { service, drains, pool_size }
    };
    let all = [
        (tcp("resizing").node_port(), false, POOL),
        (tcp("resizing-local").load_balancer(ranges::EXTERNAL.nth(4)).external_local(), false, POOL),
        (tcp("resizing-sticky").affinity(1), false, 10),
        (both("resizing-draining"), true, POOL),
        (scheduled(tcp("resizing-in-turn").node_port(), "round-robin"), false, POOL),
        (scheduled(tcp("resizing-hashed"), "source-hash"), false, POOL),
    ];
    all.into_iter().map(create).collect()
}

impl Resizing {
    pub fn next_endpoints(&self, topology: &Topology, random: &mut Rng) -> Vec<Endpoint> {
        let mut endpoints = topology.pool[..self.pool_size].to_vec();
        random.shuffle(&mut endpoints);
        let left = endpoints.split_off(COUNTS[random.usize(..COUNTS.len())].min(self.pool_size));
        endpoints.extend(left.into_iter().filter(|_| self.drains).map(Endpoint::terminating));
        endpoints
    }
}

/// A Service of any kind. Its external addresses are so few that it often shares one with another Service.
pub fn transient(name: &str, random: &mut Rng) -> Service {
    use Family::{V4, V6};
    let families = [&[V4][..], &[V6], &[V4, V6], &[V6, V4]][random.usize(..4)];
    let external = ranges::EXTERNAL.nth(random.u32(100..104));
    let external = families.iter().map(|family| external[*family]);
    let bare = match random.u8(..3) {
        0 => Service::new(name).tcp("tcp", 80),
        1 => Service::new(name).udp("udp", 53),
        _ => Service::new(name).tcp("tcp", 80).udp("udp", 53).tcp("other", random.u16(1000..1004)),
    };
    let service = bare.clone().families(families);
    match random.u8(..11) {
        0 => bare.spec(json!({"type": "ExternalName", "externalName": "example.invalid"})),
        1 => service.spec(json!({"clusterIP": "None"})),
        2 => service.node_port(),
        3 => service.node_port().external_local(),
        4 => service.external_ips(external),
        5 => service.load_balancer(external),
        6 => service.load_balancer(external).source_ranges(ranges::LAN),
        7 => service.load_balancer(external).external_local(),
        8 => service.internal_local(),
        9 => service.node_port().affinity(30),
        _ => service,
    }
}

/// Any number of endpoints, none included, local or remote, with any conditions.
pub fn transient_endpoints(topology: &Topology, random: &mut Rng) -> Vec<Endpoint> {
    let count = if random.u8(..20) == 0 { POOL } else { random.usize(..14) };
    let (first, has_hints) = (random.usize(..=POOL - count), random.u8(..4) == 0);
    let vary = |endpoint: &Endpoint| {
        let zone = if random.bool() { topology.node.zone() } else { "another-zone" };
        let endpoint = if has_hints { endpoint.clone().for_zone(zone) } else { endpoint.clone() };
        match random.u8(..8) {
            0 => endpoint.unready(),
            1 => endpoint.terminating(),
            2 | 3 => endpoint.with(json!({"nodeName": "another-node"})),
            _ => endpoint,
        }
    };
    topology.pool[first..first + count].iter().map(vary).collect()
}
