//! Finds which proxy runs on each node.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use k8s_openapi::api::core::v1::PodSpec;
use model::Source;
use model::placement::{self, Node, Obstacle};
use terminal::{Command, counted, short_list};

use crate::proxies::{self, Proxy};
use crate::report::{Problem, Report, Severity};

/// The proxy of each node that has one: the first DaemonSet that fits the node, or else a static pod.
pub fn assign_proxies<'a>(
    source: &Source,
    nodes: &[&'a Node],
    proxies: &[Arc<Proxy>],
    report: &mut Report,
) -> HashMap<&'a str, Arc<Proxy>> {
    let by_label = index_by_label(nodes);
    // A NoSchedule taint may have been added after the proxy started, so such a DaemonSet is the last resort.
    let (mut assigned, mut last_resort) = (HashMap::new(), HashMap::new());
    for proxy in proxies {
        let spec = proxy.pod_spec.as_ref();
        for node in spec.and_then(|it| candidates(it, &by_label)).as_deref().unwrap_or(nodes) {
            let obstacles = spec.map(|it| placement::obstacles(it, node)).unwrap_or_default();
            if !obstacles.iter().any(Obstacle::evicts) {
                let choices = if obstacles.is_empty() { &mut assigned } else { &mut last_resort };
                choices.entry(node.name.as_str()).or_insert_with(|| proxy.clone());
            }
        }
    }
    let without_own = nodes.iter().filter(|node| !node.has_own_proxy()).map(|node| node.name.as_str());
    let uncovered: BTreeSet<_> = without_own.filter(|name| !assigned.contains_key(name)).collect();
    if let Some((proxy, served)) = proxies::static_pods(source, &uncovered, report) {
        let proxy = Arc::new(proxy);
        assigned
            .extend(uncovered.into_iter().filter(|it| served.contains(*it)).map(|it| (it, proxy.clone())));
    }
    last_resort.into_iter().chain(assigned).collect()
}

type NodesByLabel<'a> = HashMap<(&'a String, &'a String), Vec<&'a Node>>;

pub fn index_by_label<'a>(nodes: &[&'a Node]) -> NodesByLabel<'a> {
    let mut index = NodesByLabel::new();
    for node in nodes {
        node.labels.iter().for_each(|label| index.entry(label).or_default().push(node));
    }
    index
}

/// The nodes that have the rarest label that a pod requires, or `None` if it requires none. With one DaemonSet for each
/// node pool, this avoids testing every DaemonSet against every node.
pub fn candidates<'a>(pod: &PodSpec, by_label: &NodesByLabel<'a>) -> Option<Vec<&'a Node>> {
    let selector = pod.node_selector.iter().flatten().map(|(key, value)| (key, std::slice::from_ref(value)));
    let only_term = if let [term] = placement::terms(pod) { term.match_expressions.as_ref() } else { None };
    let affinity = only_term.into_iter().flatten().filter(|it| it.operator == "In");
    let required = selector.chain(affinity.map(|it| (&it.key, it.values.as_deref().unwrap_or_default())));
    let with_label = |(key, values): (&String, &[String])| {
        Vec::from_iter(values.iter().filter_map(|value| by_label.get(&(key, value)).cloned())).concat()
    };
    required.map(with_label).min_by_key(Vec::len)
}

pub fn report_unserved<'a>(nodes: impl Iterator<Item = &'a Node>, proxy: &Proxy, report: &mut Report) {
    let (managed, uncovered): (Vec<_>, Vec<_>) = nodes.partition(|it| it.has_own_proxy() || it.is_virtual());
    let names = |nodes: &[&Node]| short_list(nodes.iter().map(|node| &node.name));
    if !managed.is_empty() {
        let names = names(&managed);
        report.assumed.push(format!("The cloud provider's own proxy acts like the cluster's, on {names}."));
    }
    if !uncovered.is_empty() {
        let (count, names) = (counted(uncovered.len(), "node"), names(&uncovered));
        let message = format!(
            "No proxy's DaemonSet covers {count} ({names}). Without a proxy no Service works there, whatever is \
             shown above."
        );
        let problem = Problem::new("no-proxy", Severity::Warning, proxy.title(), message);
        report.add(
            problem
                .fix("Find the taint or selector that keeps it off:")
                .command(Command::new("nodegate doctor")),
        );
    }
}
