//! The Services that a question is about, their rivals for an address, and their slices.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use api::SERVICE_LABEL;
use ipnet::IpNet;
use ops::json::{items, text};
use ops::terminal::short_list;
use routing::ServiceName;
use serde_json::Value;

use crate::cluster::{Cluster, Kind, typed};
use crate::{Error, Report, Target};

pub struct Subject {
    pub target: Target,
    /// For a named Service, it comes first.
    pub services: Vec<Service>,
    /// The slices of `default/kubernetes`, if an address might be the API servers'.
    pub api_server_slices: Vec<Slice>,
    /// The ServiceCIDRs, for an address.
    pub service_networks: Vec<IpNet>,
}

pub struct Service {
    pub name: ServiceName,
    pub object: api::Service,
    pub written: Value,
    /// `None` if they could not be read.
    slices: Option<Vec<Slice>>,
}

pub struct Slice {
    pub object: api::EndpointSlice,
    /// For each endpoint, the name of its pod and its zone, which the proxy does not read.
    pub pods: Vec<Option<String>>,
    pub zones: Vec<Option<String>>,
}

impl Subject {
    pub fn read(cluster: &dyn Cluster, target: &Target, report: &mut Report) -> Result<Self, Error> {
        let mut subject = Self {
            target: target.clone(),
            services: Vec::new(),
            api_server_slices: Vec::new(),
            service_networks: Vec::new(),
        };
        match target {
            Target::Service(namespace, name) => subject.find_named(cluster, namespace, name, report)?,
            Target::Address(address, _) => subject.find_at(cluster, *address, report)?,
        }
        for service in &mut subject.services {
            let slices = slices_of(cluster, &service.name);
            service.slices = report.checking(&format!("The endpoints of {}", service.name), slices);
            report.is_incomplete |= service.slices.is_none();
        }
        let is_in_service_network =
            matches!(target, Target::Address(address, _) if subject.is_in_service_network(address.ip()));
        if is_in_service_network
            || subject.services.iter().any(|service| service.chosen_addresses().next().is_some())
        {
            let slices = slices_of(cluster, &ServiceName::new("default", "kubernetes"));
            subject.api_server_slices =
                report.checking("Whether an address is an API server's", slices).unwrap_or_default();
        }
        Ok(subject)
    }

    pub fn is_in_service_network(&self, ip: IpAddr) -> bool {
        self.service_networks.iter().any(|network| network.contains(&ip))
    }

    /// Whether `default/kubernetes` lists this address.
    pub fn has_api_server_at(&self, ip: IpAddr) -> bool {
        let endpoints = self.api_server_slices.iter().flat_map(|slice| &slice.object.endpoints);
        endpoints.filter_map(|it| api::parse_address(it.addresses.first()?)).any(|it| it == ip)
    }

    /// Whether there is any connection to follow.
    pub fn has_paths(&self) -> bool {
        let is_carried = self.named().is_none_or(|it| routing::Service::new(&it.object).is_some());
        is_carried && self.services.iter().all(Service::has_known_slices)
    }

    /// The Service that was asked for by name.
    pub fn named(&self) -> Option<&Service> {
        self.services.first().filter(|_| matches!(self.target, Target::Service(..)))
    }

    /// The Services that were asked about, without those that merely compete with them.
    pub fn asked(&self) -> &[Service] {
        self.named().map_or(&self.services, std::slice::from_ref)
    }

    pub fn service(&self, name: &ServiceName) -> Option<&Service> {
        self.services.iter().find(|service| service.name == *name)
    }

    pub fn slices(&self) -> impl Iterator<Item = &Slice> {
        self.services.iter().flat_map(Service::slices)
    }

    fn find_named(
        &mut self,
        cluster: &dyn Cluster,
        namespace: &str,
        name: &str,
        report: &mut Report,
    ) -> Result<(), Error> {
        let found = Kind::Service.within(namespace).named(name).first(cluster).map_err(Error)?;
        let service = found.and_then(Service::new).ok_or_else(|| missing(cluster, namespace, name))?;
        // A ClusterIP or NodePort cannot be lost, so most Services need no list of all the others.
        let wanted: BTreeSet<_> = service.chosen_addresses().collect();
        if !wanted.is_empty() {
            let is_rival = |other: &Service| {
                other.name != service.name
                    && other.cluster_ips().chain(other.chosen_addresses()).any(|it| wanted.contains(&it))
                    && other.object.spec.ports.iter().any(|port| service.has_port(port.port))
            };
            let rivals = Kind::Service.all().filter(cluster, |it| Service::new(it).filter(is_rival));
            self.services =
                report.checking("Whether another Service has its addresses", rivals).unwrap_or_default();
        }
        self.services.insert(0, service);
        Ok(())
    }

