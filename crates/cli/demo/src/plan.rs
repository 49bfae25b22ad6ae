//! Does for a file's Services what a control plane would: gives them addresses, NodePorts and pods.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Result, ensure};
use model::Workload;
use netfilter::Family;
use service_model::{Backend, Service, Slice, container_ports, protocol_of, target_port, target_port_number};
use terminal::counted;

use crate::addresses::{Allocator, Purpose};
use crate::input::{Input, over_limit};

/// The most addresses and ports that traffic is sent to.
pub const MAX_FRONTENDS: usize = 200;
const MAX_PODS: usize = 250;
const MAX_POD_PORTS: usize = 2000;
/// The pods of a Service without slices. The last counts as being on another node, so that a Local policy shows.
const INVENTED_PODS: usize = 3;

/// A machine's IPv4 and IPv6 address.
pub type Addresses = [IpAddr; 2];

/// Everything that the demo builds.
pub struct Plan {
    pub services: Vec<Service>,
    pub pods: BTreeMap<IpAddr, Pod>,
    pub node_name: String,
    pub zone: Option<String>,
    pub node: Addresses,
    /// A pod that only makes connections.
    pub client: Addresses,
    /// A machine outside the cluster.
    pub external_client: Addresses,
    pub notes: Vec<String>,
}

#[derive(Default)]
pub struct Pod {
    /// Empty if the file gives none.
    pub name: String,
    pub ports: BTreeSet<u16>,
}

impl Plan {
    pub fn new(Input { mut services, workloads, mut notes }: Input) -> Result<Self> {
        let mut allocator = Allocator::avoiding(&services);
        let busiest = busiest_node(&services);
        notes.extend(
            busiest.iter().map(|it| format!("The demo's node plays {it}, which has the most endpoints.")),
        );
        let node_name = busiest.unwrap_or_else(|| "demo".to_owned());
        let (mut frontends, mut invented) = (0, 0);
        for service in &mut services {
            allocate(service, &mut allocator)?;
            frontends += count_frontends(service);
            ensure!(frontends <= MAX_FRONTENDS, over_limit(MAX_FRONTENDS, "Service addresses and ports"));
            if service.slices.is_empty() {
                invented += 1;
                let ports = target_ports(service, &workloads, &mut notes);
                service.slices =
                    Slice::build(&service.name, invent_pods(service, &ports, &node_name, &mut allocator)?);
            }
        }
        if invented > 0 {
            let count = counted(invented, "Service");
            notes
                .push(format!("Invented {INVENTED_PODS} pods a Service, for {count} with no EndpointSlice."));
        }
        let mut machine = |purpose| -> Result<Addresses> {
            Ok([allocator.address(purpose, Family::Ipv4)?, allocator.address(purpose, Family::Ipv6)?])
        };
        Ok(Self {
            pods: pods(&services)?,
            zone: services.iter().flat_map(|it| &it.slices).find_map(|it| it.zones.get(&node_name)).cloned(),
            node: machine(Purpose::Machine)?,
            client: machine(Purpose::Pod)?,
            external_client: machine(Purpose::Machine)?,
            services,
            node_name,
            notes,
        })
    }
}

fn busiest_node(services: &[Service]) -> Option<String> {
    let mut counts = BTreeMap::<_, usize>::new();
    for endpoint in services.iter().flat_map(Service::endpoints).filter(|it| !it.node_name.is_empty()) {
        *counts.entry(&endpoint.node_name).or_default() += 1;
    }
    counts.into_iter().rev().max_by_key(|(_, count)| *count).map(|(name, _)| name.clone())
}

/// The IP families that a Service has or asks for, or else those of its slices.
fn families(service: &Service) -> BTreeSet<Family> {
    let named = |name: &String| if name == "IPv6" { Family::Ipv6 } else { Family::Ipv4 };
    let mut families: BTreeSet<_> = service.cluster_ips().map(Family::of).collect();
    match service.spec.ip_family_policy.as_deref() {
        Some("RequireDualStack") => return Family::ALL.into(),
        // If the Service has a ClusterIP, a cluster has already decided on this preference.
        Some("PreferDualStack") if families.is_empty() => return Family::ALL.into(),
        _ => families.extend(service.spec.ip_families.iter().flatten().map(named)),
    }
    if families.is_empty() {
        families.extend(service.slices.iter().map(|slice| named(&slice.object.address_type)));
    }
    if families.is_empty() { [Family::Ipv4].into() } else { families }
}

