//! The objects that a question is about.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Result, anyhow, ensure};
use ipnet::IpNet;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use kube::core::Expression;
use model::{Query, Source, placement};
use routing::{Frontend, FrontendAddress};
use service_model::{Service, Slice, read_services, read_slices};
use terminal::short_list;

use crate::question::{KIND_NAMES, Target};
use crate::report::Report;

pub struct Scope {
    /// The target. If it is a Service, it has a namespace.
    pub target: Target,
    /// The Services that the target may lead to. A named Service comes first, before those that claim its addresses.
    pub services: Vec<Service>,
    /// Whether the endpoints of all those Services are known.
    pub has_all_endpoints: bool,
    /// The slices of `default/kubernetes`. They are read only if an address might be an API server's.
    pub api_server_slices: Vec<Slice>,
    /// The ranges of the ServiceCIDRs. They are read only if the target is an address.
    pub service_cidrs: Vec<IpNet>,
    /// Whether the target is a node's address without a port, and so includes every NodePort.
    pub has_all_node_ports: bool,
}

/// The target with its namespace filled in. `svc/web` means the Service `web`, as it does to kubectl,
/// unless a namespace called `svc` has such a Service.
pub fn resolve_namespace(source: &Source, target: &Target, default: Option<&str>) -> Target {
    let mut target = target.clone();
    if let Target::Service { namespace, name, .. } = &mut target {
        let exists =
            |within: &str| matches!(source.first(&Query::<core::Service>::named(within, name)), Ok(Some(_)));
        let of_source =
            source.api().map(model::Api::namespace).or_else(|| source.files()?.default_namespace());
        let default = default.or(of_source).unwrap_or("default");
        let written = namespace.take().filter(|it| !KIND_NAMES.contains(&it.as_str()) || exists(it));
        *namespace = written.or(Some(default.to_owned()));
    }
    target
}

impl Scope {
    /// A scope of Services that have their slices already.
    pub fn new(target: Target, services: Vec<Service>) -> Self {
        Self {
            target,
            services,
            has_all_endpoints: true,
            api_server_slices: Vec::new(),
            service_cidrs: Vec::new(),
            has_all_node_ports: false,
        }
    }

    pub fn read(source: &Source, target: Target, report: &mut Report) -> Result<Self> {
        let mut scope = Self::new(target.clone(), Vec::new());
        match target {
            Target::Service { namespace, name, port } => {
                scope.services =
                    named(source, &namespace.unwrap_or_default(), &name, port.as_deref(), report)?;
            }
            Target::Address { ip, port, .. } => scope.find_at(source, ip, port, report)?,
        }
        scope.attach_slices(source, report);
        let is_in_service_cidr = scope.target_ip().and_then(|ip| scope.service_cidr_of(ip)).is_some();
        if is_in_service_cidr || scope.services.iter().flat_map(Service::external_addresses).next().is_some()
        {
            scope.api_server_slices = api_server_slices(source, report);
        }
        Ok(scope)
    }

    pub fn target_ip(&self) -> Option<IpAddr> {
        if let Target::Address { ip, .. } = self.target { Some(ip) } else { None }
    }

    pub fn service_cidr_of(&self, ip: IpAddr) -> Option<&IpNet> {
        self.service_cidrs.iter().find(|range| range.contains(&ip))
    }

    /// The addresses that `default/kubernetes` lists.
    pub fn api_servers(&self) -> impl Iterator<Item = IpAddr> {
        self.api_server_slices.iter().flat_map(Slice::addresses)
    }

    /// Whether there is any connection to follow.
    pub fn has_paths(&self) -> bool {
        self.has_all_endpoints && (self.target_ip().is_some() || self.asked().iter().all(Service::is_proxied))
    }

    /// The Services that were asked about, without those that only claim a named Service's addresses.
    pub fn asked(&self) -> &[Service] {
        if self.target_ip().is_some() { &self.services } else { &self.services[..1] }
    }

    /// Whether the target includes this frontend of a Service that was asked about.
    pub fn includes(&self, frontend: Frontend) -> bool {
        let Frontend::Port(address, protocol, number) = frontend else { return self.target_ip().is_none() };
        let is_node_port = matches!(address, FrontendAddress::NodePort { .. });
        match &self.target {
            Target::Service { port: None, .. } => true,
            Target::Service { port: Some(asked), .. } => {
                matching_ports(&self.services[0], asked).any(|port| {
                    let own_number = if is_node_port { port.node_port } else { port.port };
                    own_number == i32::from(number) && port.protocol == protocol.to_string()
                })
            }
            Target::Address { ip, protocol: asked, .. } => {
                let is_on_node = is_node_port && self.has_all_node_ports && address.is_ipv6() == ip.is_ipv6();
                asked.is_none_or(|it| it == protocol)
                    && (is_on_node || address == FrontendAddress::Address(*ip))
            }
        }
    }

