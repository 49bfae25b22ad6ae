//! Does for a file's Services what a control plane would: gives them addresses, NodePorts and pods.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use api::SERVICE_LABEL;
use netfilter::Family;
use ops::terminal::counted;

use crate::addresses::{Allocator, Purpose};
use crate::manifest::{Manifest, Service, TargetPort, owner};

/// The most addresses and ports that traffic is sent to.
pub const MAX_FRONTENDS: usize = 200;
const MAX_PODS: usize = 250;
const MAX_POD_PORTS: usize = 2000;
/// The last of them counts as being on another node, so that a Local policy shows.
const INVENTED_PODS: usize = 3;

/// A machine's IPv4 and IPv6 address.
pub type Addresses = [IpAddr; 2];

/// All that the demo builds.
pub struct Plan {
    pub services: Vec<api::Service>,
    pub slices: Vec<api::EndpointSlice>,
    pub pods: BTreeMap<IpAddr, Pod>,
    pub node_name: String,
    pub zone: Option<String>,
    pub node: Addresses,
    /// A pod that only sends.
    pub client: Addresses,
    /// A machine outside the cluster.
    pub outsider: Addresses,
    pub notes: Vec<String>,
}

#[derive(Default)]
pub struct Pod {
    /// Empty if the file gives none.
    pub name: String,
    pub ports: BTreeSet<u16>,
}

pub fn over_limit(limit: &str) -> String {
    format!("needs more than the demo's limit of {limit}; use a part of it, such as one namespace")
}

impl Plan {
    pub fn new(manifest: Manifest) -> Result<Self, String> {
        let mut allocator = Allocator::avoiding(&manifest);
        let Manifest { services, mut slices, mut pod_names, mut zones, mut notes, .. } = manifest;
        let node_name = busiest_node(&slices).inspect(|name| {
            notes.push(format!("The demo's node plays {name}, which has the most endpoints."));
        });
        let node_name = node_name.unwrap_or_else(|| "demo".to_owned());
        let mut carried = keep_carried(services, &mut slices, &mut notes)?;

        let (mut frontends, mut invented) = (0, 0);
        for service in &mut carried {
            let name = Some(service.name());
            let own: Vec<_> = slices.iter().filter(|slice| owner(slice) == name).collect();
            let families = allocate(service, &own, &mut allocator)?;
            frontends += count_frontends(&service.object);
            if frontends > MAX_FRONTENDS {
                return Err(over_limit(&format!("{MAX_FRONTENDS} Service addresses and ports")));
            }
            if own.is_empty() {
                invented += 1;
                let ports = slice_ports(service, &mut notes);
                for family in families {
                    let endpoints = invent_pods(service, family, &node_name, &mut allocator, &mut pod_names)?;
                    slices.push(slice_of(service, family, ports.clone(), endpoints));
                }
            }
        }
        if invented > 0 {
            let (count, each) = (counted(invented, "Service"), INVENTED_PODS);
            notes.push(format!("Invented {each} pods a Service, for {count} with no EndpointSlice."));
        }
        let mut machine = |purpose| -> Result<Addresses, String> {
            Ok([allocator.address(purpose, Family::Ipv4)?, allocator.address(purpose, Family::Ipv6)?])
        };
        Ok(Self {
            services: carried.into_iter().map(|service| service.object).collect(),
            pods: pods(&slices, &pod_names)?,
            slices,
            zone: zones.remove(&node_name),
            node_name,
            node: machine(Purpose::Machine)?,
            client: machine(Purpose::Pod)?,
            outsider: machine(Purpose::Machine)?,
            notes,
        })
    }
}

fn busiest_node(slices: &[api::EndpointSlice]) -> Option<String> {
    let mut counts = BTreeMap::<_, usize>::new();
    for endpoint in slices.iter().flat_map(|slice| &slice.endpoints).filter(|it| !it.node_name.is_empty()) {
        *counts.entry(&endpoint.node_name).or_default() += 1;
    }
    counts.into_iter().rev().max_by_key(|(_, count)| *count).map(|(name, _)| name.clone())
}

/// Leaves out, with a note, the Services and slices that a proxy has no use for.
fn keep_carried(
    services: Vec<Service>,
    slices: &mut Vec<api::EndpointSlice>,
    notes: &mut Vec<String>,
) -> Result<Vec<Service>, String> {
    let exemptions: BTreeMap<_, _> = services.iter().map(|it| (it.name(), it.exemption())).collect();
    let exempt: Vec<_> =
        exemptions.iter().filter_map(|(name, why)| Some(format!("{name} {}", (*why)?))).collect();
    if exempt.len() == services.len() {
        return Err(format!(
            "has no Service for a proxy to carry ({}); add an ordinary one",
            exempt.join("; ")
        ));
    }
    notes.extend(exempt.iter().map(|reason| format!("{reason}: no rules.")));
    slices.retain(|slice| {
        let problem = match owner(slice).and_then(|name| exemptions.get(&name)) {
            None => format!("its label {SERVICE_LABEL} names no Service of its namespace in this file"),
            Some(None) if slice.address_type == "FQDN" => "it holds names, not addresses".to_owned(),
            Some(exemption) => return exemption.is_none(),
        };
        notes.push(format!("Skipped EndpointSlice {}: {problem}.", slice.metadata.name));
        false
    });
    Ok(services.into_iter().filter(|service| service.exemption().is_none()).collect())
}

