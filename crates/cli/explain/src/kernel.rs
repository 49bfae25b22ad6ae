//! Compares the intended routes with those installed on nodes, by running the proxy's own binary in its pod.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use dataplane::installed::InstalledRoute;
use model::daemon::{Daemon, Program};
use model::{BINARY, Execution, ObjectRef, Source, Workload, WorkloadKind};
use routing::Frontend;
use terminal::short_list;

use crate::nodes::{ANY_OTHER_NODE, Node};
use crate::on_node::{self, Header, Reading};
use crate::report::{Kernel, KernelState, Report};
use crate::routes::Routes;
use crate::scope::Scope;

/// The most nodes that are compared without `--all-nodes`.
const MAX_NODES: usize = 5;
/// A change takes time to reach a node, so a difference counts only if it is still there after each of these delays.
const RETRY_DELAYS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(2)];
/// The most that the proxy's `minSyncPeriod` adds to the last delay.
const MAX_SYNC_PERIOD: Duration = Duration::from_secs(10);

/// Runs a command in a pod's container, as [`model::Api::exec`] does.
pub type Exec<'a> = dyn Fn(&ObjectRef, &str, &[&str]) -> Result<Execution, model::Error> + Sync + 'a;

type IntendedRoutes = Vec<(Frontend, InstalledRoute)>;

/// The names of the nodes to ask, out of those that run nodegate: all, or a few that are taken from the groups in turn.
pub fn choose_nodes(groups: &[Vec<&Node>], takes_all: bool, report: &mut Report) -> Vec<String> {
    let mut ranked: Vec<_> = groups.iter().flat_map(|members| members.iter().copied().enumerate()).collect();
    ranked.retain(|(_, node)| node.proxy.is_nodegate() && node.name != ANY_OTHER_NODE);
    ranked.sort_by_key(|(rank, _)| *rank);
    if ranked.len() > MAX_NODES && !takes_all {
        let names = short_list(ranked.drain(MAX_NODES..).map(|(_, node)| &node.name));
        report
            .not_checked
            .push(format!("The kernels of {names}: name a node with --node, or pass --all-nodes"));
    }
    ranked.into_iter().map(|(_, node)| node.name.clone()).collect()
}

/// Compares the kernels of the nodes called `asked`.
pub fn compare(
    source: &Source,
    exec: &Exec<'_>,
    scope: &Scope,
    asked: &[String],
    nodes: &[Node],
    report: &mut Report,
) {
    let by_name: HashMap<_, _> = nodes.iter().map(|node| (&node.name, node)).collect();
    report.kernels =
        model::parallel(&Vec::from_iter(asked.iter().filter_map(|name| by_name.get(name))), |node| {
            let outcome = compare_node(source, exec, scope, node);
            let (state, details) =
                outcome.unwrap_or_else(|cause| (KernelState::NotChecked, vec![cause.to_string()]));
            Kernel { node: node.name.clone(), state, details }
        });
}

fn compare_node(
    source: &Source,
    exec: &Exec<'_>,
    scope: &Scope,
    node: &Node,
) -> Result<(KernelState, Vec<String>)> {
    let (pod, container) = proxy_pod(source, node)?;
    let differences_from = |intended: &IntendedRoutes| -> Result<_> {
        let arguments: Vec<_> = intended.iter().map(|(frontend, _)| frontend.notation()).collect();
        let command = [BINARY, "on-node", "routes"].into_iter().chain(arguments.iter().map(String::as_str));
        let reading = parse_reading(&exec(&pod, &container, &Vec::from_iter(command))?, arguments.len());
        Ok(differences(intended, reading.map_err(|cause| anyhow!("pod {} {cause}", pod.name()))?))
    };
    let mut intended = intended_routes(scope, node);
    let (mut found, mut state) = (differences_from(&intended)?, KernelState::Differs);
    let sync_period = node.proxy.config.min_sync_period().min(MAX_SYNC_PERIOD);
    for delay in [RETRY_DELAYS[0], RETRY_DELAYS[1] + sync_period] {
        if found.is_empty() {
            break;
        }
        std::thread::sleep(delay);
        let scope = Scope::read(source, scope.target.clone(), &mut Report::default())?;
        ensure!(scope.has_paths(), "the Service changed meanwhile, or can no longer be read");
        let previous = std::mem::replace(&mut intended, intended_routes(&scope, node));
        state = if intended == previous { KernelState::Differs } else { KernelState::Changing };
        found = differences_from(&intended)?;
    }
    Ok((if found.is_empty() { KernelState::Agrees } else { state }, found))
}

