//! A target port that no container has.

use std::collections::BTreeSet;

use ops::json::{items, text};
use ops::terminal::short_list;
use serde_json::Value;

use super::{about, pods};
use crate::report::{Problem, Severity};
use crate::subject::Service;

pub fn check(service: &Service, pods: &[Value]) -> Vec<Problem> {
    items(&service.written["spec"]["ports"])
        .iter()
        .filter_map(|port| check_port(service, port, pods))
        .collect()
}

fn check_port(service: &Service, port: &Value, pods: &[Value]) -> Option<Problem> {
    let is_set =
        |target: &&Value| target.as_str().is_some_and(|it| !it.is_empty()) || target.as_i64() > Some(0);
    let target = Some(&port["targetPort"]).filter(is_set).unwrap_or(&port["port"]);
    let field = if target.is_string() { "name" } else { "containerPort" };
    // A number works without being declared, so it is suspect only in a pod that declares others.
    let lacks_it = |pod: &&Value| {
        !declared(pod).any(|it| it[field] == *target && protocol(it) == protocol(port))
            && (target.is_string() || declared(pod).next().is_some())
    };
    let lacking: Vec<_> = pods.iter().filter(lacks_it).collect();
    let whom = match lacking.len() {
        0 => return None,
        count if count == pods.len() => "its pods".to_owned(),
        _ => short_list(lacking.iter().map(|pod| pods::name(pod))),
    };
    let describe = |it: &Value| match text(&it["name"]) {
        "" => format!("{}/{}", it["containerPort"], protocol(it)),
        name => format!("{}/{} ({name})", it["containerPort"], protocol(it)),
    };
    let others: BTreeSet<_> = lacking.iter().flat_map(|pod| declared(pod)).map(describe).collect();
    let others = if others.is_empty() { "no port".to_owned() } else { short_list(&others) };
    let (severity, consequence) = match target {
        Value::String(_) if lacking.len() == pods.len() => (Severity::Critical, "So it has no endpoints."),
        Value::String(_) => (Severity::Warning, "So those get no traffic on it."),
        _ => (Severity::Warning, "Unless something listens there all the same, connections are refused."),
    };
    let message = format!(
        "Port {}/{} of {} has the targetPort {target}, which no container of {whom} has; they declare {others}. \
         {consequence}",
        port["port"],
        protocol(port),
        service.name,
    );
    let fix = "Set targetPort and protocol to those that the container listens on, or declare the port in the container.";
    Some(Problem::new("target-port-missing", severity, about(service), message).fix(fix))
}

/// The ports of a pod's containers and sidecars.
fn declared(pod: &Value) -> impl Iterator<Item = &Value> {
    let sidecars = items(&pod["spec"]["initContainers"]).iter().filter(|it| it["restartPolicy"] == "Always");
    items(&pod["spec"]["containers"]).iter().chain(sidecars).flat_map(|container| items(&container["ports"]))
}

fn protocol(port: &Value) -> &str {
    port["protocol"].as_str().filter(|it| !it.is_empty()).unwrap_or("TCP")
}
