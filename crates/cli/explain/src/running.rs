//! What the proxies on the nodes really run with, which may not be what their DaemonSet and ConfigMap say.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result};
use model::daemon::Daemon;
use model::{Source, Workload, WorkloadKind, placement, revisions, status};
use proxy_config::Config;
use terminal::{Command, counted, short_list};

use crate::kernel::{self, Exec};
use crate::nodes::Node;
use crate::proxies::Proxy;
use crate::report::{Problem, Report, Severity};

/// The fields, or the sections of fields, that change where a connection goes or its source address.
const ROUTING_FIELDS: [&str; 9] = [
    "ipvs.scheduler",
    "mode",
    "clusterCIDR",
    "nodePortAddresses",
    "detectLocal",
    "iptables.masqueradeAll",
    "nftables.masqueradeAll",
    "iptables.localhostNodePorts",
    "featureGates",
];

/// Reports the nodes whose proxy is down, and gives each node whose pod is of another revision that one's settings.
/// `only` is the one node that was asked about, if any.
pub fn follow_pods(
    source: &Source,
    proxies: &[Arc<Proxy>],
    only: Option<&str>,
    nodes: &mut [Node],
    report: &mut Report,
) {
    for (proxy, daemon_set) in proxies.iter().filter_map(|it| Some((it, it.daemon_set.as_ref()?))) {
        let owner = &daemon_set.workload;
        let query = WorkloadKind::Pod.within(owner.namespace()).labelled(&owner.match_labels);
        // One proxy for each revision, which is `None` if that has the DaemonSet's settings.
        let (mut by_revision, mut by_node) = (HashMap::new(), HashMap::new());
        let listed = source.for_each(&only.into_iter().fold(query, model::Query::on_node), |pod| {
            if pod.is_owned_by(&owner.reference) && !pod.is_terminating() {
                let revision = pod.pod_labels.get(revisions::HASH_LABEL).cloned();
                by_node.insert(
                    placement::node_of(&pod.pod_spec).to_owned(),
                    (status::is_ready(&pod.status), revision.clone()),
                );
                by_revision.entry(revision).or_insert_with(|| with_settings_of(pod, daemon_set));
            }
        });
        if report.check(&format!("Whether the pods of {} run", owner.reference), listed).is_none() {
            continue;
        }
        let resolve = |(revision, daemon): (_, Option<Daemon>)| {
            Some((revision, Arc::new(Proxy::of(source, daemon?, report))))
        };
        let by_revision: HashMap<_, _> = by_revision.into_iter().filter_map(resolve).collect();
        let mut down = Vec::new();
        for node in nodes.iter_mut().filter(|node| node.is_covered && Arc::ptr_eq(&node.proxy, proxy)) {
            let pod = by_node.get(&node.name);
            down.extend(pod.is_none_or(|(is_ready, _)| !is_ready).then(|| node.name.clone()));
            pod.and_then(|(_, revision)| by_revision.get(revision)).inspect(|other| node.set_proxy(other));
        }
        if !down.is_empty() {
            let message = format!(
                "It has no ready pod on {} ({}). The rules there follow no change, and may not be those shown above.",
                counted(down.len(), "node"),
                short_list(&down)
            );
            let problem = Problem::new("proxy-down", Severity::Critical, proxy.title(), message);
            report.add(problem.fix("Find out why:").command(Command::new("nodegate doctor")));
        }
    }
}

/// The DaemonSet as it was when it made `pod`. `None` if that has the same flags and files.
fn with_settings_of(pod: Workload, daemon_set: &Daemon) -> Option<Daemon> {
    let earlier = Daemon::recognise(&Workload { pod_spec: pod.pod_spec, ..daemon_set.workload.clone() })?;
    // A pod also mounts the cluster's CA from a ConfigMap.
    let has_same_files = daemon_set.config_maps().all(|name| earlier.config_maps().any(|it| it == name));
    (earlier.program != daemon_set.program || earlier.arguments != daemon_set.arguments || !has_same_files)
        .then_some(earlier)
}

/// Asks the proxy on each of the nodes called `asked` for its configuration, and uses that where it is another.
pub fn follow_processes(
    source: &Source,
    exec: &Exec<'_>,
    asked: &[String],
    nodes: &mut [Node],
    report: &mut Report,
) {
    let mut nodes =
        Vec::from_iter(nodes.iter_mut().filter(|node| asked.contains(&node.name) && !node.proxy.is_assumed));
    let configs = model::parallel(&nodes, |node| running_config(source, exec, node));
    let mut by_difference = BTreeMap::<_, Vec<_>>::new();
    let mut silent = Vec::new();
    for (node, config) in nodes.iter_mut().zip(configs) {
        let Ok(config) = config else {
            silent.push(node.name.clone());
            continue;
        };
        let mut edits = node.proxy.config.edits_to(&config);
        edits.retain(|edit| ROUTING_FIELDS.iter().any(|field| edit.path.starts_with(field)));
        if !edits.is_empty() {
            let settings =
                Vec::from_iter(edits.iter().map(|edit| format!("{}: {}", edit.path, edit.value))).join(", ");
            by_difference.entry((node.proxy.title(), settings)).or_default().push(node.name.clone());
            let config = config.with_flags_of(&node.proxy.config);
            node.set_proxy(&Arc::new(Proxy { config, ..Proxy::clone(&node.proxy) }));
        }
    }
    if !silent.is_empty() {
        let names = short_list(silent);
        report
            .not_checked
            .push(format!("The proxy on {names} runs with the settings in the API. It did not say."));
    }
    for ((object, settings), names) in by_difference {
        let message = format!(
            "On {}, the proxy still runs with {settings}, which is not what its ConfigMap says now. What runs is shown \
             above, but only for the nodes that were asked.",
            short_list(names)
        );
        let problem = Problem::new("pending-restart", Severity::Warning, object, message);
        report.add(
            problem
                .fix("Restart it or undo the change. This shows which nodes wait:")
                .command(Command::new("nodegate status")),
        );
    }
}

fn running_config(source: &Source, exec: &Exec<'_>, node: &Node) -> Result<Config> {
    let (pod, container) = kernel::proxy_pod(source, node)?;
    let address = node.proxy.config.local_metrics_address();
    let execution = exec(&pod, &container, &[model::BINARY, "on-node", "config", &address.to_string()])?;
    Ok(proxy_config::check_bytes(&execution.output, "").ok().context("it gave no configuration")?.config)
}
