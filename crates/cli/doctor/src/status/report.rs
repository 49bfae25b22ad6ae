//! The status, as JSON and as a page on which nodes that are alike share a few lines.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use install::Progress;
use serde::Serialize;
use terminal::{Page, Style, counted, short_list};

use super::suspects;

/// How many groups of nodes the page shows for each daemon.
const MAX_GROUPS: usize = 5;

/// What runs on each node.
#[derive(Serialize)]
pub struct Status {
    version: u32,
    #[serde(skip)]
    cluster: String,
    health: Health,
    components: Vec<ComponentStatus>,
}

/// The summary of a status, which decides the exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    /// Every pod was asked, and nothing is wrong.
    Healthy,
    /// Something is wrong, or nodegate is not installed.
    Unhealthy,
    /// Nothing is known to be wrong, but some pods could not be asked.
    Unknown,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ComponentStatus {
    pub component: &'static str,
    /// The DaemonSets and static pods that run it.
    pub objects: Vec<String>,
    pub run: Option<Run>,
    /// How many nodes have a pod of an earlier revision.
    pub outdated_nodes: usize,
    /// How many nodes another program serves, or that the agent is kept off.
    pub other_nodes: usize,
    pub nodes: Vec<NodeStatus>,
    /// The credentials servers, if the agent uses any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub servers: Option<Servers>,
}

/// How many nodes should run a credentials server, and how many have one that is ready.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Servers {
    pub wanted: i32,
    pub ready: i32,
}

impl Servers {
    fn are_healthy(self) -> bool {
        self.ready >= self.wanted.max(1)
    }
}

/// A change that `install` or `uninstall` has not brought to every node.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    pub state: Progress,
    pub description: &'static str,
    pub go_on: String,
    pub go_back: String,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    pub node: String,
    pub pod: Option<String>,
    pub image: Option<String>,
    pub version: Option<String>,
    /// The number that `kubectl rollout history` gives the pod's image and settings.
    pub revision: Option<i64>,
    pub ready: bool,
    pub api_server: Option<String>,
    pub data_age_seconds: Option<f64>,
    pub pending_restart: Option<bool>,
    pub problems: Vec<String>,
    /// How many endpoints fail the node's clients. That is no problem of the daemon's.
    pub suspect_endpoints: Option<u64>,
    /// Those endpoints, if the pod was asked for them.
    pub suspects: Option<Vec<routing::Suspect>>,
    /// Why the pod gave no state.
    pub not_checked: Option<String>,
}

impl Status {
    pub(super) fn new(cluster: String, components: Vec<ComponentStatus>) -> Self {
        let nodes = || components.iter().flat_map(|it| &it.nodes);
        let is_half_done = |it: &ComponentStatus| {
            it.run.as_ref().map_or(it.outdated_nodes > 0, |run| !run.state.is_staged())
        };
        let health = if components.is_empty()
            || components.iter().any(is_half_done)
            || components.iter().filter_map(|it| it.servers).any(|it| !it.are_healthy())
            || nodes().any(|it| !it.problems.is_empty())
        {
            Health::Unhealthy
        } else if nodes().any(|it| it.not_checked.is_some()) {
            Health::Unknown
        } else {
            Health::Healthy
        };
        Self { version: 1, cluster, health, components }
    }

    /// The summary.
    pub fn health(&self) -> Health {
        self.health
    }

    /// Writes the status for a person.
    pub fn write(&self, page: &mut Page) {
        page.styled(0, Style::Strong, format_args!("Cluster {}", self.cluster));
        self.components.iter().for_each(|it| it.write(page));
        page.blank();
        let (style, summary) = match self.health {
            _ if self.components.is_empty() => {
                (Style::Strong, "nodegate is not installed. `nodegate doctor` audits what is.")
            }
            Health::Healthy => (Style::Good, "Every daemon is healthy. `nodegate check` tries real traffic."),
            Health::Unhealthy => (Style::Strong, "Something is wrong. `nodegate doctor` says how to fix it."),
            Health::Unknown => {
                (Style::Strong, "Nothing is known to be wrong, but some pods could not be asked.")
            }
        };
        page.styled(0, style, summary);
    }
}

