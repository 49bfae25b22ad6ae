//! An EndpointSlice, reduced to what routing on one node needs.

use std::net::IpAddr;
use std::sync::Arc;

use crate::{NodeContext, Protocol, ServiceName};

const TRIGGER_ANNOTATION: &str = "endpoints.kubernetes.io/last-change-trigger-time";

/// The namespace and name of an EndpointSlice.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SliceName(Arc<str>);

impl SliceName {
    pub(crate) fn text(&self) -> &str {
        &self.0
    }
}

impl From<&api::ObjectMeta> for SliceName {
    fn from(metadata: &api::ObjectMeta) -> Self {
        Self([metadata.namespace.as_str(), &metadata.name].join("/").into())
    }
}

/// Some of a Service's endpoints, as one node sees them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub(crate) name: SliceName,
    pub(crate) service: ServiceName,
    pub(crate) is_ipv6: bool,
    pub(crate) ports: Box<[Port]>,
    pub(crate) endpoints: Box<[Endpoint]>,
    pub(crate) trigger: Option<jiff::Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Port {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub number: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Endpoint {
    pub address: IpAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub is_local: bool,
    /// Whether its node hints name this node; `None` when it has none.
    pub is_for_this_node: Option<bool>,
    pub for_zones: Box<[Box<str>]>,
}

// A large cluster has hundreds of thousands of these.
const _: () = assert!(size_of::<Endpoint>() <= 40);

impl Slice {
    /// Reduces `slice` for the node `node_name`. `None` if its address type is FQDN, it has no Service, or it has
    /// one of the [`SKIPPED_LABELS`](crate::SKIPPED_LABELS).
    pub fn new(slice: &api::EndpointSlice, node_name: &str) -> Option<Self> {
        let metadata = &slice.metadata;
        let service =
            metadata.labels.get(api::SERVICE_LABEL).filter(|_| crate::skipping_label(metadata).is_none())?;
        let is_ipv6 = match slice.address_type.as_str() {
            "IPv4" => false,
            "IPv6" => true,
            _ => return None,
        };
        let endpoints = slice.endpoints.iter().filter_map(|endpoint| Endpoint::new(endpoint, node_name));
        Some(Self {
            name: metadata.into(),
            service: ServiceName::new(&metadata.namespace, service),
            is_ipv6,
            ports: slice.ports.iter().filter_map(Port::new).collect(),
            endpoints: endpoints.filter(|endpoint| endpoint.address.is_ipv6() == is_ipv6).collect(),
            trigger: metadata.annotations.get(TRIGGER_ANNOTATION).and_then(|text| text.parse().ok()),
        })
    }

    /// The time of the pod or Service change that caused this version, and whether the slice is for IPv6.
    pub fn trigger(&self) -> Option<(jiff::Timestamp, bool)> {
        self.trigger.map(|time| (time, self.is_ipv6))
    }
}

impl Port {
    fn new(port: &api::EndpointPort) -> Option<Self> {
        let (protocol, number) = (Protocol::parse(&port.protocol)?, api::parse_port(port.port)?);
        Some(Self { name: port.name.as_str().into(), protocol, number })
    }
}

impl Endpoint {
    pub fn is_for_zone(&self, context: &NodeContext) -> bool {
        self.for_zones.iter().any(|hint| Some(&**hint) == context.zone.as_deref())
    }

    fn new(endpoint: &api::Endpoint, node_name: &str) -> Option<Self> {
        let api::EndpointHints { for_zones, for_nodes } = &endpoint.hints;
        Some(Self {
            address: api::parse_address(endpoint.addresses.first()?)?,
            ready: endpoint.conditions.ready.unwrap_or(true),
            serving: endpoint.conditions.serving.unwrap_or(true),
            terminating: endpoint.conditions.terminating.unwrap_or(false),
            is_local: endpoint.node_name == node_name,
            is_for_this_node: (!for_nodes.is_empty())
                .then(|| for_nodes.iter().any(|hint| hint.name == node_name)),
            for_zones: for_zones.iter().map(|hint| hint.name.as_str().into()).collect(),
        })
    }
}
