//! Asks the proxies which of a Service's endpoints fail their clients.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use model::Source;
use routing::{EjectedFor, Suspect, Suspects};
use service_model::{Service, Slice};
use terminal::{counted, short_list};

use crate::kernel::{self, Exec};
use crate::nodes::Node;
use crate::report::{Problem, Report, Severity};

/// The most endpoints of one Service that are named.
const MAX_NAMED: usize = 10;

/// The suspects of each Service, each with the node that reports it.
pub type Sightings<'a> = HashMap<String, Vec<(&'a str, Suspect)>>;

/// Asks the nodes that are called `asked`.
pub fn fetch_all<'a>(
    source: &Source,
    exec: &Exec<'_>,
    asked: &[String],
    nodes: &'a [Node],
    report: &mut Report,
) -> Sightings<'a> {
    let nodes = Vec::from_iter(nodes.iter().filter(|node| asked.contains(&node.name)));
    let answers = model::parallel(&nodes, |node| fetch(source, exec, node));
    let silent =
        short_list(nodes.iter().zip(&answers).filter(|(_, it)| it.is_err()).map(|(node, _)| &node.name));
    if !silent.is_empty() {
        report.not_checked.push(format!("Whether endpoints fail on {silent}: the proxy did not say"));
    }
    let mut sightings = Sightings::new();
    for (node, answer) in nodes.into_iter().zip(answers) {
        for suspect in answer.into_iter().flatten() {
            sightings.entry(suspect.service.clone()).or_default().push((&node.name, suspect));
        }
    }
    sightings
}

/// Adds a problem for each of the Service's endpoints that a node suspects.
pub fn check(service: &Service, sightings: &Sightings<'_>, report: &mut Report) {
    let mut by_endpoint = BTreeMap::<_, Vec<_>>::new();
    for (node, suspect) in sightings.get(service.name.text().as_str()).into_iter().flatten() {
        by_endpoint.entry((suspect.endpoint, suspect.fault)).or_default().push((*node, suspect));
    }
    by_endpoint.values().take(MAX_NAMED).for_each(|sightings| report.add(problem(service, sightings)));
}

fn fetch(source: &Source, exec: &Exec<'_>, node: &Node) -> Result<Vec<Suspect>> {
    let (pod, container) = kernel::proxy_pod(source, node)?;
    let address = node.proxy.config.local_metrics_address().to_string();
    let execution = exec(&pod, &container, &[model::BINARY, "on-node", "suspects", &address])?;
    serde_json::from_slice(&execution.output).ok().and_then(Suspects::if_current).context("it gave no list")
}

/// `sightings` are the nodes that see one endpoint fail in one way, each with its report. There is at least one.
fn problem(service: &Service, sightings: &[(&str, &Suspect)]) -> Problem {
    let Suspect { endpoint, fault, .. } = sightings[0].1;
    let pod = service.slices.iter().find_map(|slice| slice.pods.get(&endpoint.ip()));
    let listing = service.endpoints().find(|it| Slice::address(it) == Some(endpoint.ip()));
    let node = listing.map(|it| &it.node_name).filter(|name| !name.is_empty());
    let owner = [pod.map(|it| format!(" of pod {it}")), node.map(|it| format!(" on {it}"))];
    let failed =
        sightings.iter().map(|(_, it)| it.failed_connections as usize).fold(0, usize::saturating_add);
    let mut message = format!(
        "Endpoint {endpoint}{} {fault}. Through {}, that has hit {}.",
        String::from_iter(owner.into_iter().flatten()),
        short_list(sightings.iter().map(|(node, _)| node)),
        counted(failed, "connection")
    );
    for scope in [EjectedFor::AllClients, EjectedFor::SomeClients] {
        let nodes =
            short_list(sightings.iter().filter(|(_, it)| it.ejected_for == scope).map(|(node, _)| node));
        message.extend((!nodes.is_empty()).then(|| format!(" On {nodes} it is {scope}.")));
    }
    Problem::of(service, "endpoint-suspect", Severity::Warning, message)
        .fix(format_args!("Check {}.", fault.what_to_check()))
}
