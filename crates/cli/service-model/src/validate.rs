//! The API server's checks that the router relies on. Without them, a mistake in a file would be misread in silence.

use std::collections::HashSet;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use routing::Exemption;

use crate::service::{Service, protocol_of, target_port};

const PROTOCOLS: [&str; 3] = ["TCP", "UDP", "SCTP"];

pub fn service(service: &Service) -> Result<()> {
    let api::Service { metadata, spec, status } = &service.object;
    dns_label("metadata.name", &metadata.name)?;
    dns_label("metadata.namespace", &metadata.namespace)?;
    one_of("type", &spec.r#type, &["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"])?;
    one_of("sessionAffinity", &spec.session_affinity, &["None", "ClientIP"])?;
    one_of("internalTrafficPolicy", &spec.internal_traffic_policy, &["Cluster", "Local"])?;
    one_of("externalTrafficPolicy", &spec.external_traffic_policy, &["Cluster", "Local"])?;
    let policy = service.spec.ip_family_policy.as_deref().unwrap_or_default();
    one_of("ipFamilyPolicy", policy, &["SingleStack", "PreferDualStack", "RequireDualStack"])?;
    for family in service.spec.ip_families.iter().flatten() {
        one_of("ipFamilies", family, &["IPv4", "IPv6"])?;
    }
    let balancers = status.load_balancer.ingress.iter().map(|ingress| &ingress.ip);
    let addresses = spec
        .cluster_ips
        .iter()
        .chain(&spec.external_ips)
        .chain(balancers)
        .chain(&service.spec.load_balancer_ip);
    for text in addresses.filter(|text| !["", "None"].contains(&text.as_str())) {
        address(text)?;
    }
    for range in &spec.load_balancer_source_ranges {
        let is_cidr = api::parse_network(range).is_some();
        ensure!(is_cidr, "the source range {range:?} is not a CIDR; write it like 198.51.100.0/24");
    }
    let needs_port = Exemption::of(&service.object).is_none();
    ensure!(!needs_port || !spec.ports.is_empty(), "it has no port; add one under spec.ports");
    let has_node_ports = ["NodePort", "LoadBalancer"].contains(&spec.r#type.as_str());
    let mut names = HashSet::new();
    for port in service.ports() {
        one_of("protocol", protocol_of(&port.protocol), &PROTOCOLS)?;
        ensure!(port.port != 0, "port is missing or 0; use a port from 1 to 65535");
        port_number("port", port.port)?;
        match target_port(port) {
            IntOrString::Int(number) => port_number("targetPort", number)?,
            IntOrString::String(name) => ensure!(
                name.contains(char::is_alphabetic),
                "targetPort is not a port's name; write a number without quotes"
            ),
        }
        let node_port = port.node_port.unwrap_or_default();
        port_number("nodePort", node_port)?;
        ensure!(node_port == 0 || has_node_ports, "its type allows no nodePort; add `type: NodePort`");
        ensure!(names.insert(&port.name), "its ports cannot be told apart; give each a name of its own");
    }
    Ok(())
}

pub fn slice(slice: &api::EndpointSlice) -> Result<()> {
    let family = slice.address_type.as_str();
    ensure!(!family.is_empty(), "it has no addressType; add `addressType: IPv4` or IPv6");
    one_of("addressType", family, &["IPv4", "IPv6", "FQDN"])?;
    for port in &slice.ports {
        one_of("protocol", &port.protocol, &PROTOCOLS)?;
        port_number("port", port.port)?;
    }
    for endpoint in slice.endpoints.iter().filter(|_| family != "FQDN") {
        let text = endpoint.addresses.first().context("an endpoint has no address; add one to addresses")?;
        let has_family = address(text)?.is_ipv6() == (family == "IPv6");
        ensure!(has_family, "{text} is not an {family} address; move it to a slice of its own addressType");
    }
    Ok(())
}

fn dns_label(field: &str, value: &str) -> Result<()> {
    let fix = "use up to 63 lower-case letters, digits and hyphens, with no hyphen at either end";
    ensure!(model::is_dns_label(value), "{field} is missing or not valid; {fix}");
    Ok(())
}

/// An empty value stands for the default.
fn one_of(field: &str, value: &str, allowed: &[&str]) -> Result<()> {
    let is_allowed = value.is_empty() || allowed.contains(&value);
    ensure!(is_allowed, "{field} is {value:?}; use one of {}", allowed.join(", "));
    Ok(())
}

/// Zero stands for an absent port.
fn port_number(field: &str, number: i32) -> Result<()> {
    ensure!(u16::try_from(number).is_ok(), "{field} is {number}; use a port from 1 to 65535");
    Ok(())
}

fn address(text: &str) -> Result<IpAddr> {
    api::parse_address(text)
        .with_context(|| format!("{text:?} is not an IP address; write it like 198.51.100.7 or 2001:db8::7"))
}