/// Fills in the missing ClusterIPs, NodePorts and load balancer addresses.
fn allocate(service: &mut Service, allocator: &mut Allocator) -> Result<()> {
    let (families, requested_ip) = (families(service), service.requested_balancer_ip());
    for family in &families - &service.cluster_ips().map(Family::of).collect() {
        service.object.spec.cluster_ips.push(allocator.address(Purpose::ClusterIp, family)?.to_string());
    }
    let api::Service { spec, status, .. } = &mut service.object;
    let is_balancer = spec.r#type == "LoadBalancer";
    if spec.r#type == "NodePort"
        || is_balancer && service.spec.allocate_load_balancer_node_ports != Some(false)
    {
        for port in spec.ports.iter_mut().filter(|port| port.node_port == 0) {
            port.node_port = allocator.node_port()?;
        }
    }
    if is_balancer && status.load_balancer.ingress.is_empty() {
        for family in families {
            let requested = requested_ip.filter(|ip| Family::of(*ip) == family);
            let ip = requested.map_or_else(|| allocator.address(Purpose::Balancer, family), Ok)?.to_string();
            status.load_balancer.ingress.push(api::LoadBalancerIngress { ip, ..Default::default() });
        }
    }
    Ok(())
}

fn count_frontends(service: &Service) -> usize {
    let ports = &service.object.spec.ports;
    let node_ports = ports.iter().filter(|port| port.node_port != 0).count();
    service.addresses().count() * ports.len() + service.cluster_ips().count() * node_ports
}

/// The ports of the invented pods. A named target port is looked up in the workloads that the Service selects.
fn target_ports(
    service: &Service,
    workloads: &[Workload],
    notes: &mut Vec<String>,
) -> Vec<(String, String, i32)> {
    let selected = workloads.iter().filter(|workload| service.selects(&workload.pod_labels));
    let declared: Vec<_> = selected.flat_map(|workload| container_ports(&workload.pod_spec)).collect();
    let ports = service.ports().iter().map(|port| {
        let number = target_port_number(port, &declared).filter(|it| api::parse_port(*it).is_some());
        if number.is_none() {
            let name = serde_json::json!(target_port(port));
            notes.push(format!(
                "{}: no container has a port named {name}; using {}.",
                service.name, port.port
            ));
        }
        (
            port.name.clone().unwrap_or_default(),
            protocol_of(&port.protocol).into(),
            number.unwrap_or(port.port),
        )
    });
    ports.collect()
}

fn invent_pods(
    service: &Service,
    ports: &[(String, String, i32)],
    node_name: &str,
    allocator: &mut Allocator,
) -> Result<Vec<Backend>> {
    let mut backends = Vec::new();
    for family in families(service) {
        for number in 1..=INVENTED_PODS {
            let node_name = if number == INVENTED_PODS { String::new() } else { node_name.to_owned() };
            backends.push(Backend {
                ip: allocator.address(Purpose::Pod, family)?,
                pod: Some(format!("{}-{number}", service.object.metadata.name)),
                endpoint: api::Endpoint { node_name, ..Default::default() },
                ports: ports.to_vec(),
            });
        }
    }
    Ok(backends)
}

/// A pod for each address in the slices, which listens on the ports of all its slices.
fn pods(services: &[Service]) -> Result<BTreeMap<IpAddr, Pod>> {
    let (mut pods, mut pod_ports) = (BTreeMap::<_, Pod>::new(), 0);
    for slice in services.iter().flat_map(|service| &service.slices) {
        for address in slice.addresses() {
            let pod = pods.entry(address).or_default();
            pod.name = slice.pods.get(&address).unwrap_or(&pod.name).clone();
            let ports = slice.object.ports.iter().filter_map(|port| api::parse_port(port.port));
            pod_ports += ports.filter(|port| pod.ports.insert(*port)).count();
            ensure!(pods.len() <= MAX_PODS, over_limit(MAX_PODS, "pods"));
            ensure!(pod_ports <= MAX_POD_PORTS, over_limit(MAX_POD_PORTS, "ports of pods"));
        }
    }
    Ok(pods)
}
