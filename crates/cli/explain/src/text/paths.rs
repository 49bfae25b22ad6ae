//! A group's frontends and paths as a tree, without repeating a list of endpoints.

use std::collections::HashMap;
use std::net::SocketAddr;

use routing::traffic::Counts;
use terminal::{Style, short_list};

use super::tree::Branch;
use crate::frontends::EVERY_PORT;
use crate::question::Origin;
use crate::report::{Endpoint, Frontend, FrontendKind, Group, LeftOut, Path, Verdict};

/// The most endpoints of one list that are written out. JSON has all.
const MAX_ENDPOINTS_SHOWN: usize = 8;
/// If more endpoints than this are left out for one reason, they share a line. Otherwise they could hide other reasons.
const MAX_LINES_PER_REASON: usize = 3;

/// Keeps the items that are alike together, in the order of the first of each.
fn group_alike<T>(items: impl IntoIterator<Item = T>, are_alike: impl Fn(&T, &T) -> bool) -> Vec<Vec<T>> {
    let mut groups: Vec<Vec<T>> = Vec::new();
    for item in items {
        match groups.iter_mut().find(|others| are_alike(&others[0], &item)) {
            Some(others) => others.push(item),
            None => groups.push(vec![item]),
        }
    }
    groups
}

pub fn of_group(group: &Group, target: &str) -> Vec<Branch> {
    let mut last_by_reason = HashMap::new();
    let mut branches = Vec::new();
    for frontends in group_alike(&group.frontends, |one, other| one.paths == other.paths) {
        let titles = Vec::from_iter(frontends.iter().map(|frontend| title(frontend, target))).join("; ");
        let have_same_verdict = |one: &&Path, other: &&Path| {
            (one.verdict, &one.reason, &one.only_from) == (other.verdict, &other.reason, &other.only_from)
        };
        let mut children = Vec::new();
        for paths in group_alike(&frontends[0].paths, have_same_verdict) {
            // "Listed above" refers to the nearest list with the same reason.
            let previous = last_by_reason.insert(&paths[0].reason, paths[0]);
            children.push(of_paths(&paths, previous.is_some_and(|it| have_same_lists(it, paths[0]))));
        }
        children.extend(counts(group, &frontends));
        branches.push(Branch { style: Style::Strong, text: titles, children });
    }
    branches
}

/// The connections to frontends that have the same paths.
fn counts(group: &Group, frontends: &[&Frontend]) -> Option<Branch> {
    let counted = Vec::from_iter(frontends.iter().filter_map(|it| it.connections));
    let [total, recent]: [Counts; 2] =
        [counted.iter().map(|it| it.total).sum(), counted.iter().map(|it| it.recent).sum()];
    let words = |counts: Counts| if counts.is_empty() { "none".to_owned() } else { counts.words() };
    let lately =
        if total.is_empty() { String::new() } else { format!("; in the last 10 s: {}", words(recent)) };
    let text = format!("connections on {}: {}{lately}", short_list(&group.counted_on), words(total));
    (!counted.is_empty())
        .then(|| Branch::leaf(if recent.has_failures() { Style::Warning } else { Style::Plain }, text))
}

fn have_same_lists(one: &Path, other: &Path) -> bool {
    let addresses = |path: &Path| Vec::from_iter(path.endpoints.iter().map(|endpoint| endpoint.address));
    one.left_out == other.left_out && addresses(one) == addresses(other)
}

fn title(frontend: &Frontend, target: &str) -> String {
    let Frontend { port, protocol, family, .. } = frontend;
    let kind = match frontend.kind {
        FrontendKind::ClusterIp => "ClusterIP ",
        FrontendKind::NodePort if frontend.address.is_none() && *family == "IPv6" => "IPv6 NodePort ",
        FrontendKind::NodePort => "NodePort ",
        FrontendKind::LoadBalancer => "load balancer ",
        FrontendKind::ExternalIp => "externalIP ",
        FrontendKind::None => "",
    };
    let place = frontend.address.map_or(port.to_string(), |ip| SocketAddr::new(ip, *port).to_string());
    let mut title = if *port == EVERY_PORT {
        format!("every port of {target}")
    } else {
        format!("{kind}{place}/{protocol}")
    };
    let named_service = target.split(':').next().unwrap_or(target);
    title.extend(frontend.port_name.iter().map(|name| format!(" ({name})")));
    title.extend(
        frontend.service.iter().filter(|name| *name != named_service).map(|name| format!(" of {name}")),
    );
    title.extend(frontend.answers_on.iter().map(|addresses| format!(" on {addresses}")));
    title
}

