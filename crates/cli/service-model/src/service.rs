//! A Service, and how its ports map to a pod's.

use std::net::IpAddr;

use files::Place;
use k8s_openapi::api::core::v1::{self as core, ContainerPort, PodSpec, ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use model::StringMap;
use routing::ServiceName;

use crate::convert::to_api;
use crate::slice::Slice;

/// A Service with its EndpointSlices.
#[derive(Clone, Debug)]
pub struct Service {
    /// Its namespace and name.
    pub name: ServiceName,
    /// The fields that the proxy reads. `clusterIPs` and each port's protocol are filled in.
    pub object: api::Service,
    /// The whole spec, as it was written.
    pub spec: ServiceSpec,
    /// Its pod selector, which may be empty.
    pub selector: StringMap,
    /// Its slices. The caller attaches them.
    pub slices: Vec<Slice>,
    /// Where it is in the files.
    pub place: Option<Place>,
}

impl Service {
    pub(crate) fn new(service: core::Service, place: Option<Place>) -> Self {
        let mut object: api::Service = to_api(&service);
        if object.spec.cluster_ips.is_empty() && !object.spec.cluster_ip.is_empty() {
            object.spec.cluster_ips.push(object.spec.cluster_ip.clone());
        }
        for port in object.spec.ports.iter_mut().filter(|port| port.protocol.is_empty()) {
            port.protocol = "TCP".into();
        }
        let spec = service.spec.unwrap_or_default();
        let selector = spec.selector.clone().unwrap_or_default();
        Self { name: (&object.metadata).into(), object, spec, selector, slices: Vec::new(), place }
    }

    /// A copy without slices.
    pub fn without_slices(&self) -> Self {
        let Self { name, object, spec, selector, .. } = self;
        let (name, object, spec, selector) = (name.clone(), object.clone(), spec.clone(), selector.clone());
        Self { name, object, spec, selector, slices: Vec::new(), place: None }
    }

    /// Its namespace.
    pub fn namespace(&self) -> &str {
        &self.object.metadata.namespace
    }

    /// Its ports, as they were written.
    pub fn ports(&self) -> &[ServicePort] {
        self.spec.ports.as_deref().unwrap_or_default()
    }

    /// Whether its selector matches a pod with these labels. An empty selector matches no pod.
    pub fn selects(&self, labels: &StringMap) -> bool {
        !self.selector.is_empty() && self.selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    /// Whether a proxy writes rules for it.
    pub fn is_proxied(&self) -> bool {
        routing::Service::new(&self.object).is_some()
    }

    /// Its ClusterIPs.
    pub fn cluster_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.object.spec.cluster_ips.iter().filter_map(|text| api::parse_address(text))
    }

    /// Its load balancer addresses and externalIPs. The API server does not allocate them, so Services can share one.
    pub fn external_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let balancers = self.object.status.load_balancer.ingress.iter().map(|ingress| &ingress.ip);
        balancers.chain(&self.object.spec.external_ips).filter_map(|text| api::parse_address(text))
    }

    /// Its ClusterIPs, then its external addresses.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.cluster_ips().chain(self.external_addresses())
    }

    /// The address that `loadBalancerIP` asks for.
    pub fn requested_balancer_ip(&self) -> Option<IpAddr> {
        api::parse_address(self.spec.load_balancer_ip.as_ref()?)
    }

    /// Whether one of its ports has this number.
    pub fn has_port(&self, number: i32) -> bool {
        self.ports().iter().any(|port| port.port == number)
    }

    /// The endpoints of all its slices.
    pub fn endpoints(&self) -> impl Iterator<Item = &api::Endpoint> {
        self.slices.iter().flat_map(|slice| &slice.object.endpoints)
    }
}

/// A port's protocol, which defaults to TCP.
pub fn protocol_of(field: &Option<String>) -> &str {
    field.as_deref().filter(|protocol| !protocol.is_empty()).unwrap_or("TCP")
}

/// A port's `targetPort`, which defaults to the port's own number.
pub fn target_port(port: &ServicePort) -> IntOrString {
    let unset = [IntOrString::Int(0), IntOrString::String(String::new())];
    port.target_port.clone().filter(|target| !unset.contains(target)).unwrap_or(IntOrString::Int(port.port))
}

/// The number that `port` targets in a pod with these container ports. `None` if none of them has the target's name.
pub fn target_port_number(port: &ServicePort, declared: &[ContainerPort]) -> Option<i32> {
    let name = match target_port(port) {
        IntOrString::Int(number) => return Some(number),
        IntOrString::String(name) => Some(name),
    };
    let mut named = declared.iter().filter(|it| it.name == name);
    named.find(|it| protocol_of(&it.protocol) == protocol_of(&port.protocol)).map(|it| it.container_port)
}

/// The ports of a pod's containers and sidecars.
pub fn container_ports(pod: &PodSpec) -> Vec<ContainerPort> {
    let init_containers = pod.init_containers.iter().flatten();
    let sidecars = init_containers.filter(|it| it.restart_policy.as_deref() == Some("Always"));
    pod.containers.iter().chain(sidecars).flat_map(|it| it.ports.clone().unwrap_or_default()).collect()
}
