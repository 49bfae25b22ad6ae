//! An EndpointSlice, reduced to what routing on one node needs.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use arcstr::ArcStr;

use crate::{AddressList, NodeContext, Protocol, ServiceName};

const TRIGGER_ANNOTATION: &str = "endpoints.kubernetes.io/last-change-trigger-time";

/// The namespace and name of an EndpointSlice.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SliceName(ArcStr);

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
    pub(crate) ports: Arc<[Port]>,
    endpoints: AddressList<StoredEndpoint>,
    /// The distinct lists of zones that its endpoints are hinted for. Boxed, since most slices have none.
    zone_lists: Option<Box<ZoneLists>>,
    /// In microseconds since 1970, or 0.
    trigger: i64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct ZoneLists(Box<[Box<[Box<str>]>]>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Port {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub number: u16,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Endpoint<'a> {
    pub address: IpAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub is_local: bool,
    /// Whether its node hints name this node; `None` when it has none.
    pub is_for_this_node: Option<bool>,
    pub for_zones: &'a [Box<str>],
}

/// An [`Endpoint`] without its address, in four bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct StoredEndpoint {
    /// A bit for each of the booleans.
    flags: u8,
    /// An index into the slice's `zone_lists`, or [`NO_ZONES`].
    zone_list: u16,
}

const NO_ZONES: u16 = u16::MAX;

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
        let mut zone_lists = HashMap::new();
        let endpoints = slice.endpoints.iter().filter_map(|endpoint| {
            let address = api::parse_address(endpoint.addresses.first()?)?;
            let zones = Vec::from_iter(endpoint.hints.for_zones.iter().map(|hint| hint.name.as_str()));
            // The API server allows only 1,000 endpoints in a slice.
            let next = u16::try_from(zone_lists.len()).unwrap_or(NO_ZONES);
            let zone_list =
                if zones.is_empty() { NO_ZONES } else { *zone_lists.entry(zones).or_insert(next) };
            Some((address, StoredEndpoint::new(endpoint, node_name, zone_list)))
        });
        let endpoints = AddressList::new(is_ipv6, endpoints);
        let mut zone_lists = Vec::from_iter(zone_lists);
        zone_lists.sort_unstable_by_key(|(_, index)| *index);
        let zone_lists: Box<[_]> =
            zone_lists.into_iter().map(|(zones, _)| zones.into_iter().map(Box::from).collect()).collect();
        let trigger = metadata.annotations.get(TRIGGER_ANNOTATION).and_then(|text| text.parse().ok());
        Some(Self {
            name: metadata.into(),
            service: ServiceName::new(&metadata.namespace, service),
            ports: slice.ports.iter().filter_map(Port::new).collect(),
            endpoints,
            zone_lists: (!zone_lists.is_empty()).then(|| Box::new(ZoneLists(zone_lists))),
            trigger: trigger.map_or(0, jiff::Timestamp::as_microsecond),
        })
    }

    /// Its namespace and name.
    pub fn name(&self) -> &SliceName {
        &self.name
    }

    /// The time of the pod or Service change that caused this version, and whether the slice is for IPv6.
    pub fn trigger(&self) -> Option<(jiff::Timestamp, bool)> {
        let time = jiff::Timestamp::from_microsecond(self.trigger).ok().filter(|_| self.trigger != 0)?;
        Some((time, self.is_ipv6()))
    }

    pub(crate) fn is_ipv6(&self) -> bool {
        self.endpoints.is_ipv6()
    }

    pub(crate) fn endpoints(&self) -> impl Iterator<Item = Endpoint<'_>> {
        let zone_lists = self.zone_lists.as_ref().map_or(&[][..], |lists| &lists.0);
        self.endpoints.iter().map(|(address, stored)| stored.unpack(address, zone_lists))
    }
}

impl Port {
    fn new(port: &api::EndpointPort) -> Option<Self> {
        let (protocol, number) = (Protocol::parse(&port.protocol)?, api::parse_port(port.port)?);
        Some(Self { name: port.name.as_str().into(), protocol, number })
    }
}

impl Endpoint<'_> {
    pub fn is_for_zone(&self, context: &NodeContext) -> bool {
        self.for_zones.iter().any(|hint| Some(&**hint) == context.zone.as_deref())
    }
}

impl StoredEndpoint {
    fn new(endpoint: &api::Endpoint, node_name: &str, zone_list: u16) -> Self {
        let (conditions, for_nodes) = (&endpoint.conditions, &endpoint.hints.for_nodes);
        let flags = [
            conditions.ready.unwrap_or(true),
            conditions.serving.unwrap_or(true),
            conditions.terminating.unwrap_or(false),
            endpoint.node_name == node_name,
            !for_nodes.is_empty(),
            for_nodes.iter().any(|hint| hint.name == node_name),
        ];
        Self { flags: (0..).zip(flags).map(|(bit, is_set)| u8::from(is_set) << bit).sum(), zone_list }
    }

    fn unpack(self, address: IpAddr, zone_lists: &[Box<[Box<str>]>]) -> Endpoint<'_> {
        let [ready, serving, terminating, is_local, has_node_hints, is_for_this_node] =
            std::array::from_fn(|bit| self.flags >> bit & 1 == 1);
        Endpoint {
            address,
            ready,
            serving,
            terminating,
            is_local,
            is_for_this_node: has_node_hints.then_some(is_for_this_node),
            for_zones: zone_lists.get(usize::from(self.zone_list)).map_or(&[], |zones| zones),
        }
    }
}