fn clients(paths: &[&Path]) -> String {
    let name = |path: &&Path| match path.from {
        Origin::Pod => "a pod".to_owned(),
        Origin::Node => "the node".to_owned(),
        Origin::External => "outside".to_owned(),
        Origin::Address(address) => address.to_string(),
    };
    match paths.len() == Origin::KINDS.len() {
        true => "anywhere".to_owned(),
        false => Vec::from_iter(paths.iter().map(name)).join(" or "),
    }
}

/// The paths have the same verdict and endpoints. They may differ in whether the source is masqueraded.
fn of_paths(paths: &[&Path], is_repeat: bool) -> Branch {
    let path = paths[0];
    let (style, verb) = match path.verdict {
        Verdict::Forward => (Style::Good, "to"),
        Verdict::Reject => (Style::Bad, "REJECTED:"),
        Verdict::Drop => (Style::Bad, "DROPPED:"),
        Verdict::Untouched => (Style::Warning, "UNTOUCHED:"),
    };
    let mut children = Vec::new();
    if let Some(ranges) = &path.only_from {
        let ranges = short_list(ranges);
        let text = format!("only within loadBalancerSourceRanges ({ranges}); any other client is DROPPED");
        children.push(Branch::leaf(Style::Warning, text));
    }
    let has_lists = !path.endpoints.is_empty() || !path.left_out.is_empty();
    if !is_repeat {
        children.extend(list(path.endpoints.iter().map(chosen).collect(), Style::Plain));
        let by_reason = group_alike(&path.left_out, |one, other| one.reason == other.reason);
        children.extend(list(by_reason.iter().flat_map(|alike| left_out(alike)).collect(), Style::Faint));
    }
    if let Some(scheduler) = path.scheduler.and_then(routing::Scheduler::named) {
        children.extend(scheduler.description().map(|text| Branch::leaf(Style::Plain, text.to_owned())));
    }
    if let Some(seconds) = path.affinity_seconds {
        let text = format!("a client keeps its endpoint for {seconds} s (sessionAffinity)");
        children.push(Branch::leaf(Style::Plain, text));
    }
    let sources = group_alike(paths.iter().copied(), |one, other| source(one) == source(other));
    for alike in &sources {
        let whom = if sources.len() > 1 { format!("from {}, ", clients(alike)) } else { String::new() };
        children.extend(source(alike[0]).map(|text| Branch::leaf(Style::Plain, format!("{whom}{text}"))));
    }
    let repeat = if is_repeat && has_lists { " (listed above)" } else { "" };
    Branch { style, text: format!("from {}: {verb} {}{repeat}", clients(paths), path.reason), children }
}

fn source(path: &Path) -> Option<String> {
    let source = path.source.as_ref()?;
    let (treatment, exception) = match source.kept {
        true => ("kept", "masqueraded towards the client itself"),
        false => ("masqueraded", "kept towards the node's own address"),
    };
    let exceptions = path.endpoints.iter().filter(|endpoint| endpoint.source_kept != source.kept);
    let exceptions = short_list(exceptions.map(|endpoint| endpoint.address));
    let but = if exceptions.is_empty() { exceptions } else { format!("; but {exception}, {exceptions}") };
    Some(format!("source {treatment}: {}{but}", source.reason))
}

fn list(mut lines: Vec<String>, style: Style) -> Vec<Branch> {
    if lines.len() > MAX_ENDPOINTS_SHOWN {
        let hidden = lines.split_off(MAX_ENDPOINTS_SHOWN - 1).len();
        lines.push(format!("and {hidden} more, which -o json lists"));
    }
    lines.into_iter().map(|line| Branch::leaf(style, line)).collect()
}

fn chosen(endpoint: &Endpoint) -> String {
    named(endpoint.address.to_string(), &endpoint.pod, &endpoint.node)
}

/// The lines for endpoints that are left out for the same reason.
fn left_out(endpoints: &[&LeftOut]) -> Vec<String> {
    let names = match endpoints.len() {
        ..=MAX_LINES_PER_REASON => {
            endpoints.iter().map(|it| named(it.address.clone(), &it.pod, &it.node)).collect()
        }
        _ => vec![short_list(endpoints.iter().map(|it| it.pod.as_ref().unwrap_or(&it.address)))],
    };
    names.iter().map(|name| format!("left out: {name}: {}", endpoints[0].reason)).collect()
}

fn named(mut address: String, pod: &Option<String>, node: &Option<String>) -> String {
    address.extend(pod.iter().map(|pod| format!(" {pod}")));
    address.extend(node.iter().map(|node| format!(" on {node}")));
    address
}
