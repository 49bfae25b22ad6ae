//! An EndpointSlice, read from an object or built from a list of backends.

use std::collections::BTreeMap;
use std::net::IpAddr;

use api::SERVICE_LABEL;
use files::Place;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use routing::ServiceName;

use crate::convert::to_api;

/// An EndpointSlice.
#[derive(Clone, Debug, Default)]
pub struct Slice {
    /// The fields that the proxy reads.
    pub object: api::EndpointSlice,
    /// The name of the pod behind each address, where the slice gives one.
    pub pods: BTreeMap<IpAddr, String>,
    /// The zone of each node that has an endpoint, where the slice gives one.
    pub zones: BTreeMap<String, String>,
    /// Where it is in the files.
    pub place: Option<Place>,
}

/// An endpoint that is not yet in a slice.
pub struct Backend {
    /// Its address.
    pub ip: IpAddr,
    /// The name of its pod.
    pub pod: Option<String>,
    /// Its conditions, node and hints.
    pub endpoint: api::Endpoint,
    /// The name, protocol and number of each of its ports.
    pub ports: Vec<(String, String, i32)>,
}

impl Slice {
    pub(crate) fn new(written: EndpointSlice, place: Option<Place>) -> Self {
        let mut slice = Self { object: to_api(&written), place, ..Self::default() };
        for endpoint in written.endpoints.into_iter().flatten() {
            let ip = endpoint.addresses.first().and_then(|text| api::parse_address(text));
            slice.pods.extend(ip.zip(endpoint.target_ref.and_then(|target| target.name)));
            slice.zones.extend(endpoint.node_name.zip(endpoint.zone));
        }
        slice
    }

    /// Makes one slice for each IP family and set of ports, as the EndpointSlice controller does.
    ///
    /// The first slice has the Service's own name, because the router recognises `default/kubernetes` by that.
    pub fn build(service: &ServiceName, backends: impl IntoIterator<Item = Backend>) -> Vec<Self> {
        let mut slices = BTreeMap::<_, Self>::new();
        for Backend { ip, pod, endpoint, ports } in backends {
            let slice = slices.entry((if ip.is_ipv6() { "IPv6" } else { "IPv4" }, ports)).or_default();
            slice.object.endpoints.push(api::Endpoint { addresses: vec![ip.to_string()], ..endpoint });
            slice.pods.extend(pod.map(|name| (ip, name)));
        }
        let (namespace, name) = service.parts();
        for (index, ((family, ports), Self { object, .. })) in slices.iter_mut().enumerate() {
            let port = |(name, protocol, port)| api::EndpointPort { name, protocol, port };
            object.ports = ports.iter().cloned().map(port).collect();
            object.address_type = (*family).to_owned();
            object.metadata.namespace = namespace.to_owned();
            object.metadata.name = if index == 0 { name.to_owned() } else { format!("{name}#{index}") };
            object.metadata.labels.insert(SERVICE_LABEL.to_owned(), name.to_owned());
        }
        slices.into_values().collect()
    }

    /// A copy that has these endpoints instead, and no names of pods or zones.
    pub fn with_endpoints(&self, endpoints: Vec<api::Endpoint>) -> Self {
        let api::EndpointSlice { metadata, ports, address_type, .. } = &self.object;
        let (metadata, ports, address_type) = (metadata.clone(), ports.clone(), address_type.clone());
        Self { object: api::EndpointSlice { metadata, endpoints, ports, address_type }, ..Self::default() }
    }

    /// The Service that the slice's label names.
    pub fn service(&self) -> Option<ServiceName> {
        let metadata = &self.object.metadata;
        Some(ServiceName::new(&metadata.namespace, metadata.labels.get(SERVICE_LABEL)?))
    }

    /// An endpoint's address. Only the first of its addresses counts.
    pub fn address(endpoint: &api::Endpoint) -> Option<IpAddr> {
        api::parse_address(endpoint.addresses.first()?)
    }

    /// The addresses of the slice's endpoints.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.object.endpoints.iter().filter_map(Self::address)
    }
}
