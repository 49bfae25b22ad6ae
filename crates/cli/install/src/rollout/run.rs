//! The order of a rollout's steps, and the decision to roll back.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::atomic::{AtomicUsize, Ordering};

use model::{Api, Component};
use parking_lot::Mutex;
use terminal::{Style, counted, short_list};

use super::state::Rollout;
use super::verify::Verifier;
use crate::console::{self, say};
use crate::error::{Error, Result};
use crate::nodes::Node;
use crate::options::RolloutOptions;
use crate::plan::Plan;
use crate::pods::Revisions;
use crate::record::Goal;

/// Later passes update the nodes that joined meanwhile, and those whose pod did not stay ready.
const PASSES: usize = 3;

const UNFINISHED: &str = "The change is unfinished, and each node keeps its rules.";

/// `command` is the subcommand that would carry on if this run stopped.
pub fn run(api: &Api, plans: Vec<Plan>, options: &RolloutOptions, command: &str) -> Result<()> {
    let resumed = plans.iter().find_map(|plan| plan.record.started_at);
    let started_at = resumed.unwrap_or_else(|| jiff::Timestamp::now().as_millisecond());
    let rollouts = plans.into_iter().map(|plan| Rollout::new(api, options, plan, started_at));
    let (sweeps, mut rollouts): (Vec<_>, Vec<_>) = rollouts.partition(|it| it.plan.is_sweep);
    node_pods::on_interrupt("Nothing was changed.");
    rollouts.iter().try_for_each(Rollout::preflight)?;

    let is_abandoning = rollouts.iter().any(|it| it.plan.is_abandoning);
    let way_out = match is_abandoning {
        true => format!("{UNFINISHED} `nodegate rollback` goes on from here."),
        false => {
            format!("{UNFINISHED} `nodegate {command}` goes on from here, and `nodegate rollback` goes back.")
        }
    };
    node_pods::on_interrupt(&way_out);
    // Every record is written before any node changes, so that a run which resumes this one knows all its components.
    rollouts.iter_mut().try_for_each(Rollout::begin)?;
    let mut rollouts = rollouts.into_iter();
    let outcome = rollouts.by_ref().try_for_each(|it| it.converge_or_roll_back(&way_out));
    if matches!(outcome, Err(Error::Failed(_))) {
        rollouts.try_for_each(Rollout::abandon)?;
    }
    outcome?;
    node_pods::on_interrupt("Run this again to remove the remaining rules.");
    sweeps.iter().try_for_each(Rollout::sweep)
}

