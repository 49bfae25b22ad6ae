//! A Service as written, with the fields that the control plane reads and a proxy does not.

use std::collections::BTreeMap;

use routing::{Exemption, ServiceName};
use serde::Deserialize;
use yaml::{Node, Value};

use super::{default_namespace, items, read, text};

pub struct Service {
    pub object: api::Service,
    pub wishes: Wishes,
    /// One for each of its ports.
    pub target_ports: Vec<TargetPort>,
}

/// What a Service asks of the control plane.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Wishes {
    pub ip_families: Vec<String>,
    pub ip_family_policy: String,
    pub allocate_load_balancer_node_ports: Option<bool>,
    #[serde(rename = "loadBalancerIP")]
    pub load_balancer_ip: String,
    selector: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WithWishes {
    spec: Wishes,
}

pub enum TargetPort {
    Number(i64),
    /// A name that no container in the file defines.
    Name(String),
}

impl Service {
    pub(super) fn read(node: &Node) -> Result<Self, String> {
        let mut object: api::Service = read(node)?;
        default_namespace(&mut object.metadata);
        let spec = &mut object.spec;
        if spec.cluster_ips.is_empty() && !spec.cluster_ip.is_empty() {
            spec.cluster_ips.push(spec.cluster_ip.clone());
        }
        let target_port =
            |(written, port): (&Node, &api::ServicePort)| match written.get("targetPort").map(Node::value) {
                None | Some(Value::Integer(0)) => Ok(TargetPort::Number(port.port.into())),
                Some(Value::Integer(number)) => Ok(TargetPort::Number(*number)),
                Some(Value::String(name)) if name.contains(char::is_alphabetic) => {
                    Ok(TargetPort::Name(name.clone()))
                }
                Some(_) => Err(format!(
                    "line {}: targetPort is neither a port's name nor a whole number; write a number without \
                     quotes",
                    written.line()
                )),
            };
        let ports = items(node, &["spec", "ports"]).iter().zip(&spec.ports);
        let target_ports = ports.map(target_port).collect::<Result<_, _>>()?;
        Ok(Self { object, wishes: read::<WithWishes>(node)?.spec, target_ports })
    }

    pub fn name(&self) -> ServiceName {
        (&self.object.metadata).into()
    }

    /// Why no proxy carries it, if none does.
    pub fn exemption(&self) -> Option<&'static str> {
        Exemption::of(&self.object).map(|exemption| match exemption {
            Exemption::ExternalName => "is an ExternalName, which DNS alone answers",
            Exemption::Headless => "is headless, so clients get its pods' addresses from DNS",
            Exemption::Labelled(_) => "is labelled for another proxy",
        })
    }

    /// Looks named target ports up in the containers of the pods that it selects.
    pub(super) fn resolve_port_names(&mut self, templates: &[Node]) {
        let is_selected = |pod: &&Node| {
            let has_label = |(key, value): (&String, &String)| {
                text(pod, &["metadata", "labels", key]) == Some(value.as_str())
            };
            !self.wishes.selector.is_empty() && self.wishes.selector.iter().all(has_label)
        };
        let containers =
            templates.iter().filter(is_selected).flat_map(|pod| items(pod, &["spec", "containers"]));
        let defined: BTreeMap<&str, u16> = containers
            .flat_map(|container| items(container, &["ports"]))
            .filter_map(|port| Some((text(port, &["name"])?, port.get("containerPort")?.deserialize().ok()?)))
            .collect();
        for target in &mut self.target_ports {
            if let TargetPort::Name(name) = target
                && let Some(number) = defined.get(name.as_str())
            {
                *target = TargetPort::Number((*number).into());
            }
        }
    }
}
