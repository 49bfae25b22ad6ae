//! A target port that no container has.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{ContainerPort, ServicePort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use service_model::{Service, protocol_of, target_port, target_port_number};
use terminal::short_list;

use crate::pods::Pod;
use crate::report::Problem;
use crate::report::Severity::{Critical, Warning};
use crate::scope::describe_port;

pub fn check(service: &Service, pods: &[Pod]) -> impl Iterator<Item = Problem> {
    service.ports().iter().filter_map(|port| check_port(service, port, pods))
}

fn check_port(service: &Service, port: &ServicePort, pods: &[Pod]) -> Option<Problem> {
    let protocol = protocol_of(&port.protocol);
    let lacks_port = |pod: &&Pod| {
        let Some(number) = target_port_number(port, &pod.ports) else { return true };
        // A number works without being declared, so it is suspect only in a pod that declares other ports.
        let is_other =
            |it: &ContainerPort| it.container_port != number || protocol_of(&it.protocol) != protocol;
        !pod.ports.is_empty() && pod.ports.iter().all(is_other)
    };
    let lacking: Vec<_> = pods.iter().filter(lacks_port).collect();
    let which = match lacking.len() {
        0 => return None,
        count if count == pods.len() => "its pods".to_owned(),
        _ => short_list(lacking.iter().map(|pod| &pod.name)),
    };
    let describe = |it: &ContainerPort| {
        describe_port(it.container_port, protocol_of(&it.protocol), it.name.as_deref().unwrap_or_default())
    };
    let declared: BTreeSet<_> = lacking.iter().flat_map(|pod| &pod.ports).map(describe).collect();
    let declared = if declared.is_empty() { "no port".to_owned() } else { short_list(&declared) };
    let target = target_port(port);
    let (severity, consequence) = match target {
        IntOrString::String(_) if lacking.len() == pods.len() => (Critical, "So it has no endpoints."),
        IntOrString::String(_) => (Warning, "So those pods get no traffic on it."),
        IntOrString::Int(_) => (Warning, "Unless something listens there anyway, connections are refused."),
    };
    let (number, name, target) = (port.port, &service.name, serde_json::json!(target));
    let message = format!(
        "Port {number}/{protocol} of {name} has the targetPort {target}, which no container of {which} has; they \
         declare {declared}. {consequence}"
    );
    let fix = "Set targetPort and protocol to those that the container listens on, or declare the port in the container.";
    Some(Problem::of(service, "target-port-missing", severity, message).fix(fix))
}