impl Rollout<'_> {
    /// `way_out` says what to do if neither the change nor its rollback can finish.
    fn converge_or_roll_back(mut self, way_out: &str) -> Result<()> {
        let unfinished = |cause: &dyn Display| Error::stopped(format_args!("{cause}\n{way_out}"));
        let name = self.plan.component.name();
        let failure = match self.converge() {
            Ok(()) => {
                say(Style::Good, format_args!("{name}: done."));
                return Ok(());
            }
            Err(Error::Failed(failure)) => failure,
            Err(Error::Superseded) => return Err(Error::Superseded),
            Err(other) => return Err(unfinished(&other)),
        };
        let Some(fallback) = self.plan.record.fallback.clone().filter(|it| *it != self.plan.goal) else {
            return Err(unfinished(&failure));
        };
        if fallback == Goal::Predecessor && self.is_only_proxy()? {
            return Err(unfinished(&format_args!(
                "{failure}\nThere is no proxy to go back to, so the pods that work stay."
            )));
        }
        console::write(|page| page.labelled_lines(2, Style::Bad, "failed:", &failure));
        say(Style::Warning, format_args!("{name}: rolling back."));
        (self.plan.goal, self.is_rolling_back, self.plan.record.upgrade_stage) = (fallback, true, None);
        // The pod's log has just been shown, so only the summary is repeated.
        let cause = failure.summary;
        match self.converge() {
            Ok(()) => {
                Err(Error::failed(format_args!("{cause}\nThe change of nodegate-{name} was rolled back.")))
            }
            Err(error) => Err(unfinished(&format_args!("{cause}\nThe rollback stopped too: {error}"))),
        }
    }

    /// Whether a rollback would leave nodes with no proxy. Where nodegate has run, it has removed any rules that a
    /// stopped kube-proxy had left.
    fn is_only_proxy(&self) -> Result<bool> {
        Ok(self.plan.component == Component::Proxy
            && self.plan.predecessor().is_none()
            && self.list_nodes()?.iter().any(Node::has_ready_nodegate_pod))
    }

    fn converge(&mut self) -> Result<()> {
        self.prepare_objects()?;
        let (plan, mut updated, mut left_out) = (&self.plan, BTreeSet::new(), Vec::new());
        let revisions = Revisions::read(self.api, &self.nodegate(), plan.component)?;
        for pass in 0..=PASSES {
            let mut nodes = self.list_nodes()?;
            let parallelism = self.options.parallelism(nodes.len());
            nodes.retain(|node| node.needs_update(&plan.goal, &plan.record, Some(&revisions)));
            (nodes, left_out) = nodes.into_iter().partition(|node| node.is_included(self.options));
            if nodes.is_empty() || self.is_rolling_back && pass > 0 {
                break;
            }
            if pass == PASSES {
                let flapping: Vec<_> =
                    nodes.iter().map(Node::name).filter(|it| updated.contains(*it)).collect();
                if !flapping.is_empty() {
                    return Err(Error::failed(format_args!(
                        "the pod does not stay ready on {}",
                        short_list(flapping)
                    )));
                }
                left_out.append(&mut nodes);
                break;
            }
            nodes.sort_by_key(|node| node.sort_key(self.options));
            updated.extend(nodes.iter().map(|node| node.name().to_owned()));
            self.update_in_order(nodes, &revisions, parallelism, pass == 0 && !self.is_rolling_back)?;
        }
        if updated.is_empty() {
            self.update_only_iam_server()?;
        }
        self.uncleaned.lock().extend(left_out.iter().map(|node| node.name().to_owned()));
        self.finish_objects()?;
        self.warn_of_left_out(&left_out);
        Ok(())
    }

    /// For a change that touches no agent. The roles are still tried, from the node that would be the canary.
    fn update_only_iam_server(&self) -> Result<()> {
        if self.plan.goal.iam_server().is_none() {
            return Ok(());
        }
        let mut nodes = self.list_nodes()?;
        nodes.retain(|node| node.has_ready_nodegate_pod() && node.is_included(self.options));
        let Some(canary) = nodes.iter().min_by_key(|node| node.sort_key(self.options)) else {
            return self.update_iam_server();
        };
        let verifier = Verifier::new(self, &[]);
        let baseline = verifier.baseline(canary, true)?;
        self.update_iam_server()?;
        let outcome = verifier.compare_with_new_stand_ins(canary, baseline)?;
        say(Style::Plain, format_args!("iam: the credentials servers are up to date{outcome}."));
        verifier.warn();
        Ok(())
    }

    /// nodegate's agent keeps kiam's server from its node's role. So those nodes are the last to get it, and the first
    /// to lose it.
    fn update_in_order(
        &self,
        nodes: Vec<Node>,
        revisions: &Revisions,
        parallelism: usize,
        has_canary: bool,
    ) -> Result<()> {
        let (of_server, others): (Vec<_>, Vec<_>) =
            nodes.into_iter().partition(|node| self.plan.record.may_run_kiam_server(&node.info));
        let update = |nodes: &[Node], has_canary| match nodes {
            [] => Ok(()),
            nodes => self.update_nodes(nodes, revisions, parallelism, has_canary),
        };
        if self.plan.goal != Goal::Predecessor {
            update(&others, has_canary)?;
            return update(&of_server, has_canary && others.is_empty());
        }
        update(&of_server, false)?;
        self.wait_for_kiam_server()?;
        update(&others, has_canary)
    }

    /// With `has_canary`, the first node is updated alone.
    fn update_nodes(
        &self,
        nodes: &[Node],
        revisions: &Revisions,
        parallelism: usize,
        has_canary: bool,
    ) -> Result<()> {
        let (done, failed) = (AtomicUsize::new(0), Mutex::new(BTreeSet::new()));
        let verifier = Verifier::new(self, nodes);
        let update = |node: &Node, is_canary| {
            let baseline = verifier.baseline(node, is_canary)?;
            if is_canary {
                self.update_iam_server()?;
            }
            let outcome = self.update_node(node, revisions, is_canary);
            let outcome = outcome.and_then(|state| Ok(state + verifier.compare(node, baseline)?));
            // A node that is deleted or shut down meanwhile is no reason to roll back.
            let is_gone =
                matches!(outcome, Err(Error::Failed(_))) && !is_canary && !self.is_reachable(node.name())?;
            let outcome = if is_gone { Ok("gone or unreachable, and left as it is".into()) } else { outcome };
            let count = format!("{}/{}", done.fetch_add(1, Ordering::Relaxed) + 1, nodes.len());
            match outcome {
                Ok(state) => console::write(|page| {
                    page.labelled(2, Style::Good, &count, format_args!("{}: {state}", node.name()))
                }),
                Err(Error::Failed(failure)) if self.is_rolling_back => {
                    console::warn(failure);
                    failed.lock().insert(node.name().to_owned());
                }
                Err(error) => return Err(error),
            }
            Ok(())
        };
        let (canary, rest) = nodes.split_at(has_canary.into());
        if let [canary] = canary {
            say(
                Style::Plain,
                format_args!("{}: starting with {}.", self.plan.component.name(), canary.name()),
            );
            update(canary, true)?;
            verifier.warn();
        }
        // After a canary, this confirms that the servers are still ready.
        self.update_iam_server()?;
        self.for_each(rest, parallelism, |node| update(node, false))?;
        verifier.warn();
        let failed = failed.into_inner();
        if failed.is_empty() {
            Ok(())
        } else {
            Err(Error::stopped(format_args!("it failed on {}", short_list(failed))))
        }
    }

    fn warn_of_left_out(&self, nodes: &[Node]) {
        if nodes.is_empty() {
            return;
        }
        let advice = match self.plan.goal {
            Goal::Nodegate { .. } => "Once they are back, `nodegate check` shows whether they work",
            Goal::Predecessor => {
                "They keep nodegate's rules, so run `nodegate uninstall` again once they are back"
            }
        };
        let names = short_list(nodes.iter().map(Node::name));
        console::warn(format_args!(
            "the rollout left out {}: {names}. {advice}",
            counted(nodes.len(), "node")
        ));
    }
}