    fn find_at(&mut self, source: &Source, ip: IpAddr, port: Option<u16>, report: &mut Report) -> Result<()> {
        if port.is_none() {
            let has_ip = |node: placement::Node| node.addresses.contains(&ip.to_string()).then_some(());
            let owners = source.filter_map(&Query::<core::Node>::all().read_as(), has_ip);
            let owners = report.check("Whether the address is a node's", owners).unwrap_or_default();
            self.has_all_node_ports = ip.is_loopback() || !owners.is_empty();
        }
        let port = port.map(i32::from);
        let is_asked_node_port = |it: i32| port == Some(it) || it != 0 && self.has_all_node_ports;
        let is_there = |service: &Service| {
            service.cluster_ips().any(|it| it == ip)
                || port.is_none_or(|it| service.has_port(it)) && service.addresses().any(|it| it == ip)
                || service.object.spec.ports.iter().any(|it| is_asked_node_port(it.node_port))
        };
        self.services = read_services(source, &Query::all(), is_there).map_err(|cause| match source {
            Source::Files(_) => cause,
            Source::Cluster(_) => {
                anyhow!("cannot tell which Service has {ip}: {cause}; name the Service instead, as NAMESPACE/SERVICE")
            }
        })?;
        let is_allocated = self.services.iter().flat_map(Service::cluster_ips).any(|it| it == ip);
        let cidrs = match source.list(&Query::<ServiceCIDR>::all().read_as::<api::ServiceCidr>()) {
            // Servers before 1.33 have no ServiceCIDRs.
            Err(error) if is_allocated || error.code() == Some(404) => Vec::new(),
            listed => report.check("Whether a ServiceCIDR holds the address", listed).unwrap_or_default(),
        };
        let ranges = cidrs.iter().flat_map(|it| &it.spec.cidrs);
        self.service_cidrs = ranges.filter_map(|text| api::parse_network(text)).collect();
        if source.files().is_some() && self.services.is_empty() {
            report.assumed.push("The files hold all Services and ServiceCIDRs of the cluster.".into());
        }
        Ok(())
    }

    /// Makes one query for each namespace, since a node's address may have hundreds of Services.
    fn attach_slices(&mut self, source: &Source, report: &mut Report) {
        let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
        for service in &mut self.services {
            by_namespace.entry(service.namespace().to_owned()).or_default().push(service);
        }
        for (namespace, services) in by_namespace {
            let names = services.iter().map(|it| it.object.metadata.name.clone()).collect();
            let query =
                Query::within(&namespace).selecting(Expression::In(api::SERVICE_LABEL.into(), names).into());
            let what = format!("The endpoints of {}", short_list(services.iter().map(|it| &it.name)));
            let slices = report.check(&what, read_slices(source, &query));
            self.has_all_endpoints &= slices.is_some();
            let mut slices = slices.unwrap_or_default();
            // The router takes slices in the order of their names, which decides between copies of an endpoint.
            slices.sort_by(|one, other| one.object.metadata.name.cmp(&other.object.metadata.name));
            for service in services {
                service.slices =
                    slices.extract_if(.., |it| it.service().as_ref() == Some(&service.name)).collect();
            }
        }
    }
}

/// The slices of `default/kubernetes`.
pub fn api_server_slices(source: &Source, report: &mut Report) -> Vec<Slice> {
    let slices =
        read_slices(source, &Query::within("default").labelled([(api::SERVICE_LABEL, "kubernetes")]));
    report.check("Whether an address is an API server's", slices).unwrap_or_default()
}

/// The named Service, and then the Services that claim one of its external addresses.
fn named(
    source: &Source,
    namespace: &str,
    name: &str,
    port: Option<&str>,
    report: &mut Report,
) -> Result<Vec<Service>> {
    let found = read_services(source, &Query::named(namespace, name), |_| true)?.pop();
    let service = found.ok_or_else(|| not_found(source, namespace, name))?;
    if let Some(port) = port {
        let has_port = matching_ports(&service, port).next().is_some();
        ensure!(has_port, "{namespace}/{name} has no port {port}; it has {}", describe_ports(&service));
    }
    // No other Service can take a ClusterIP or a NodePort, so most questions need no list of all Services.
    let claimed: BTreeSet<_> = service.external_addresses().collect();
    let conflicts = |other: &Service| {
        other.name != service.name
            && other.addresses().any(|ip| claimed.contains(&ip))
            && other.ports().iter().any(|port| service.has_port(port.port))
    };
    let others =
        if claimed.is_empty() { Ok(Vec::new()) } else { read_services(source, &Query::all(), conflicts) };
    let others = report.check("Whether another Service has its addresses", others).unwrap_or_default();
    Ok([service].into_iter().chain(others).collect())
}

/// The ports that have this name or number. A number can be both a TCP and a UDP port.
fn matching_ports<'a>(service: &'a Service, asked: &'a str) -> impl Iterator<Item = &'a api::ServicePort> {
    service.object.spec.ports.iter().filter(move |port| port.name == asked || asked.parse() == Ok(port.port))
}

/// Such as "80/TCP (http) and 53/UDP (dns)".
pub fn describe_ports(service: &Service) -> String {
    let ports = &service.object.spec.ports;
    let described = ports.iter().map(|it| describe_port(it.port, &it.protocol, &it.name));
    if ports.is_empty() { "none".to_owned() } else { short_list(described) }
}

pub fn describe_port(number: i32, protocol: &str, name: &str) -> String {
    if name.is_empty() { format!("{number}/{protocol}") } else { format!("{number}/{protocol} ({name})") }
}

/// Suggests Services of the same name in other namespaces, and of a similar name in this one.
fn not_found(source: &Source, namespace: &str, name: &str) -> anyhow::Error {
    let if_similar = |api::Service { metadata: other, .. }| {
        let is_typo =
            other.namespace == namespace && strsim::osa_distance(&other.name, name) <= 1 + name.len() / 8;
        (other.name == name || is_typo).then(|| format!("{}/{}", other.namespace, other.name))
    };
    let similar_in =
        |namespace| source.filter_map(&Query::<core::Service>::within(namespace).read_as(), if_similar);
    let fix = match &similar_in("").or_else(|_| similar_in(namespace)).unwrap_or_default()[..] {
        [] => "check its name and namespace".to_owned(),
        [only] => format!("did you mean {only}?"),
        several => format!("similar ones are {}", short_list(several)),
    };
    let place = if source.api().is_some() { "there is" } else { "the files hold" };
    anyhow!("{place} no Service {namespace}/{name}; {fix}")
}