fn intended_routes(scope: &Scope, node: &Node) -> IntendedRoutes {
    let routes = Routes::new(scope, &scope.services, node);
    routes.consulted.iter().map(|&it| (it, InstalledRoute::intended(it, routes.get(it)))).collect()
}

/// The node's running nodegate pod, preferably one that is not terminating, and the name of its container.
pub fn proxy_pod(source: &Source, node: &Node) -> Result<(ObjectRef, String)> {
    let if_running_proxy = |pod: Workload| {
        let daemon = Daemon::recognise(&pod).filter(|daemon| daemon.program == Program::NodegateProxy)?;
        let is_running = pod.status.phase.as_deref() == Some("Running");
        is_running.then_some((pod.is_terminating(), pod.reference, daemon.container.name))
    };
    let query = WorkloadKind::Pod.within(node.proxy.object.as_ref().map_or("", ObjectRef::namespace));
    let best = source.filter_map(&query.on_node(&node.name), if_running_proxy)?.into_iter().min();
    best.map(|(_, pod, container)| (pod, container)).context("no nodegate pod is running there")
}

/// Parses the output of `on-node routes`. An error's message continues a sentence that starts with the pod's name.
fn parse_reading(execution: &Execution, frontends: usize) -> Result<Reading> {
    if let Some(failure) = &execution.failure {
        let errors = String::from_utf8_lossy(&execution.errors);
        let cause = errors.lines().next().unwrap_or(failure);
        // A release without the command shows that only in clap's message.
        let is_too_old = cause.contains("unrecognized subcommand");
        ensure!(!is_too_old, "runs a nodegate too old to read its routes back; upgrade it");
        bail!("could not run {BINARY}: {cause:.300}");
    }
    if let Ok(Header { version }) = serde_json::from_slice(&execution.output) {
        ensure!(
            version == on_node::VERSION,
            "answers in format {version}; use the release of nodegate that it runs"
        );
    }
    let reading = serde_json::from_slice::<Reading>(&execution.output).ok();
    reading
        .filter(|it| it.frontends.len() == frontends)
        .context("gave an answer that is not a list of routes")
}

fn differences(intended: &IntendedRoutes, reading: Reading) -> Vec<String> {
    let mut all = reading.faults;
    for ((frontend, intended), installed) in intended.iter().zip(reading.frontends) {
        let settings = settings(&installed).into_iter().zip(settings(intended));
        let differing = settings.filter(|(installed, intended)| installed != intended);
        let mut found: Vec<_> =
            differing.map(|((what, is), (_, ought))| format!("{what} is {is}, not {ought}")).collect();
        if installed.action == intended.action {
            found.extend(set_differences("endpoint", &installed.endpoints, &intended.endpoints));
            found.extend(set_differences(
                "local endpoint",
                &installed.local_endpoints,
                &intended.local_endpoints,
            ));
            if let (Some(installed), Some(intended)) = (&installed.allowed_sources, &intended.allowed_sources)
            {
                found.extend(set_differences("source range", installed, intended));
            }
        } else {
            // Any other difference follows from the wrong action.
            found.truncate(1);
        }
        let prefix = if matches!(frontend, Frontend::OtherPorts(_)) { "other ports of " } else { "" };
        all.extend(found.iter().chain(&installed.faults).map(|it| format!("{prefix}{frontend}: {it}")));
    }
    all
}

/// A route's single values, each after its description. The action comes first.
fn settings(route: &InstalledRoute) -> [(&'static str, &str); 6] {
    let switch = |is_on| if is_on { "on" } else { "off" };
    [
        ("the action", if route.action.is_empty() { "none" } else { &route.action }),
        ("the Service", route.service.as_deref().unwrap_or("none")),
        ("the external policy", route.external_policy.as_deref().unwrap_or("none")),
        ("session affinity", switch(route.has_affinity)),
        ("the scheduler", route.scheduler.as_deref().unwrap_or("random")),
        ("the check of source ranges", switch(route.allowed_sources.is_some())),
    ]
}

fn set_differences<T: Ord + Display>(
    what: &str,
    installed: &BTreeSet<T>,
    intended: &BTreeSet<T>,
) -> Vec<String> {
    let (missing, extra) =
        (short_list(intended.difference(installed)), short_list(installed.difference(intended)));
    let sides =
        [("lacks the", missing), ("has the extra", extra)].into_iter().filter(|(_, list)| !list.is_empty());
    sides.map(|(verb, list)| format!("{verb} {what} {list}")).collect()
}
