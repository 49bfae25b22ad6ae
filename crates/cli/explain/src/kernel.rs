//! Compares the intended routes with what nodes' kernels hold, by asking the proxy's own binary through `pods/exec`.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::Duration;

use dataplane::installed::InstalledRoute;
use ops::daemons::{Daemon, Program};
use ops::json::text;
use ops::terminal::short_list;
use routing::Frontend;
use serde_json::Value;

use crate::Report;
use crate::cluster::{Cluster, Kind};
use crate::nodes::Node;
use crate::on_node::{self, Reading};
use crate::report::{Kernel, KernelState};
use crate::routes::Routes;
use crate::subject::Subject;

const BINARY: &str = "/usr/local/bin/nodegate";
/// The most nodes that one question asks.
const MAX_NODES: usize = 5;
/// A difference counts only if it outlasts these, since a change takes time to reach a node.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(2)];
/// The most that `minSyncPeriod` adds to the last pause.
const LONGEST_SYNC_PERIOD: Duration = Duration::from_secs(10);

type Intention = Vec<(Frontend, InstalledRoute)>;

/// Compares some of the nodes that run nodegate, taking them from the groups in turn.
pub fn compare(cluster: &dyn Cluster, subject: &Subject, groups: &[Vec<&Node<'_>>], report: &mut Report) {
    let ranked = groups.iter().flat_map(|members| members.iter().copied().enumerate());
    let mut ranked: Vec<_> = ranked.filter(|(_, node)| node.proxy.is_nodegate() && node.is_real()).collect();
    if !cluster.is_live() || ranked.is_empty() {
        return;
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    let others = ranked.split_off(ranked.len().min(MAX_NODES));
    if !others.is_empty() {
        let names = short_list(others.iter().map(|(_, node)| &node.name));
        report.not_checked.push(format!("The kernels of {names}: name a node with --node"));
    }
    report.kernels = ops::parallel(&ranked, |(_, node)| {
        let outcome = compare_node(cluster, subject, node);
        let (state, details) = outcome.unwrap_or_else(|cause| (KernelState::NotChecked, vec![cause]));
        Kernel { node: node.name.clone(), state, details }
    });
}

fn compare_node(
    cluster: &dyn Cluster,
    subject: &Subject,
    node: &Node<'_>,
) -> Result<(KernelState, Vec<String>), String> {
    let (pod, container) = proxy_pod(cluster, node)?;
    let look = |intention: &Intention| {
        let words: Vec<_> = intention.iter().map(|(frontend, _)| on_node::word(*frontend)).collect();
        let command = [BINARY, "on-node", "routes"].into_iter().chain(words.iter().map(String::as_str));
        let execution = cluster.exec(&node.proxy.namespace, &pod, &container, &Vec::from_iter(command))?;
        let reading = understand(&execution, words.len()).map_err(|cause| format!("pod {pod} {cause}"))?;
        Ok::<_, String>(differences(intention, reading))
    };
    let mut intention = intend(subject, node);
    let (mut found, mut is_changing) = (look(&intention)?, false);
    let sync_period = node.proxy.config.min_sync_period().min(LONGEST_SYNC_PERIOD);
    for pause in [PAUSES[0], PAUSES[1] + sync_period] {
        if found.is_empty() {
            break;
        }
        std::thread::sleep(pause);
        let fresh =
            Subject::read(cluster, &subject.target, &mut Report::default()).map_err(|error| error.0)?;
        if !fresh.has_paths() {
            return Err("the Service changed meanwhile, or can no longer be read".to_owned());
        }
        let latest = intend(&fresh, node);
        is_changing = latest != intention;
        intention = latest;
        found = look(&intention)?;
    }
    let state = match is_changing {
        _ if found.is_empty() => KernelState::Agrees,
        true => KernelState::Changing,
        false => KernelState::Differs,
    };
    Ok((state, found))
}

fn intend(subject: &Subject, node: &Node<'_>) -> Intention {
    let routes = Routes::new(subject, node);
    routes
        .consulted
        .iter()
        .map(|frontend| (*frontend, InstalledRoute::intended(*frontend, routes.get(*frontend))))
        .collect()
}

/// The names of the node's running nodegate pod and of its container.
fn proxy_pod(cluster: &dyn Cluster, node: &Node<'_>) -> Result<(String, String), String> {
    let candidate = |pod: Value| {
        let daemon = Daemon::recognise(&pod).filter(|daemon| daemon.program == Program::NodegateProxy)?;
        let names = (daemon.name().to_owned(), text(&daemon.container["name"]).to_owned());
        (pod["status"]["phase"] == "Running")
            .then_some((pod["metadata"]["deletionTimestamp"].is_string(), names))
    };
    let pods = Kind::Pod.within(&node.proxy.namespace).on_node(&node.name).filter(cluster, candidate)?;
    pods.into_iter()
        .min()
        .map(|(_, names)| names)
        .ok_or_else(|| "no nodegate pod is running there".to_owned())
}

/// An error completes a sentence about the pod.
fn understand(execution: &ops::Execution, asked: usize) -> Result<Reading, String> {
    let errors = String::from_utf8_lossy(&execution.errors);
    if let Some(failure) = &execution.failure {
        return Err(match errors.lines().next() {
            Some(line) if line.contains("unrecognized subcommand") => {
                "runs a nodegate too old to read its routes back; upgrade it".to_owned()
            }
            line => format!("could not run {BINARY}: {:.300}", line.unwrap_or(failure)),
        });
    }
    let answer: Value = serde_json::from_slice(&execution.output).unwrap_or_default();
    if let Some(version) = answer["version"].as_u64().filter(|it| *it != u64::from(on_node::VERSION)) {
        return Err(format!("answers in format {version}; use the release of nodegate that it runs"));
    }
    let reading = serde_json::from_value::<Reading>(answer).ok().filter(|it| it.frontends.len() == asked);
    reading.ok_or_else(|| "gave an answer that is not a list of routes".to_owned())
}

fn differences(intention: &Intention, reading: Reading) -> Vec<String> {
    let mut all = reading.faults;
    for ((frontend, wanted), held) in intention.iter().zip(reading.frontends) {
        let mut found = Vec::new();
        let mut compare = |what: &str, held: Option<&str>, wanted: Option<&str>| {
            if held != wanted {
                found.push(format!("{what} is {}, not {}", held.unwrap_or("none"), wanted.unwrap_or("none")));
            }
        };
        let [has, should_have] =
            [&held, wanted].map(|it| Some(it.action.as_str()).filter(|it| !it.is_empty()));
        compare("the action", has, should_have);
        if has == should_have {
            compare("the Service", held.service.as_deref(), wanted.service.as_deref());
            compare(
                "the external policy",
                held.external_policy.as_deref(),
                wanted.external_policy.as_deref(),
            );
            let switch = |is_on| Some(if is_on { "on" } else { "off" });
            compare("session affinity", switch(held.has_affinity), switch(wanted.has_affinity));
            let is_guarded = |it: &InstalledRoute| switch(it.allowed_sources.is_some());
            compare("the check of source ranges", is_guarded(&held), is_guarded(wanted));
            found.extend(gaps("endpoint", &held.endpoints, &wanted.endpoints));
            found.extend(gaps("local endpoint", &held.local_endpoints, &wanted.local_endpoints));
            let ranges = held.allowed_sources.as_ref().zip(wanted.allowed_sources.as_ref());
            found.extend(ranges.into_iter().flat_map(|(held, wanted)| gaps("source range", held, wanted)));
        }
        let place = match frontend {
            Frontend::OtherPorts(address) => format!("other ports of {address}"),
            port => port.to_string(),
        };
        all.extend(found.into_iter().chain(held.faults).map(|difference| format!("{place}: {difference}")));
    }
    all
}

fn gaps<T: Ord + Display>(what: &str, held: &BTreeSet<T>, wanted: &BTreeSet<T>) -> Vec<String> {
    let sides = [
        ("lacks the", short_list(wanted.difference(held))),
        ("has the extra", short_list(held.difference(wanted))),
    ];
    sides
        .into_iter()
        .filter(|(_, list)| !list.is_empty())
        .map(|(verb, list)| format!("{verb} {what} {list}"))
        .collect()
}
