//! `doctor --nodes`: the checks of a machine, on every node.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use host::report::NodeReport;
use model::placement::Node;
use node_pods::Runner;
use terminal::counted;

use crate::checks;
use crate::finding::{Finding, Findings, NotChecked, Target};
use crate::input::{Cluster, Host};

/// What "Not checked" calls all these checks together.
const ID: &str = "nodes";

/// Adds the findings of every node to `out`. Nodes with the same finding share one.
pub fn audit(cluster: &Cluster, out: &mut Findings) -> Result<()> {
    let (api, options) = (cluster.source.api().context("--nodes needs a cluster")?, &cluster.options);
    let image = options.pods.image(&cluster.source)?;
    let image =
        image.context("--nodes runs nodegate's image, which is not installed; name it with --image")?;
    let nodes = cluster.nodes.as_ref().map_err(Clone::clone)?;
    let nodes = Vec::from_iter(nodes.iter().filter(|node| node.is_linux() && !node.is_virtual()));
    node_pods::on_interrupt("Removing doctor's pods.");
    let (runner, commands) = (Runner::new(api, image, options.timeout)?, &cluster.commands);
    let results = model::parallel(&nodes, |node| match report(&runner, node) {
        Ok(report) => checks::run_on_host(&Host::reported(node.name.clone(), report, commands.clone())),
        Err(error) => {
            let mut skipped = Findings::default();
            let (reason, object) = (error.to_string().replace('\n', " "), format!("Node {}", node.name));
            skipped.not_checked.insert(NotChecked { reason, id: ID, object });
            skipped
        }
    });
    let reason = |it: &Findings| it.not_checked.iter().find(|it| it.id == ID).map(|it| it.reason.clone());
    if let Some([reason, ..]) = results.iter().map(reason).collect::<Option<Vec<_>>>().as_deref() {
        anyhow::bail!("--nodes could check no node: {reason}");
    }
    merge(nodes.iter().map(|node| &*node.name).zip(results), out);
    Ok(())
}

fn report(runner: &Runner, node: &Node) -> Result<NodeReport> {
    anyhow::ensure!(node.is_reachable, "its kubelet does not report");
    runner.renew()?;
    Ok(NodeReport::from_json(
        &runner.run_to_end(&node.name, &["survey", "--report", "/dev/termination-log"])?,
    )?)
}

fn merge<'a>(results: impl Iterator<Item = (&'a str, Findings)>, out: &mut Findings) {
    let mut alike = BTreeMap::<_, (Finding, Vec<&str>)>::new();
    for (node, Findings { all, not_checked, .. }) in results {
        out.not_checked.extend(not_checked);
        for finding in all {
            alike.entry((finding.id, finding.found.clone())).or_insert((finding, Vec::new())).1.push(node);
        }
    }
    for (mut finding, nodes) in alike.into_values() {
        finding.target = Target::new(counted(nodes.len(), "node"), None);
        finding.fix.advice = format!("On each of them: {}", finding.fix.advice);
        finding.affecting("Nodes", nodes);
        out.all.push(finding);
    }
    out.all.sort_by_key(|finding| finding.severity);
}

#[cfg(test)]
mod tests {
    use host::report::Fact::Known;

    use super::*;
    use crate::fixtures::healthy_host;

    #[test]
    fn nodes_with_the_same_fault_share_one_finding() {
        let findings = |forwards| {
            let mut host = healthy_host();
            host.report.ipv4.forwarding = Known(forwards);
            checks::run_on_host(&host)
        };
        let mut out = Findings::default();
        merge([("a", findings(false)), ("b", findings(true)), ("c", findings(false))].into_iter(), &mut out);
        let summary = Vec::from_iter(out.all.iter().map(|it| (it.id, it.affected.join(" "))));
        assert_eq!(summary, [("forwarding-off", "a c".to_owned())]);
    }
}