    fn find_at(
        &mut self,
        cluster: &dyn Cluster,
        address: SocketAddr,
        report: &mut Report,
    ) -> Result<(), Error> {
        let (ip, port) = (address.ip(), address.port().into());
        let is_there = |service: &Service| {
            service.cluster_ips().any(|it| it == ip)
                || service.has_port(port) && service.chosen_addresses().any(|it| it == ip)
                || service.object.spec.ports.iter().any(|it| it.node_port == port)
        };
        let found = Kind::Service.all().filter(cluster, |it| Service::new(it).filter(is_there));
        self.services = found.map_err(|cause| {
            Error(format!(
                "cannot tell whose {address} is: {cause}; name the Service instead, as NAMESPACE/SERVICE"
            ))
        })?;
        let is_allocated = self.services.iter().flat_map(Service::cluster_ips).any(|it| it == ip);
        match Kind::ServiceCidr.all().list(cluster) {
            Ok(all) => {
                let ranges = all.iter().flat_map(|it| items(&it["spec"]["cidrs"]));
                self.service_networks.extend(ranges.filter_map(|it| api::parse_network(text(it))));
            }
            Err(_) if is_allocated => {}
            Err(cause) => {
                report.not_checked.push(format!("Whether a ServiceCIDR holds the address: {cause}"))
            }
        }
        if !cluster.is_live() && self.services.is_empty() {
            report.assumed.push("The files hold all Services and ServiceCIDRs of the cluster.".into());
        }
        Ok(())
    }
}

impl Service {
    fn new(written: Value) -> Option<Self> {
        let object: api::Service = typed(&written)?;
        Some(Self { name: (&object.metadata).into(), object, written, slices: None })
    }

    pub fn slices(&self) -> &[Slice] {
        self.slices.as_deref().unwrap_or_default()
    }

    pub fn has_known_slices(&self) -> bool {
        self.slices.is_some()
    }

    pub fn selector(&self) -> Vec<(&str, &str)> {
        let selector = self.written["spec"]["selector"].as_object().into_iter().flatten();
        selector.map(|(key, value)| (key.as_str(), text(value))).collect()
    }

    pub fn cluster_ips(&self) -> impl Iterator<Item = IpAddr> {
        let spec = &self.object.spec;
        spec.cluster_ips.iter().chain([&spec.cluster_ip]).filter_map(|it| api::parse_address(it))
    }

    /// The addresses that the API server did not allocate, and that others may therefore claim too.
    pub fn chosen_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let balancers = self.object.status.load_balancer.ingress.iter().map(|ingress| &ingress.ip);
        balancers.chain(&self.object.spec.external_ips).filter_map(|it| api::parse_address(it))
    }

    pub fn has_port(&self, number: i32) -> bool {
        self.object.spec.ports.iter().any(|port| port.port == number)
    }
}

/// Only an endpoint's first address counts.
pub fn address(endpoint: &api::Endpoint) -> Option<IpAddr> {
    api::parse_address(endpoint.addresses.first()?)
}

fn slices_of(cluster: &dyn Cluster, service: &ServiceName) -> Result<Vec<Slice>, String> {
    let (namespace, name) = service.parts();
    Kind::EndpointSlice.within(namespace).labelled([(SERVICE_LABEL, name)]).filter(cluster, |slice| {
        let of_each = |field: &str| {
            items(&slice["endpoints"])
                .iter()
                .map(|it| Some(it.pointer(field)?.as_str()?.to_owned()))
                .collect()
        };
        Some(Slice { pods: of_each("/targetRef/name"), zones: of_each("/zone"), object: typed(&slice)? })
    })
}

fn missing(cluster: &dyn Cluster, namespace: &str, name: &str) -> Error {
    let similar = |service: Value| {
        let [space, other] = ["namespace", "name"].map(|field| text(&service["metadata"][field]));
        let is_typo = space == namespace && strsim::osa_distance(other, name) <= 1 + name.len() / 8;
        (other == name || is_typo).then(|| format!("{space}/{other}"))
    };
    let found = Kind::Service.all().filter(cluster, similar);
    let found =
        found.or_else(|_| Kind::Service.within(namespace).filter(cluster, similar)).unwrap_or_default();
    let place = if cluster.is_live() { "there is" } else { "the files hold" };
    let mend = match &found[..] {
        [] => "check its name and namespace".to_owned(),
        [only] => format!("did you mean {only}?"),
        several => format!("similar ones are {}", short_list(several)),
    };
    Error(format!("{place} no Service {namespace}/{name}; {mend}"))
}
