//! Collects the state of every nodegate pod.

use std::collections::HashSet;
use std::time::Duration;

use model::{ObjectRef, Source, Workload, revisions};

use super::report::{ComponentStatus, NodeStatus, Run, Servers, Status};
use super::suspects;
use crate::commands::Commands;
use crate::input::DaemonPod;
use crate::prelude::*;
use crate::shared::overlap::{daemons_for, is_on_node};
use crate::shared::rollout::{outdated_count, progress};

/// What `nodegate status` takes.
#[derive(Debug, clap::Args)]
pub struct Options {
    /// For how long a daemon may have been out of touch with the API
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = model::parse_timeout)]
    max_data_age: Duration,
    #[command(flatten)]
    access: model::Access,
}

/// Asks every pod. `program` is what the user types to run nodegate.
pub fn read(Options { max_data_age, access }: &Options, program: &str) -> anyhow::Result<Status> {
    let api = access.connect()?;
    let options = crate::Options {
        max_data_age: *max_data_age,
        max_probes: u16::MAX,
        reads_only_daemons: true,
        ..Default::default()
    };
    let cluster = Cluster::read(Source::Cluster(api.clone()), &options, Commands::new(access, program))?;
    let components = Component::ALL.into_iter().map(|it| component_status(&cluster, it));
    Ok(Status::new(
        api.description(),
        components.filter_map(Result::transpose).collect::<anyhow::Result<_>>()?,
    ))
}

/// `None` if nodegate does not do this job, and no run is about to change that.
fn component_status(cluster: &Cluster, component: Component) -> anyhow::Result<Option<ComponentStatus>> {
    let all = daemons_for(cluster, component);
    let ours = Vec::from_iter(all.iter().filter(|it| it.program.is_nodegate()));
    let run = progress(cluster, component)?.map(|progress| {
        let [description, go_on, go_back] = progress.describe();
        let [go_on, go_back] = [go_on, go_back].map(|words| cluster.commands.in_cluster(words).to_string());
        Run { state: progress, description, go_on, go_back }
    });
    if ours.is_empty() && run.is_none() {
        return Ok(None);
    }
    let known_nodes = cluster.nodes.as_ref().map_err(Clone::clone)?;
    let dead: HashSet<_> =
        known_nodes.iter().filter(|node| !node.is_reachable).map(|node| &node.name).collect();
    // Where two share a port, the one that works answers the other's probes too.
    let mut daemons_by_node = BTreeMap::<_, HashSet<_>>::new();
    for daemon in &ours {
        for pod in daemon.pods.iter().flatten().flatten() {
            daemons_by_node.entry(&pod.node).or_default().insert(&daemon.target.object);
        }
    }
    let mut nodes = Vec::new();
    for daemon in &ours {
        let history = if daemon.workload.is_pod() {
            Vec::new()
        } else {
            revisions::list(&cluster.source, &daemon.workload)?
        };
        let mut suspects = cluster.source.api().map(|api| suspects::fetch(api, daemon)).unwrap_or_default();
        for pod in daemon
            .pods
            .iter()
            .map(Result::as_ref)
            .collect::<Result<Vec<_>, _>>()
            .map_err(Clone::clone)?
            .into_iter()
            .flatten()
        {
            let revision =
                history.iter().find(|it| Some(&it.hash) == pod.revision.as_ref()).map(|it| it.number);
            let mut status = NodeStatus {
                revision,
                suspects: suspects.remove(&pod.node),
                ..node_status(pod, cluster.options.max_data_age)
            };
            if daemons_by_node[&pod.node].len() > 1 {
                status.problems.push("it has a second nodegate pod, and only one of them works".to_owned());
            }
            if dead.contains(&pod.node) {
                status.problems = vec!["its kubelet does not report".to_owned()];
            }
            nodes.push(status);
        }
    }
    let has_pod: HashSet<_> = nodes.iter().map(|it| it.node.clone()).collect();
    let mut other_nodes = 0;
    for node in
        known_nodes.iter().filter(|it| it.is_linux() && !it.is_virtual() && !has_pod.contains(&it.name))
    {
        let problem = match all.iter().find(|daemon| is_on_node(daemon, node)) {
            Some(daemon) if daemon.program.is_nodegate() => "it has no pod",
            // The agent is only kept off a node on request. `doctor` says what follows from that.
            None if component == Component::Proxy && !node.has_own_proxy() => "no DaemonSet covers it",
            _ => {
                other_nodes += 1;
                continue;
            }
        };
        nodes.push(NodeStatus {
            node: node.name.clone(),
            problems: vec![problem.to_owned()],
            ..NodeStatus::default()
        });
    }
    nodes.sort_by(|a, b| a.node.cmp(&b.node));
    Ok(Some(ComponentStatus {
        component: component.name(),
        objects: ours.iter().map(|it| it.target.object.clone()).collect(),
        outdated_nodes: ours.iter().map(|it| outdated_count(it)).sum(),
        run,
        other_nodes,
        nodes,
        servers: ours
            .iter()
            .find_map(|it| model::iam::server_of(it))
            .map(|it| servers(cluster, &it))
            .transpose()?,
    }))
}

