//! Works out the endpoints of a Service for which the files hold no EndpointSlice.

use std::collections::HashMap;

use anyhow::Result;
use api::EndpointConditions;
use k8s_openapi::api::core::v1::{Endpoints, Node};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use model::{Query, Source};
use routing::ServiceName;
use service_model::{Backend, Service, Slice, protocol_of, target_port_number};

use crate::pods::{Pod, SelectedPods, has_running_pods};
use crate::report::Report;
use crate::scope::Scope;

/// Marks an Endpoints object that was cut off at 1,000 addresses.
const OVER_CAPACITY: &str = "endpoints.kubernetes.io/over-capacity";
/// Turn on Topology Aware Routing, whose hints depend on the nodes' CPUs and on the controller's earlier choices.
const TOPOLOGY_ANNOTATIONS: [&str; 2] =
    ["service.kubernetes.io/topology-mode", "service.kubernetes.io/topology-aware-hints"];

/// What was read from the files for one Service, and holds for the next.
#[derive(Default)]
pub struct Facts {
    zones: Option<HashMap<String, Option<String>>>,
    /// By namespace.
    has_running_pods: HashMap<String, bool>,
}

/// Gives each Service without slices those that its v1 Endpoints, or else its pods, imply. If the files hold neither,
/// the endpoints are marked as unknown. It does nothing for a live cluster, where a missing slice does not exist.
pub fn missing_slices(
    source: &Source,
    scope: &mut Scope,
    pods: &SelectedPods,
    facts: &mut Facts,
    report: &mut Report,
) -> Result<()> {
    let Some(files) = source.files().filter(|_| scope.has_all_endpoints) else { return Ok(()) };
    if scope.api_server_slices.is_empty() {
        let name = ServiceName::new("default", "kubernetes");
        scope.api_server_slices = Slice::build(&name, from_endpoints(source, &name)?.into_iter().flatten());
    }
    for service in scope.services.iter_mut().filter(|it| it.slices.is_empty() && it.is_proxied()) {
        let (name, namespace) = (&service.name, service.namespace());
        let running = pods.get(name).filter(|_| {
            *facts
                .has_running_pods
                .entry(namespace.to_owned())
                .or_insert_with(|| has_running_pods(files, namespace))
        });
        let (mut backends, origin) = if let Some(backends) = from_endpoints(source, name)? {
            (backends, "its v1 Endpoints")
        } else if let Some(backends) = running.and_then(|pods| from_pods(service, pods)) {
            (backends, "its Pods, as the EndpointSlice controller would")
        } else if service.selector.is_empty()
            && source.first(&Query::<EndpointSlice>::within(namespace))?.is_some()
        {
            report
                .assumed
                .push(format!("{name} has no EndpointSlices, since the files hold only other Services'."));
            continue;
        } else {
            report.not_checked.push(format!(
                "The endpoints of {name}: cannot tell, since the files hold no EndpointSlices, Endpoints or running \
                 Pods for it. Add the output of `kubectl -n {namespace} get endpointslices -o yaml`"
            ));
            scope.has_all_endpoints = false;
            continue;
        };
        report.assumed.push(format!(
            "The files hold no EndpointSlice of {name}, so its endpoints were worked out from {origin}."
        ));
        let zones = match &facts.zones {
            Some(zones) => zones,
            None => facts.zones.insert(node_zones(source)?),
        };
        if !add_hints(service, &mut backends, zones) {
            report.assumed.push(format!(
                "{name} asks for zone hints, but they cannot be worked out and were left out."
            ));
        }
        service.slices = Slice::build(name, backends);
    }
    Ok(())
}

