//! The API server's checks, where the proxy relies on them and would otherwise misread a mistake in silence.

use std::collections::HashSet;
use std::net::IpAddr;

use yaml::Node;

use super::{Service, TargetPort, at, items};
use crate::addresses::addresses_of;

const PROTOCOLS: [&str; 3] = ["TCP", "UDP", "SCTP"];
const FAMILIES: [&str; 2] = ["IPv4", "IPv6"];
const OBJECT_FIELDS: &str = "apiVersion kind metadata spec status";
const PORT_FIELDS: &str = "appProtocol name nodePort port protocol targetPort";
const SPEC_FIELDS: &str = "allocateLoadBalancerNodePorts clusterIP clusterIPs externalIPs externalName \
    externalTrafficPolicy healthCheckNodePort internalTrafficPolicy ipFamilies ipFamilyPolicy \
    loadBalancerClass loadBalancerIP loadBalancerSourceRanges ports publishNotReadyAddresses selector \
    sessionAffinity sessionAffinityConfig trafficDistribution type";

pub fn service(service: &Service) -> Result<(), String> {
    let (api::Service { metadata, spec, .. }, wishes) = (&service.object, &service.wishes);
    label("metadata.name", &metadata.name)?;
    label("metadata.namespace", &metadata.namespace)?;
    one_of("type", &spec.r#type, &["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"])?;
    one_of("sessionAffinity", &spec.session_affinity, &["None", "ClientIP"])?;
    one_of("internalTrafficPolicy", &spec.internal_traffic_policy, &["Cluster", "Local"])?;
    one_of("externalTrafficPolicy", &spec.external_traffic_policy, &["Cluster", "Local"])?;
    one_of(
        "ipFamilyPolicy",
        &wishes.ip_family_policy,
        &["SingleStack", "PreferDualStack", "RequireDualStack"],
    )?;
    wishes.ip_families.iter().try_for_each(|family| one_of("ipFamilies", family, &FAMILIES))?;
    let wished_for = Some(&wishes.load_balancer_ip).filter(|text| !text.is_empty());
    addresses_of(&service.object).chain(wished_for).try_for_each(|text| address(text).map(drop))?;
    if let Some(range) = spec.load_balancer_source_ranges.iter().find(|it| api::parse_network(it).is_none()) {
        return Err(format!("the source range {range:?} is not a CIDR; write it like 198.51.100.0/24"));
    }
    if spec.ports.is_empty() && service.exemption().is_none() {
        return Err("it has no port; add one under spec.ports".to_owned());
    }
    let mut names = HashSet::new();
    for (port, target) in spec.ports.iter().zip(&service.target_ports) {
        one_of("protocol", &port.protocol, &PROTOCOLS)?;
        port_number("port", port.port.into())?;
        if let TargetPort::Number(number) = target {
            port_number("targetPort", *number)?;
        }
        if port.node_port != 0 {
            port_number("nodePort", port.node_port.into())?;
            if !["NodePort", "LoadBalancer"].contains(&spec.r#type.as_str()) {
                return Err("it has a nodePort but not the type for one; add `type: NodePort`".to_owned());
            }
        }
        if !names.insert(&port.name) {
            return Err("its ports cannot be told apart; give each a name of its own".to_owned());
        }
    }
    Ok(())
}

pub fn slice(slice: &api::EndpointSlice) -> Result<(), String> {
    let family = slice.address_type.as_str();
    if family.is_empty() {
        return Err("it has no addressType; add `addressType: IPv4` or IPv6".to_owned());
    }
    one_of("addressType", family, &["IPv4", "IPv6", "FQDN"])?;
    for port in &slice.ports {
        one_of("protocol", &port.protocol, &PROTOCOLS)?;
        // The API allows a port without a number, which leads nowhere.
        if port.port != 0 {
            port_number("port", port.port.into())?;
        }
    }
    for endpoint in slice.endpoints.iter().filter(|_| family != "FQDN") {
        let text =
            endpoint.addresses.first().ok_or("an endpoint has no address; list one under addresses")?;
        if address(text)?.is_ipv6() != (family == "IPv6") {
            return Err(format!(
                "{text} is not an {family} address; move it to a slice of its own addressType"
            ));
        }
    }
    Ok(())
}

/// A note for each misspelt, misplaced or repeated field of a Service.
pub fn ignored_fields(service: &Node) -> Vec<String> {
    let ports = items(service, &["spec", "ports"]).iter().map(|port| (port, PORT_FIELDS));
    let spec = at(service, &["spec"]).map(|spec| (spec, SPEC_FIELDS));
    let mut notes = Vec::new();
    for (node, known) in [(service, OBJECT_FIELDS)].into_iter().chain(spec).chain(ports) {
        let unknown = node.entries().iter().filter(|entry| known.split(' ').all(|field| field != entry.key));
        notes.extend(unknown.map(|entry| {
            format!("Line {}: ignored {:?}; check its spelling and indentation.", entry.line, entry.key)
        }));
        notes.extend(node.duplicates().iter().map(|repeat| {
            format!(
                "Line {}: ignored {:?}, as line {} sets it again.",
                repeat.dropped_line, repeat.key, repeat.line
            )
        }));
    }
    notes
}

fn label(field: &str, value: &str) -> Result<(), String> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    if (1..=63).contains(&value.len()) && value.chars().all(is_allowed) {
        return Ok(());
    }
    Err(format!("{field} is missing or not valid; use up to 63 lower-case letters, digits and hyphens"))
}

/// An empty value stands for the default.
fn one_of(field: &str, value: &str, allowed: &[&str]) -> Result<(), String> {
    if value.is_empty() || allowed.contains(&value) {
        return Ok(());
    }
    Err(format!("{field} is {value:?}; use one of {}", allowed.join(", ")))
}

fn port_number(field: &str, number: i64) -> Result<(), String> {
    match number {
        1..=65_535 => Ok(()),
        0 => Err(format!("{field} is missing or 0; use a number from 1 to 65535")),
        _ => Err(format!("{field} is {number}; use a number from 1 to 65535")),
    }
}

fn address(text: &str) -> Result<IpAddr, String> {
    let address = api::parse_address(text)
        .ok_or_else(|| format!("{text:?} is not an IP address; write it like 198.51.100.7 or 2001:db8::7"))?;
    let is_special = match address {
        IpAddr::V4(address) => address.is_link_local() || address.is_broadcast(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    if is_special || address.is_loopback() || address.is_multicast() || address.is_unspecified() {
        return Err(format!(
            "{address} is a loopback, link-local, multicast or other special address; use an ordinary one"
        ));
    }
    Ok(address)
}
