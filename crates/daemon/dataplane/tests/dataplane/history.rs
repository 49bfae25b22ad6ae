//! Random histories of a small cluster. Names and addresses are few, so that they collide.

use std::collections::{BTreeMap, HashMap};

use dataplane::{Layout, PodTraffic, Sharing};
use netfilter::nft::Interface;
use proptest::collection::{btree_map, btree_set, hash_map, vec};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{Config, RngSeed};
use routing::{
    Connections, Ejection, Load, NodeContext, Protocol, Router, Scheduler, Service, ServiceName, Slice,
};
use serde_json::json;

use crate::objects::{self, Put, THIS_NODE};

const SERVICES: &[&str] = &["a", "b", "c", "d"];
const SLICES: &[&str] = &["s1", "s2", "s3", "s4", "s5", "s6"];
const ADDRESSES: &[&str] = &["198.19.0.1", "198.51.100.1", "198.51.100.2", "2001:db8:4::1"];
const PORTS: &[(&str, &str, u16)] = &[("http", "TCP", 80), ("dns", "UDP", 80), ("", "SCTP", 9)];

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[derive(Clone, Debug)]
pub enum Event {
    Service(Box<api::Service>),
    Slice(Box<api::EndpointSlice>),
    DeleteService(&'static str),
    DeleteSlice(&'static str),
    /// Objects are deleted without a watch event, and a relist reveals it.
    Relist(&'static str, &'static str),
    NodeContext(NodeContext),
    Layout(Layout),
    Loads(HashMap<ServiceName, Load>),
    Ejections(HashMap<ServiceName, Vec<Ejection>>),
}

/// Bursts of events. The rules are brought up to date after each.
pub fn histories() -> impl Strategy<Value = Vec<Vec<Event>>> {
    let event = prop_oneof![
        6 => service().prop_map(|service| Event::Service(Box::new(service))),
        8 => slice().prop_map(|slice| Event::Slice(Box::new(slice))),
        1 => select(SERVICES).prop_map(Event::DeleteService),
        1 => select(SLICES).prop_map(Event::DeleteSlice),
        1 => (select(SERVICES), select(SLICES)).prop_map(|(service, slice)| Event::Relist(service, slice)),
        1 => node_context().prop_map(Event::NodeContext),
        2 => loads().prop_map(Event::Loads),
        2 => ejections().prop_map(Event::Ejections),
        1 => layout().prop_map(Event::Layout),
    ];
    vec(vec(event, 1..6), 4..14)
}

fn policy(is_local: bool) -> &'static str {
    if is_local { "Local" } else { "Cluster" }
}

fn service() -> impl Strategy<Value = api::Service> {
    let addresses = || subsequence(ADDRESSES, 0..3);
    let ranges = subsequence(&["203.0.113.0/24", "203.0.113.128/25", "198.18.0.7/32", "2001:db8::/33"], 0..3);
    let identity =
        (select(SERVICES), 1..5, 0..3i64, subsequence(PORTS, 1..=3), proptest::option::of(30_000..30_003));
    let scheduler = proptest::option::of(select(&Scheduler::ALL[..]));
    (identity, addresses(), addresses(), ranges, any::<[bool; 4]>(), scheduler).prop_map(|(identity, external, balancers, ranges, flags, scheduler)| {
        let ((name, number, created, ports, node_port), [is_dual, internal, local, sticky]) = (identity, flags);
        let port = |(name, protocol, port)| json!({ "name": name, "protocol": protocol, "port": port, "nodePort": node_port.unwrap_or(0) });
        let cluster_ips = [format!("198.19.0.{number}"), format!("2001:db8:3::{number}")];
        let spec = json!({
            "clusterIPs": cluster_ips[..=usize::from(is_dual)],
            "ports": ports.into_iter().map(port).collect::<Vec<_>>(),
            "externalIPs": external,
            "loadBalancerSourceRanges": ranges,
            "internalTrafficPolicy": policy(internal),
            "externalTrafficPolicy": policy(local),
            "sessionAffinity": if sticky { "ClientIP" } else { "None" },
        });
        let mut service = objects::service(name, spec);
        service.metadata.creation_timestamp = Some(api::Time { seconds: created });
        service.metadata.annotations.extend(scheduler.map(|it| (Scheduler::ANNOTATION.to_owned(), it.to_string())));
        let ingress = |ip: &str| api::LoadBalancerIngress { ip: ip.to_owned(), ip_mode: String::new() };
        service.status.load_balancer.ingress = balancers.into_iter().map(ingress).collect();
        service
    })
}

fn slice() -> impl Strategy<Value = api::EndpointSlice> {
    let likely = |odds| proptest::bool::weighted(odds);
    let endpoint = (
        1..16,
        likely(0.8),
        likely(0.8),
        likely(0.3),
        select(&[THIS_NODE, "there"]),
        select(&["east", "west"]),
    );
    let shape = (likely(0.3), likely(0.3), likely(0.2), 8080..8082);
    (select(SLICES), select(SERVICES), shape, subsequence(PORTS, 2..=3), vec(endpoint, 0..14)).prop_map(
        |(name, service, (is_ipv6, has_zones, has_nodes, target), ports, endpoints)| {
            let hint = |is_given: bool, name| if is_given { json!([{ "name": name }]) } else { json!([]) };
            let endpoint = |(number, ready, serving, terminating, node, zone)| {
                json!({
                    "addresses": [if is_ipv6 { format!("2001:db8:2::{number}") } else { format!("198.18.0.{number}") }],
                    "conditions": { "ready": ready, "serving": serving, "terminating": terminating },
                    "nodeName": node,
                    "hints": { "forZones": hint(has_zones, zone), "forNodes": hint(has_nodes, node) },
                })
            };
            let port = |(name, protocol, _)| json!({ "name": name, "protocol": protocol, "port": target });
            let body = json!({
                "addressType": if is_ipv6 { "IPv6" } else { "IPv4" },
                "ports": ports.into_iter().map(port).collect::<Vec<_>>(),
                "endpoints": endpoints.into_iter().map(endpoint).collect::<Vec<_>>(),
            });
            objects::slice(name, service, body)
        },
    )
}

fn loads() -> impl Strategy<Value = HashMap<ServiceName, Load>> {
    let endpoint = (select(&Protocol::ALL[..]), 1..16u16, 8080..8082u16)
        .prop_map(|(protocol, number, port)| (protocol, (objects::pod(number), port).into()));
    let load = btree_map(
        endpoint,
        (1..9u32, 0..3u32).prop_map(|(open, recent)| Connections { open, recent }),
        20..60,
    );
    hash_map(select(SERVICES).prop_map(|name| ServiceName::new("test", name)), load, 0..4)
}

fn ejections() -> impl Strategy<Value = HashMap<ServiceName, Vec<Ejection>>> {
    let ejection =
        (proptest::option::of(20..22u16), 1..16u16, 8080..8082u16).prop_map(|(client, number, port)| {
            Ejection { client: client.map(objects::pod), endpoint: (objects::pod(number), port).into() }
        });
    let distinct = btree_set(ejection, 1..12).prop_map(Vec::from_iter);
    hash_map(select(SERVICES).prop_map(|name| ServiceName::new("test", name)), distinct, 0..4)
}

fn node_context() -> impl Strategy<Value = NodeContext> {
    let servers = subsequence(&["198.51.100.1:80", "[2001:db8:4::1]:80"], 0..=2);
    (
        proptest::option::of(select(&["east", "west"])),
        select(&["203.0.113.5", "198.18.0.1"]),
        servers,
        any::<bool>(),
        select(&Scheduler::ALL[..]),
    )
        .prop_map(|(zone, address, servers, ignores_node_hints, scheduler)| NodeContext {
            zone: zone.map(str::to_owned),
            node_addresses: vec![address.parse().unwrap()],
            api_servers: servers.iter().map(|server| server.parse().unwrap()).collect(),
            ignores_node_hints,
            scheduler,
            ..NodeContext::default()
        })
}

fn layout() -> impl Strategy<Value = Layout> {
    let networks = || {
        let texts = subsequence(&["198.18.0.0/15", "203.0.113.5/32", "2001:db8:2::/48", "::/0"], 0..=3);
        texts.prop_map(|texts| texts.iter().map(|text| text.parse().unwrap()).collect::<Vec<_>>())
    };
    let interface =
        any::<bool>().prop_map(|is_prefix| PodTraffic::Interface(Interface::new("pod", is_prefix).unwrap()));
    let pods = prop_oneof![networks().prop_map(PodTraffic::Networks), interface];
    let sharing = prop_oneof![
        Just(Sharing::Nothing),
        Just(Sharing::Nftables),
        any::<[bool; 2]>()
            .prop_map(|[keeps_claims, is_written]| Sharing::Iptables { keeps_claims, is_written }),
    ];
    (0..32u32, pods, networks(), networks(), sharing, any::<[bool; 7]>()).prop_map(
        |(bit, pods, node_port_networks, service_networks, sharing, flags)| {
            let [
                masquerades_all,
                localhost_node_ports,
                has_ipvs_leftovers,
                can_reject,
                refuses_other_ports,
                drops_unallocated,
                watches_replies,
            ] = flags;
            Layout {
                masquerade_mark: 1 << bit,
                masquerades_all,
                pods,
                node_port_networks,
                localhost_node_ports,
                guards_loopback: localhost_node_ports,
                sharing,
                unreachable_servers: Vec::from_iter(can_reject.then(|| "203.0.113.5:6443".parse().unwrap())),
                refuses_other_ports,
                drops_unallocated,
                exempt_addresses: service_networks.iter().map(|network| network.addr()).collect(),
                service_networks,
                has_ipvs_leftovers,
                can_reject,
                watches_replies,
                counts_connections: watches_replies != masquerades_all,
            }
        },
    )
}

/// The objects that the events so far have left, and a router that was given the events one by one.
#[derive(Default)]
pub struct Cluster {
    services: BTreeMap<String, api::Service>,
    slices: BTreeMap<String, api::EndpointSlice>,
    node_context: NodeContext,
    loads: HashMap<ServiceName, Load>,
    ejections: HashMap<ServiceName, Vec<Ejection>>,
    pub layout: Layout,
    pub router: Router,
}

impl Cluster {
    pub fn apply(&mut self, burst: Vec<Event>) {
        let metadata = |name| objects::web(name, "").metadata;
        for event in burst {
            match event {
                Event::Service(service) => {
                    self.router.put_service(&service);
                    self.services.insert(service.metadata.name.clone(), *service);
                }
                Event::Slice(slice) => {
                    self.router.put_slice(&slice);
                    self.slices.insert(slice.metadata.name.clone(), *slice);
                }
                Event::DeleteService(name) => {
                    self.router.set_service((&metadata(name)).into(), None);
                    self.services.remove(name);
                }
                Event::DeleteSlice(name) => {
                    self.router.set_slice((&metadata(name)).into(), None);
                    self.slices.remove(name);
                }
                Event::Relist(service, slice) => {
                    self.services.remove(service);
                    self.slices.remove(slice);
                    self.router.replace_services(self.services.values().filter_map(Service::new).collect());
                    self.router.replace_slices(
                        self.slices.values().filter_map(|it| Slice::new(it, THIS_NODE)).collect(),
                    );
                }
                Event::NodeContext(node_context) => {
                    self.router.set_node_context(node_context.clone());
                    self.node_context = node_context;
                }
                Event::Loads(loads) => {
                    self.router.set_loads(loads.clone());
                    self.loads = loads;
                }
                Event::Ejections(ejections) => {
                    self.router.set_ejections(ejections.clone());
                    self.ejections = ejections;
                }
                Event::Layout(layout) => self.layout = layout,
            }
        }
    }

    /// A router that has seen only the objects as they now are.
    pub fn fresh_router(&self) -> Router {
        let mut router = Router::default();
        router.set_node_context(self.node_context.clone());
        router.set_loads(self.loads.clone());
        router.set_ejections(self.ejections.clone());
        self.slices.values().rev().fold(&mut router, Put::put_slice);
        self.services.values().rev().fold(&mut router, Put::put_service);
        router
    }
}