/// `None` if the files hold no complete Endpoints object of this name.
fn from_endpoints(source: &Source, service: &ServiceName) -> Result<Option<Vec<Backend>>> {
    let is_complete =
        |it: &Endpoints| it.metadata.annotations.iter().all(|all| !all.contains_key(OVER_CAPACITY));
    let query = Query::named(service.parts().0, service.parts().1);
    let Some(endpoints) = source.first(&query)?.filter(is_complete) else { return Ok(None) };
    let mut backends = Vec::new();
    for subset in endpoints.subsets.into_iter().flatten() {
        let ports = subset.ports.iter().flatten();
        let ports =
            ports.map(|it| (it.name.clone().unwrap_or_default(), protocol_of(&it.protocol).into(), it.port));
        for (addresses, is_ready) in [(subset.addresses, true), (subset.not_ready_addresses, false)] {
            for address in addresses.into_iter().flatten() {
                let Some(ip) = api::parse_address(&address.ip) else { continue };
                let endpoint = endpoint(address.node_name.unwrap_or_default(), [is_ready, is_ready, false]);
                let pod = address.target_ref.and_then(|target| target.name);
                backends.push(Backend { ip, pod, endpoint, ports: ports.clone().collect() });
            }
        }
    }
    Ok(Some(backends))
}

/// `None` if a ready pod has no address, which means that the files hold only a part of its status.
fn from_pods(service: &Service, pods: &[Pod]) -> Option<Vec<Backend>> {
    let mut backends = Vec::new();
    for pod in pods.iter().filter(|pod| !pod.has_finished) {
        if pod.is_ready() && pod.ips.is_empty() {
            return None;
        }
        let is_ready = pod.is_ready() || service.spec.publish_not_ready_addresses == Some(true);
        let ports = service.ports().iter().filter_map(|port| {
            let number = target_port_number(port, &pod.ports)?;
            Some((port.name.clone().unwrap_or_default(), protocol_of(&port.protocol).into(), number))
        });
        for cluster_ip in service.cluster_ips() {
            let Some(&ip) = pod.ips.iter().find(|ip| ip.is_ipv6() == cluster_ip.is_ipv6()) else { continue };
            let endpoint = endpoint(pod.node.clone(), [is_ready, pod.is_serving, pod.is_terminating]);
            backends.push(Backend {
                ip,
                pod: Some(pod.name.clone()),
                endpoint,
                ports: ports.clone().collect(),
            });
        }
    }
    Some(backends)
}

fn endpoint(node_name: String, conditions: [bool; 3]) -> api::Endpoint {
    let [ready, serving, terminating] = conditions.map(Some);
    api::Endpoint {
        node_name,
        conditions: EndpointConditions { ready, serving, terminating },
        ..Default::default()
    }
}

fn node_zones(source: &Source) -> Result<HashMap<String, Option<String>>> {
    let zone = |node: api::Node| Some((node.metadata.name.clone(), routing::Node::from(&node).zone));
    Ok(source.filter_map(&Query::<Node>::all().read_as(), zone)?.into_iter().collect())
}

/// Adds the hints that `trafficDistribution` asks for. Returns false if there may be others, which cannot be derived.
fn add_hints(service: &Service, backends: &mut [Backend], zones: &HashMap<String, Option<String>>) -> bool {
    let mut modes =
        TOPOLOGY_ANNOTATIONS.iter().filter_map(|key| service.object.metadata.annotations.get(*key));
    let prefers_node = match service.spec.traffic_distribution.as_deref() {
        _ if modes.any(|mode| mode.eq_ignore_ascii_case("auto")) => return false,
        Some("PreferClose" | "PreferSameZone") => false,
        Some("PreferSameNode") => true,
        _ => return true,
    };
    let hint = |name: &String| api::Hint { name: name.clone() };
    for Backend { endpoint: api::Endpoint { node_name, hints, .. }, .. } in backends.iter_mut() {
        hints.for_zones.extend(zones.get(node_name).into_iter().flatten().map(hint));
        hints.for_nodes.extend((prefers_node && !node_name.is_empty()).then(|| hint(node_name)));
    }
    backends.iter().all(|backend| zones.contains_key(&backend.endpoint.node_name))
}
