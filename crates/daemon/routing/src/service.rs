//! A Service, reduced to what routing needs.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use arcstr::ArcStr;
use ipnet::IpNet;

use crate::{Exemption, Protocol, Scheduler};

const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;
/// How much of a scheduler's name is kept. An annotation may have 256 KiB.
const MAX_SCHEDULER_LEN: usize = 40;

/// `namespace/name`. Copies share their text, and take one word each.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ServiceName(ArcStr);

impl ServiceName {
    /// The Service `name` in `namespace`.
    pub fn new(namespace: &str, name: &str) -> Self {
        Self([namespace, name].join("/").into())
    }

    /// Reads `namespace/name`.
    pub fn parse(text: &str) -> Option<Self> {
        text.contains('/').then(|| Self(text.into()))
    }

    /// The namespace and the name.
    pub fn parts(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or(("", &self.0))
    }

    /// The whole text.
    pub fn text(&self) -> &ArcStr {
        &self.0
    }
}

impl From<&api::ObjectMeta> for ServiceName {
    fn from(metadata: &api::ObjectMeta) -> Self {
        Self::new(&metadata.namespace, &metadata.name)
    }
}

impl fmt::Display for ServiceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A Service that the proxy handles.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub(crate) name: ServiceName,
    pub(crate) uid: Box<str>,
    pub(crate) created: i64,
    pub(crate) cluster_ips: Box<[IpAddr]>,
    pub(crate) ports: Arc<[Port]>,
    pub(crate) internal_is_local: bool,
    pub(crate) external_is_local: bool,
    pub(crate) affinity_seconds: Option<u32>,
    /// The start of its scheduler annotation, which may be wrong.
    pub(crate) scheduler: Option<ArcStr>,
    pub(crate) health_port: Option<u16>,
    /// Boxed, since most Services have none.
    pub(crate) external: Option<Box<External>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Port {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub number: u16,
    pub node_port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct External {
    pub external_ips: Box<[IpAddr]>,
    pub load_balancer_ips: Box<[IpAddr]>,
    /// `Some` whenever the Service lists any range, even if none can be parsed, so that it fails closed.
    pub source_ranges: Option<Box<[IpNet]>>,
}

impl Service {
    /// Reduces `service`; `None` if it is headless, an ExternalName or another proxy's.
    pub fn new(service: &api::Service) -> Option<Self> {
        let api::Service { metadata, spec, status } = service;
        let listed = if spec.cluster_ips.is_empty() {
            std::slice::from_ref(&spec.cluster_ip)
        } else {
            &spec.cluster_ips
        };
        let mut cluster_ips = addresses(listed.iter());
        cluster_ips.dedup_by_key(|address| address.is_ipv4());
        if cluster_ips.is_empty() || Exemption::of(service).is_some() {
            return None;
        }
        let external_is_local = spec.external_traffic_policy == "Local";
        let timeout =
            u32::try_from(spec.session_affinity_config.client_ip.timeout_seconds).ok().filter(|it| *it > 0);
        // With `ipMode: Proxy`, traffic must pass through the load balancer, which may terminate TLS or add a
        // header.
        let balancers = status.load_balancer.ingress.iter().filter(|ingress| ingress.ip_mode != "Proxy");
        let ranges = &spec.load_balancer_source_ranges;
        let external = External {
            external_ips: addresses(spec.external_ips.iter()).into(),
            load_balancer_ips: addresses(balancers.map(|ingress| &ingress.ip)).into(),
            source_ranges: (!ranges.is_empty())
                .then(|| ranges.iter().filter_map(|it| api::parse_network(it)).collect()),
        };
        Some(Self {
            name: metadata.into(),
            uid: metadata.uid.as_str().into(),
            created: metadata.creation_timestamp.map_or(0, |time| time.seconds),
            cluster_ips: cluster_ips[..].into(),
            ports: spec.ports.iter().filter_map(Port::new).collect(),
            internal_is_local: spec.internal_traffic_policy == "Local",
            external_is_local,
            affinity_seconds: (spec.session_affinity == "ClientIP")
                .then(|| timeout.unwrap_or(DEFAULT_AFFINITY_SECONDS)),
            scheduler: (metadata.annotations.get(Scheduler::ANNOTATION))
                .map(|name| name[..name.floor_char_boundary(MAX_SCHEDULER_LEN)].into()),
            health_port: api::parse_port(spec.health_check_node_port)
                .filter(|_| external_is_local && spec.r#type == "LoadBalancer"),
            external: (external.external_ips.len() + external.load_balancer_ips.len() > 0)
                .then(|| Box::new(external)),
        })
    }

    /// Its namespace and name.
    pub fn name(&self) -> &ServiceName {
        &self.name
    }

    /// The scheduler that its annotation names, or else `default`.
    pub(crate) fn scheduler_or(&self, default: Scheduler) -> Scheduler {
        self.scheduler.as_deref().and_then(Scheduler::named).unwrap_or(default)
    }

    /// Its UID, by which an Event refers to it.
    pub fn uid(&self) -> &str {
        &self.uid
    }
}

impl Port {
    fn new(port: &api::ServicePort) -> Option<Self> {
        Some(Self {
            name: port.name.as_str().into(),
            protocol: Protocol::parse(&port.protocol)?,
            number: api::parse_port(port.port)?,
            node_port: api::parse_port(port.node_port),
        })
    }
}

fn addresses<'a>(texts: impl Iterator<Item = &'a String>) -> Vec<IpAddr> {
    let mut addresses: Vec<_> = texts.filter_map(|text| api::parse_address(text)).collect();
    addresses.retain(|address| !address.is_unspecified());
    addresses.sort_unstable();
    addresses.dedup();
    addresses
}
