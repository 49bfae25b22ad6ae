//! The result of a check, as a page for a terminal and as JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use serde::Serialize;
use terminal::{Page, Style, counted, short_list};

use crate::path::{Outcome, Path, PathResult};

/// How many causes the page shows. The JSON has them all.
const MAX_GROUPS: usize = 10;

/// What came of every path on every node.
#[derive(Serialize)]
pub struct Report {
    version: u32,
    #[serde(skip)]
    cluster: String,
    result: Verdict,
    nodes: Vec<NodeResult>,
}

/// The summary of a report, which decides the exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// Every path that was tried works.
    Passed,
    /// A path fails.
    Failed,
    /// No path fails, but the check could not run on some node, or tried nothing at all.
    Incomplete,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeResult {
    node: String,
    paths: Vec<PathResult>,
    /// Why no path was tried.
    not_checked: Option<String>,
    #[serde(skip)]
    has_failed_to_run: bool,
}

impl NodeResult {
    pub fn new(node: &str, paths: Vec<PathResult>) -> Self {
        Self { node: node.to_owned(), paths, not_checked: None, has_failed_to_run: false }
    }

    /// A node that is left out for a reason that is no fault.
    pub fn skipped(node: &str, reason: impl Display) -> Self {
        Self { not_checked: Some(reason.to_string()), ..Self::new(node, Vec::new()) }
    }

    pub fn failed_to_run(node: &str, reason: impl Display) -> Self {
        Self { has_failed_to_run: true, ..Self::skipped(node, reason) }
    }
}

/// The nodes and paths that have one cause or reason.
#[derive(Default)]
struct Group<'a> {
    at_fault: BTreeSet<&'a str>,
    nodes: BTreeSet<&'a str>,
    paths: BTreeMap<Path, &'a str>,
}

impl Report {
    pub(crate) fn new(cluster: String, nodes: Vec<NodeResult>) -> Self {
        let outcomes = || nodes.iter().flat_map(|node| &node.paths).map(|it| &it.outcome);
        let result = if outcomes().any(|it| matches!(it, Outcome::Failed { .. })) {
            Verdict::Failed
        } else if nodes.iter().any(|it| it.has_failed_to_run) || !outcomes().any(|it| *it == Outcome::Passed)
        {
            Verdict::Incomplete
        } else {
            Verdict::Passed
        };
        Self { version: 1, cluster, result, nodes }
    }

    /// The summary.
    pub fn verdict(&self) -> Verdict {
        self.result
    }

    /// Writes the report for a person, grouped by cause.
    pub fn write(&self, page: &mut Page) {
        let (mut failed, mut not_checked) =
            (BTreeMap::<_, Group<'_>>::new(), BTreeMap::<_, Group<'_>>::new());
        let (mut passed_count, mut failed_count) = (0, 0);
        for NodeResult { node, paths, not_checked: reason, .. } in &self.nodes {
            reason.iter().for_each(|reason| _ = not_checked.entry(reason).or_default().nodes.insert(node));
            for PathResult { path, outcome } in paths {
                let (group, symptom) = match outcome {
                    Outcome::Passed => {
                        passed_count += 1;
                        continue;
                    }
                    Outcome::NotChecked { reason } => (not_checked.entry(reason).or_default(), ""),
                    Outcome::Failed { symptom, cause, at_fault, .. } => {
                        failed_count += 1;
                        let group = failed.entry(cause).or_default();
                        group.at_fault.insert(at_fault);
                        (group, symptom.as_str())
                    }
                };
                group.nodes.insert(node);
                group.paths.insert(*path, symptom);
            }
        }

        page.styled(0, Style::Strong, format_args!("Cluster {}", self.cluster));
        for (cause, Group { at_fault, nodes, paths }) in failed.iter().take(MAX_GROUPS) {
            page.blank();
            page.labelled(0, Style::Bad, "failed:", format_args!("On {}, {cause}.", short_list(at_fault)));
            page.line(2, format_args!("Seen from {}:", short_list(nodes)));
            paths.iter().for_each(|(path, symptom)| page.line(4, format_args!("{path}: {symptom}")));
        }
        if !not_checked.is_empty() {
            page.blank();
            page.styled(0, Style::Warning, "Not checked");
        }
        for (reason, Group { nodes, paths, .. }) in not_checked.iter().take(MAX_GROUPS) {
            let what = if paths.is_empty() { "any path".to_owned() } else { short_list(paths.keys()) };
            page.labelled_lines(
                2,
                Style::Plain,
                &format!("{}:", short_list(nodes)),
                format_args!("{what}: {reason}"),
            );
        }
        page.blank();
        if failed.len().max(not_checked.len()) > MAX_GROUPS {
            page.styled(0, Style::Faint, "There is more; -o json shows it all.");
        }
        let nodes = counted(self.nodes.iter().filter(|it| !it.paths.is_empty()).count(), "node");
        let rest = if not_checked.is_empty() { "" } else { " Others were not checked." };
        let style = if self.result == Verdict::Passed { Style::Good } else { Style::Strong };
        page.styled(
            0,
            style,
            format_args!("Paths on {nodes}: {passed_count} passed, {failed_count} failed.{rest}"),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::path::{Client, Family, Kind};

    fn node(name: &str, outcome: Outcome) -> NodeResult {
        let path = Path { kind: Kind::Udp, from: Client::Pod, family: Family::IPv4 };
        NodeResult::new(name, vec![PathResult { path, outcome }])
    }

    fn verdict(other: NodeResult) -> Verdict {
        Report::new(String::new(), vec![node("a", Outcome::Passed), other]).verdict()
    }

    #[test]
    fn a_full_node_is_no_failure() {
        assert_eq!(verdict(NodeResult::skipped("b", "full")), Verdict::Passed);
    }

    #[test]
    fn a_node_whose_pods_do_not_start_is_not_green() {
        assert_eq!(verdict(NodeResult::failed_to_run("b", "no pod")), Verdict::Incomplete);
    }

    #[test]
    fn a_check_that_tried_nothing_is_not_green() {
        assert_eq!(
            Report::new(String::new(), vec![NodeResult::skipped("b", "full")]).verdict(),
            Verdict::Incomplete
        );
    }

    #[test]
    fn one_cause_on_5000_nodes_takes_a_few_lines() {
        let failed = |name: String| {
            let (symptom, cause) = ("no answer".to_owned(), "it is off".to_owned());
            node(&name, Outcome::Failed { symptom, cause, at_fault: name.clone(), is_certain: true })
        };
        let report = Report::new(String::new(), (0..5000).map(|it| failed(format!("n{it}"))).collect());
        let text = Page::of(|page| report.write(page)).to_plain();
        assert!(text.lines().count() < 10 && text.contains("4997 more, it is off."), "{text}");
    }
}
