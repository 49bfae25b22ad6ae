//! What the router makes of all Services: its notices, and the connections that reach no endpoint.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use routing::{Action, Frontend, Update};
use service_model::{Service, Slice};
use terminal::{counted, short_list};

use crate::nodes::Node;
use crate::problems;
use crate::report::{Problem, Report, Severity};
use crate::routes::router_of;

/// `reports` has one for each of `services`.
pub fn check(services: &[Service], api_server_slices: &[Slice], nodes: &[Node], reports: &mut [Report]) {
    let positions: HashMap<_, _> = services.iter().enumerate().map(|(index, it)| (&it.name, index)).collect();
    let mut proxies = HashSet::new();
    for node in nodes.iter().filter(|node| proxies.insert(Arc::as_ptr(&node.proxy))) {
        for update in router_of(services, api_server_slices, node).updates() {
            let Some(&index) = positions.get(&update.service) else { continue };
            let report = &mut reports[index];
            update
                .notices
                .iter()
                .for_each(|notice| report.add(problems::of_notice(&update.service, notice, node)));
            // Another critical problem gives the cause.
            if !report.is_incomplete && report.problems.iter().all(|it| it.severity != Severity::Critical) {
                rejected(&services[index], &update).into_iter().for_each(|problem| report.add(problem));
            }
        }
    }
    for (service, report) in services.iter().zip(reports) {
        without_local_endpoints(service, nodes).into_iter().for_each(|problem| report.add(problem));
    }
}

fn rejected(service: &Service, update: &Update) -> Option<Problem> {
    let rejecting = update.routes.iter().filter(|(frontend, route)| {
        matches!(frontend, Frontend::Port(..)) && route.as_ref().is_some_and(|it| it.action == Action::Reject)
    });
    let frontends = short_list(BTreeSet::from_iter(rejecting.map(|(frontend, _)| frontend)));
    let message =
        format!("{} has no usable endpoint for {frontends}, so connections there are refused.", service.name);
    (!frontends.is_empty()).then(|| Problem::of(service, "connections-refused", Severity::Critical, message))
}

/// `externalTrafficPolicy: Local` is left out, since load balancers avoid the nodes without an endpoint.
fn without_local_endpoints(service: &Service, nodes: &[Node]) -> Option<Problem> {
    if service.spec.internal_traffic_policy.as_deref() != Some("Local") || !service.is_proxied() {
        return None;
    }
    let is_usable = |it: &&api::Endpoint| {
        it.conditions.ready != Some(false)
            || it.conditions.serving != Some(false) && it.conditions.terminating == Some(true)
    };
    let hosts: HashSet<_> = service.endpoints().filter(is_usable).map(|it| &it.node_name).collect();
    let lacking =
        Vec::from_iter(nodes.iter().filter(|it| it.is_known && !hosts.contains(&it.name)).map(|it| &it.name));
    let message = format!(
        "{} has internalTrafficPolicy: Local and no usable endpoint on {} ({}), so connections from there are dropped.",
        service.name,
        counted(lacking.len(), "node"),
        short_list(&lacking)
    );
    let problem = Problem::of(service, "no-local-endpoints", Severity::Warning, message);
    (!hosts.is_empty() && !lacking.is_empty())
        .then(|| problem.fix("Run one of its pods on every node, or remove the policy."))
}