/// Fills in the ClusterIPs, NodePorts and balancer's address that are missing. Returns the Service's families.
fn allocate(
    service: &mut Service,
    slices: &[&api::EndpointSlice],
    allocator: &mut Allocator,
) -> Result<Vec<Family>, String> {
    let (api::Service { spec, status, .. }, wishes) = (&mut service.object, &service.wishes);
    let given: Vec<_> =
        spec.cluster_ips.iter().filter_map(|it| api::parse_address(it)).map(Family::of).collect();
    let named = |name: &String| if name == "IPv6" { Family::Ipv6 } else { Family::Ipv4 };
    let mut families: BTreeSet<_> =
        given.iter().copied().chain(wishes.ip_families.iter().map(named)).collect();
    if families.is_empty() {
        families.extend(slices.iter().map(|slice| named(&slice.address_type)));
    }
    // A single-stack cluster has already answered a mere preference.
    if wishes.ip_family_policy == "RequireDualStack"
        || wishes.ip_family_policy == "PreferDualStack" && given.is_empty()
    {
        families.extend(Family::ALL);
    }
    let families = if families.is_empty() { vec![Family::Ipv4] } else { Vec::from_iter(families) };
    for family in families.iter().filter(|family| !given.contains(family)) {
        spec.cluster_ips.push(allocator.address(Purpose::ClusterIp, *family)?.to_string());
    }
    let is_balanced = spec.r#type == "LoadBalancer";
    if spec.r#type == "NodePort" || is_balanced && wishes.allocate_load_balancer_node_ports != Some(false) {
        for port in spec.ports.iter_mut().filter(|port| port.node_port == 0) {
            port.node_port = allocator.node_port()?;
        }
    }
    if is_balanced && status.load_balancer.ingress.is_empty() {
        for family in &families {
            let wished_for =
                api::parse_address(&wishes.load_balancer_ip).filter(|it| Family::of(*it) == *family);
            let address = wished_for.map_or_else(|| allocator.address(Purpose::Balancer, *family), Ok)?;
            let ingress = api::LoadBalancerIngress { ip: address.to_string(), ..Default::default() };
            status.load_balancer.ingress.push(ingress);
        }
    }
    Ok(families)
}

fn count_frontends(service: &api::Service) -> usize {
    let spec = &service.spec;
    let node_ports = spec.ports.iter().filter(|port| port.node_port != 0).count();
    crate::addresses::addresses_of(service).count() * spec.ports.len() + spec.cluster_ips.len() * node_ports
}

fn slice_ports(service: &Service, notes: &mut Vec<String>) -> Vec<api::EndpointPort> {
    let port = |(port, target): (&api::ServicePort, &TargetPort)| {
        let number = match target {
            TargetPort::Number(number) => *number as i32,
            TargetPort::Name(name) => {
                let (service, number) = (service.name(), port.port);
                notes.push(format!("{service}: no container has a port named {name:?}; using {number}."));
                number
            }
        };
        api::EndpointPort { name: port.name.clone(), protocol: port.protocol.clone(), port: number }
    };
    service.object.spec.ports.iter().zip(&service.target_ports).map(port).collect()
}

fn invent_pods(
    service: &Service,
    family: Family,
    node_name: &str,
    allocator: &mut Allocator,
    pod_names: &mut BTreeMap<String, String>,
) -> Result<Vec<api::Endpoint>, String> {
    let invent = |number| {
        let address = allocator.address(Purpose::Pod, family)?.to_string();
        pod_names.insert(address.clone(), format!("{}-{number}", service.object.metadata.name));
        let node_name = if number == INVENTED_PODS { String::new() } else { node_name.to_owned() };
        Ok(api::Endpoint { addresses: vec![address], node_name, ..Default::default() })
    };
    (1..=INVENTED_PODS).map(invent).collect()
}

fn slice_of(
    service: &Service,
    family: Family,
    ports: Vec<api::EndpointPort>,
    endpoints: Vec<api::Endpoint>,
) -> api::EndpointSlice {
    let api::ObjectMeta { name, namespace, .. } = &service.object.metadata;
    let address_type = family.choose("IPv4", "IPv6").to_owned();
    let metadata = api::ObjectMeta {
        name: format!("{name}#{address_type}"),
        namespace: namespace.clone(),
        labels: [(SERVICE_LABEL.to_owned(), name.clone())].into(),
        ..Default::default()
    };
    api::EndpointSlice { metadata, endpoints, ports, address_type }
}

/// A pod for each address in the slices, listening on every port that leads to it.
fn pods(
    slices: &[api::EndpointSlice],
    names: &BTreeMap<String, String>,
) -> Result<BTreeMap<IpAddr, Pod>, String> {
    let (mut pods, mut pod_ports) = (BTreeMap::<_, Pod>::new(), 0);
    for slice in slices {
        for text in slice.endpoints.iter().filter_map(|endpoint| endpoint.addresses.first()) {
            let Some(address) = api::parse_address(text) else { continue };
            let pod = pods.entry(address).or_default();
            pod.name = names.get(text).cloned().unwrap_or_default();
            let ports = slice.ports.iter().filter_map(|port| api::parse_port(port.port));
            pod_ports += ports.filter(|port| pod.ports.insert(*port)).count();
            if pods.len() > MAX_PODS || pod_ports > MAX_POD_PORTS {
                return Err(over_limit(&format!("{MAX_PODS} pods with {MAX_POD_PORTS} ports in all")));
            }
        }
    }
    Ok(pods)
}