impl ComponentStatus {
    fn write(&self, page: &mut Page) {
        page.blank();
        page.styled(0, Style::Strong, format_args!("{}: {}", self.component, short_list(&self.objects)));
        if let Some(Run { state, description, go_on, go_back }) = &self.run {
            let style = if state.is_staged() { Style::Plain } else { Style::Warning };
            page.styled(
                2,
                style,
                format_args!("{description} `{go_on}` goes on, and `{go_back}` goes back."),
            );
        } else if self.outdated_nodes > 0 {
            page.styled(
                2,
                Style::Warning,
                format_args!("An update has yet to reach {}.", counted(self.outdated_nodes, "node")),
            );
        }
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for node in &self.nodes {
            let key = (
                node.problems.is_empty(),
                &node.problems,
                &node.not_checked,
                node.revision,
                &node.image,
                &node.version,
            );
            groups.entry(key).or_default().push(node);
        }
        let mut groups = Vec::from_iter(groups.into_values());
        groups.sort_by_key(|nodes| (nodes[0].problems.is_empty(), Reverse(nodes.len())));
        groups.iter().take(MAX_GROUPS).for_each(|nodes| write_group(nodes, page));
        if let hidden @ 1.. = groups.iter().skip(MAX_GROUPS).map(Vec::len).sum() {
            page.styled(2, Style::Faint, format_args!("And {hidden} more; -o json shows each node."));
        }
        if self.other_nodes > 0 {
            page.line(2, format_args!("It is not meant to run on {}.", counted(self.other_nodes, "node")));
        }
        if let Some(servers @ Servers { wanted, ready }) = self.servers {
            let style = if servers.are_healthy() { Style::Good } else { Style::Bad };
            page.styled(2, style, format_args!("Credentials servers: {ready} of {wanted} ready"));
        }
        let with_suspects = self.nodes.iter().filter(|it| it.suspect_endpoints > Some(0));
        suspects::write(
            &Vec::from_iter(with_suspects.map(|it| (it.node.as_str(), it.suspects.as_deref()))),
            page,
        );
    }
}

fn write_group(nodes: &[&NodeStatus], page: &mut Page) {
    let (first, count) = (nodes[0], counted(nodes.len(), "node"));
    let (style, state) = match (&first.problems[..], &first.not_checked) {
        ([], None) => (Style::Good, "ready".to_owned()),
        ([], Some(reason)) => (Style::Warning, format!("ready, but not asked, since {reason}")),
        (problems, _) => (Style::Bad, problems.join("; ")),
    };
    page.styled(2, style, format_args!("{count} ({}): {state}", short_list(nodes.iter().map(|it| &it.node))));
    let version = first.version.as_ref().map(|it| format!("version {it}"));
    let software = [first.image.clone(), version, first.revision.map(|it| format!("revision {it}"))];
    let mut servers = BTreeMap::<_, usize>::new();
    nodes.iter().filter_map(|it| it.api_server.as_ref()).for_each(|it| *servers.entry(it).or_default() += 1);
    let with_count = |(server, count): (&&String, &usize)| {
        if servers.len() == 1 { String::clone(server) } else { format!("{server} ({count})") }
    };
    let server_list =
        (!servers.is_empty()).then(|| format!("API server {}", short_list(servers.iter().map(with_count))));
    let age = nodes.iter().filter_map(|it| it.data_age_seconds).reduce(f64::max);
    let age = age.map(|seconds| {
        if seconds < 1.0 { "data current".to_owned() } else { format!("data up to {seconds:.0} s old") }
    });
    for line in [software.to_vec(), vec![server_list, age]]
        .map(|parts| Vec::from_iter(parts.into_iter().flatten()).join(", "))
    {
        if !line.is_empty() {
            page.line(4, line);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(run: Option<Progress>, node: impl Fn(usize) -> NodeStatus) -> Status {
        let run =
            run.map(|state| Run { state, description: "", go_on: String::new(), go_back: String::new() });
        let nodes =
            (0..5000).map(|index| NodeStatus { node: format!("node-{index}"), ..node(index) }).collect();
        let proxy = ComponentStatus {
            component: "proxy",
            objects: Vec::new(),
            run,
            outdated_nodes: 0,
            other_nodes: 0,
            nodes,
            servers: None,
        };
        Status::new(String::new(), vec![proxy])
    }

    #[test]
    fn five_thousand_nodes_in_many_states_fit_a_screen() {
        let status = status(None, |index| NodeStatus {
            image: Some("registry.example/nodegate:1".into()),
            revision: Some(index as i64 % 2),
            api_server: Some(format!("https://203.0.113.{}:6443", index % 3)),
            data_age_seconds: Some(index as f64 / 100.0),
            problems: Vec::from_iter((index % 100 == 0).then(|| format!("fault {index}"))),
            ..NodeStatus::default()
        });
        let text = Page::of(|page| status.write(page)).to_plain();
        assert!(
            text.lines().count() <= 24 && text.contains("fault 0") && text.contains("And 4995 more"),
            "{text}"
        );
    }

    #[test]
    fn a_half_done_run_is_unhealthy_and_a_stage_is_not() {
        let health = |run| status(Some(run), |_| NodeStatus::default()).health();
        assert_eq!(
            [Progress::UnfinishedInstall, Progress::StagedUpgrade].map(health),
            [Health::Unhealthy, Health::Healthy]
        );
    }

    #[test]
    fn a_pod_that_could_not_be_asked_is_not_called_healthy() {
        let node =
            |index| NodeStatus { not_checked: (index == 7).then(String::new), ..NodeStatus::default() };
        assert_eq!(status(None, node).health(), Health::Unknown);
    }
}
