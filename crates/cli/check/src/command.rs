//! `nodegate check`.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::core::{Selector, SelectorExt};
use model::{Query, Source, placement};
use node_pods::{PodError, Runner};
use terminal::{Page, Style, counted};

use crate::path::{Client, Kind, Outcome, Path, PathResult};
use crate::report::{NodeResult, Report};
use crate::traffic::Traffic;

/// What `nodegate check` takes.
#[derive(Debug, clap::Args)]
pub struct Options {
    /// Check only this node; repeat it or separate with commas [default: every Linux node]
    #[arg(long = "node", value_name = "NAME", value_delimiter = ',')]
    nodes: Vec<String>,
    #[command(flatten)]
    pods: node_pods::Args,
    /// How many nodes to check at a time
    #[arg(long, value_name = "COUNT", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=200))]
    parallel: u16,
    /// How long a pod may take to start, which includes pulling the image
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = model::parse_timeout)]
    timeout: Duration,
    /// How long the proxy may take to follow a change
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = model::parse_timeout)]
    sync_timeout: Duration,
    #[command(flatten)]
    access: model::Access,
}

/// Checks the nodes. An error means that the check could not run at all.
pub fn run(options: &Options) -> Result<Report> {
    let api = options.access.connect()?;
    let image = options.pods.image(&Source::Cluster(api.clone()))?;
    let image = image.context("nodegate is not installed, so name its image with --image")?;
    let mut all: Vec<placement::Node> = api.list(&Query::<core::Node>::all().read_as())?;
    all.retain(|node| node.is_linux() && !node.is_virtual());
    if let Some(unknown) = options.nodes.iter().find(|name| all.iter().all(|node| node.name != **name)) {
        bail!("there is no Linux node {unknown:?}; see `kubectl get nodes`");
    }
    let is_chosen = |node: &&placement::Node| options.nodes.is_empty() || options.nodes.contains(&node.name);
    let (chosen, others): (Vec<_>, Vec<_>) = all.iter().partition(is_chosen);
    ensure!(!chosen.is_empty(), "the cluster has no Linux node");
    let policy = selecting_policy(&api.list(&Query::within(&image.namespace))?);

    let progress = format!(
        "Checking {}, with pods of {} in {}.",
        counted(chosen.len(), "node"),
        image.name,
        image.namespace
    );
    node_pods::on_interrupt("Removing the check's pods and Services.");
    Page::of(|page| page.styled(0, Style::Faint, progress)).eprint();
    let runner = Runner::new(&api, image, options.timeout)?;
    let traffic = Traffic::start(runner, chosen.iter().copied().chain(others)).map_err(explain_failure)?;
    let nodes = model::parallel_up_to(options.parallel.into(), &chosen, |node| {
        if !node.is_ready {
            return NodeResult::failed_to_run(&node.name, "the node is not ready");
        }
        match traffic.on_node(&node.name).and_then(|mut it| it.run(options.sync_timeout)) {
            Ok(paths) => NodeResult::new(&node.name, excuse(paths, policy.as_deref())),
            Err(error @ PodError::NoRoom(_)) => NodeResult::skipped(&node.name, error),
            Err(error) => NodeResult::failed_to_run(&node.name, explain_failure(error)),
        }
    });
    Ok(Report::new(api.description(), nodes))
}

fn explain_failure(error: PodError) -> anyhow::Error {
    match error {
        PodError::Failed(failure) if failure.is_unknown_command() => {
            anyhow::anyhow!("the image is older than this command; name a newer one with --image")
        }
        PodError::Failed(failure) => {
            anyhow::anyhow!(
                "the check's pod {failure}\nIf its image is at fault, name one that works with --image"
            )
        }
        other => other.into(),
    }
}

/// The name of a NetworkPolicy that applies to the check's pods.
fn selecting_policy(policies: &[NetworkPolicy]) -> Option<String> {
    let selects_pods = |policy: &&NetworkPolicy| {
        let selector = policy.spec.as_ref().and_then(|spec| spec.pod_selector.clone()).unwrap_or_default();
        Selector::try_from(selector).is_ok_and(|it| it.matches(&Runner::labels()))
    };
    let metadata = &policies.iter().find(selects_pods)?.metadata;
    Some(format!("{}/{}", metadata.namespace.as_ref()?, metadata.name.as_ref()?))
}

/// Every path has a pod at one end, so under a NetworkPolicy a failure proves nothing. That is not so if its cause was
/// seen, or if the same endpoint answers both clients without the Service.
fn excuse(mut results: Vec<PathResult>, policy: Option<&str>) -> Vec<PathResult> {
    let Some(policy) = policy else { return results };
    let passed = Vec::from_iter(results.iter().filter(|it| it.outcome == Outcome::Passed).map(|it| it.path));
    for PathResult { path, outcome } in &mut results {
        let is_allowed = matches!(path.kind, Kind::ClusterIp | Kind::EndpointChange | Kind::NodePort)
            && [Client::Node, Client::Pod]
                .iter()
                .all(|&from| passed.contains(&Path { kind: Kind::OtherPod, from, ..*path }));
        if matches!(outcome, Outcome::Failed { is_certain: false, .. }) && !is_allowed {
            let reason = format!(
                "it failed, but the NetworkPolicy {policy} may forbid it; choose another --namespace"
            );
            *outcome = Outcome::NotChecked { reason };
        }
    }
    results
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::path::Family;

    /// What becomes of a failed ClusterIP under a policy.
    fn excused(direct: Outcome) -> Outcome {
        let result =
            |kind, from, outcome| PathResult { path: Path { kind, from, family: Family::IPv4 }, outcome };
        let results = vec![
            result(Kind::ClusterIp, Client::Pod, failed()),
            result(Kind::OtherPod, Client::Node, Outcome::Passed),
            result(Kind::OtherPod, Client::Pod, direct),
        ];
        excuse(results, Some("a/b")).remove(0).outcome
    }

    fn failed() -> Outcome {
        Outcome::Failed {
            symptom: String::new(),
            cause: String::new(),
            at_fault: String::new(),
            is_certain: false,
        }
    }

    #[test]
    fn a_policy_that_blocks_the_endpoint_excuses_the_service() {
        assert!(matches!(excused(failed()), Outcome::NotChecked { .. }));
    }

    #[test]
    fn a_policy_that_allows_the_endpoint_does_not_excuse_the_proxy() {
        assert_eq!(excused(Outcome::Passed), failed());
    }
}