fn servers(cluster: &Cluster, daemon_set: &ObjectRef) -> Result<Servers, model::Error> {
    match cluster.source.require::<Workload>(daemon_set) {
        Ok(Workload { daemon_set_status: it, .. }) => {
            Ok(Servers { wanted: it.desired_number_scheduled, ready: it.number_ready })
        }
        Err(model::Error::NotInCluster(_)) => Ok(Servers::default()),
        Err(other) => Err(other),
    }
}

fn node_status(pod: &DaemonPod, max_data_age: Duration) -> NodeStatus {
    let state = pod.state.as_ref().ok();
    let starting = pod.not_ready.as_ref().map(|reason| format!("its pod is not ready yet ({reason})"));
    let mut problems = Vec::from_iter(pod.staleness(max_data_age).or(starting));
    for state in state.iter() {
        let flags = [
            (state.pending_restart, "its configuration has changed, and waits for a restart"),
            (state.invalid_config, "its configuration has become invalid"),
            (state.rival_proxy, "kube-proxy is running too"),
        ];
        problems.extend(flags.into_iter().filter(|(is_set, _)| *is_set).map(|(_, text)| text.to_owned()));
        problems.extend(state.faults.clone());
    }
    NodeStatus {
        node: pod.node.clone(),
        pod: Some(pod.reference.name().to_owned()),
        image: Some(pod.image.clone()),
        version: state.and_then(|it| it.version.clone()),
        revision: None,
        ready: pod.not_ready.is_none(),
        api_server: state.and_then(|it| it.api_server.clone()),
        data_age_seconds: state.map(|it| it.data_age_seconds),
        pending_restart: state.map(|it| it.pending_restart),
        problems,
        suspect_endpoints: state.map(|it| it.suspect_endpoints),
        suspects: None,
        not_checked: pod.state.as_ref().err().map(ToString::to_string),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{cluster, daemon_set, with_pod};

    const READY: &str = "{conditions: [{type: Ready, status: 'True'}]}";

    #[test]
    fn pods_of_two_daemon_sets_on_one_node_are_a_problem() {
        let daemon = |name, node: &str| {
            let pod = format!("{{kind: Pod, spec: {{nodeName: {node}}}, status: {READY}}}");
            with_pod(&daemon_set(name, "command: [nodegate, proxy]", ""), &pod, None).daemons.remove(0)
        };
        for (node_of_copy, expected) in [("one", 2), ("two", 0)] {
            let mut cluster =
                cluster(&[&format!("{{kind: Node, metadata: {{name: one}}, status: {READY}}}")]);
            cluster.daemons = vec![daemon("original", "one"), daemon("copy", node_of_copy)];
            let status = component_status(&cluster, Component::Proxy).unwrap().unwrap();
            let problems = status.nodes.iter().flat_map(|it| &it.problems);
            assert_eq!(problems.filter(|it| it.contains("a second nodegate")).count(), expected);
        }
    }
}
