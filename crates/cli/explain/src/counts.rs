//! Asks the proxies how many connections each frontend has had.

use std::collections::HashMap;

use anyhow::{Context, Result};
use model::Source;
use routing::traffic::{Counts, Traffic};
use routing::{FrontendAddress, Protocol};
use terminal::short_list;

use crate::kernel::{self, Exec};
use crate::nodes::Node;
use crate::report::{self, Connections, FrontendKind, Report};
use crate::scope::Scope;

/// Gives each frontend of the report the sum of its counts on those nodes of its group that are called `asked`.
pub fn add(
    source: &Source,
    exec: &Exec<'_>,
    scope: &Scope,
    asked: &[String],
    nodes: &[Node],
    report: &mut Report,
) {
    let nodes =
        Vec::from_iter(nodes.iter().filter(|node| asked.contains(&node.name) && !scope.services.is_empty()));
    let (mut answers, mut silent) = (HashMap::new(), Vec::new());
    for (node, answer) in nodes.iter().zip(model::parallel(&nodes, |node| fetch(source, exec, scope, node))) {
        match answer {
            Ok(traffic) => answers.extend([(&node.name, traffic)]),
            Err(_) => silent.push(&node.name),
        }
    }
    if !silent.is_empty() {
        report
            .not_checked
            .push(format!("The counts of connections on {}: the proxy did not say", short_list(silent)));
    }
    for group in &mut report.groups {
        let counted = Vec::from_iter(group.nodes.iter().filter(|node| answers.contains_key(node)).cloned());
        for frontend in group.frontends.iter_mut().filter(|_| !counted.is_empty()) {
            let Some((service, notation)) = frontend.service.as_ref().zip(notation(frontend)) else {
                continue;
            };
            let entries = counted.iter().flat_map(|node| &answers[node].frontends);
            let own = Vec::from_iter(entries.filter(|it| it.service == *service && it.frontend == notation));
            let [total, recent]: [Counts; 2] =
                [own.iter().map(|it| it.total).sum(), own.iter().map(|it| it.recent).sum()];
            frontend.connections = Some(Connections { total, recent });
        }
        group.counted_on = counted;
    }
}

fn notation(frontend: &report::Frontend) -> Option<String> {
    let address = match frontend.kind {
        FrontendKind::NodePort => FrontendAddress::NodePort { is_ipv6: frontend.family == "IPv6" },
        _ => FrontendAddress::Address(frontend.address?),
    };
    let protocol = Protocol::ALL.into_iter().find(|it| it.to_string() == frontend.protocol)?;
    Some(routing::Frontend::Port(address, protocol, frontend.port).notation())
}

fn fetch(source: &Source, exec: &Exec<'_>, scope: &Scope, node: &Node) -> Result<Traffic> {
    let (pod, container) = kernel::proxy_pod(source, node)?;
    let address = node.proxy.config.local_metrics_address().to_string();
    let services = Vec::from_iter(scope.services.iter().map(|it| format!("--service={}", it.name)));
    let command = [model::BINARY, "on-node", "traffic", &address]
        .into_iter()
        .chain(services.iter().map(String::as_str));
    let traffic =
        serde_json::from_slice::<Traffic>(&exec(&pod, &container, &Vec::from_iter(command))?.output);
    traffic.ok().filter(|it| it.version == Traffic::VERSION).context("it gave no counts")
}
