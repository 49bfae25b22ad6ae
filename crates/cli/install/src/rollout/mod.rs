//! Brings a cluster to a plan's goal, or failing that back to where it was.

mod arrange;
mod errand;
mod inspect;
mod trouble;
mod visit;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use host::report::NodeReport;
use manifests::Component;
use ops::Api;
use ops::terminal::{Style, counted, short_list};
use parking_lot::Mutex;

use crate::console::{self, say};
use crate::daemon_set::Revisions;
use crate::nodes::{self, Node};
use crate::options::Pace;
use crate::plan::Plan;
use crate::record::Goal;
use crate::{Error, Result};

/// Later passes take the nodes that joined meanwhile, and those whose pod did not stay ready.
const PASSES: usize = 3;

struct Rollout<'a> {
    api: &'a Api,
    pace: &'a Pace,
    plan: Plan,
    /// What each node was like before its turn.
    surveys: Mutex<BTreeMap<String, NodeReport>>,
    /// While going back, one node's trouble does not keep the others waiting.
    is_going_back: bool,
    /// Set once a node has failed, so that no other is started or waited for.
    is_halting: AtomicBool,
}

pub fn run(api: &Api, plans: Vec<Plan>, pace: &Pace) -> Result<()> {
    let start = |plan| Rollout {
        api,
        pace,
        plan,
        surveys: Mutex::default(),
        is_going_back: false,
        is_halting: AtomicBool::new(false),
    };
    let mut rollouts: Vec<_> = plans.into_iter().map(start).collect();
    rollouts.iter().try_for_each(Rollout::inspect_all)?;
    // With every record written first, a run that resumes this one knows of all its daemons.
    rollouts.iter_mut().try_for_each(Rollout::begin)?;
    let mut rollouts = rollouts.into_iter();
    let outcome = rollouts.by_ref().try_for_each(Rollout::finish);
    if matches!(outcome, Err(Error::Failed(_))) {
        rollouts.try_for_each(Rollout::abandon)?;
    }
    outcome
}

impl Rollout<'_> {
    fn finish(mut self) -> Result<()> {
        let name = self.plan.component.name();
        let cause = match self.converge() {
            Ok(()) => {
                say(0, Style::Good, format_args!("{name}: done."));
                return Ok(());
            }
            Err(Error::Failed(cause)) => cause,
            Err(Error::Superseded) => return Err(Error::Superseded),
            Err(other) => return Err(unfinished(&other)),
        };
        let Some(fallback) = self.plan.record.fallback.clone().filter(|it| *it != self.plan.goal) else {
            return Err(unfinished(&cause));
        };
        if fallback == Goal::Predecessor && self.would_leave_nodes_bare()? {
            return Err(unfinished(&format_args!(
                "{cause}\nThere is no proxy to go back to, so the pods that work stay."
            )));
        }
        console::write(|page| page.labelled_lines(2, Style::Bad, "failed:", &cause));
        say(0, Style::Warning, format_args!("{name}: rolling back."));
        (self.plan.goal, self.is_going_back) = (fallback, true);
        // What the pod said has just been shown.
        let cause = cause.split(trouble::SAYING).next().unwrap_or_default();
        match self.converge() {
            Ok(()) => Err(Error::Failed(format!("{cause}\nThe change of nodegate-{name} was rolled back."))),
            Err(error) => Err(unfinished(&format_args!("{cause}\nThe rollback stopped too: {error}"))),
        }
    }

    /// Whatever served the nodes before, such as a stopped kube-proxy's rules, is gone where our proxy has run.
    fn would_leave_nodes_bare(&self) -> Result<bool> {
        let plan = &self.plan;
        Ok(plan.component == Component::Proxy
            && plan.predecessor().is_none()
            && nodes::list(self.api, plan.component, &plan.record)?.iter().any(Node::is_served_by_us))
    }

    fn converge(&mut self) -> Result<()> {
        self.arrange()?;
        let (plan, mut visited) = (&self.plan, BTreeSet::new());
        let ours = nodes::our_daemon_set(plan.component, &plan.record.namespace);
        let revisions = Revisions::read(self.api, &ours, plan.component)?;
        let mut left = Vec::new();
        for pass in 0..=PASSES {
            let mut nodes = nodes::list(self.api, plan.component, &plan.record)?;
            let width = self.pace.width(nodes.len());
            nodes.retain(|node| node.needs_visit(&plan.goal, &plan.record, Some(&revisions)));
            (nodes, left) = nodes.into_iter().partition(|node| self.pace.visits(node));
            if nodes.is_empty() || self.is_going_back && pass > 0 {
                break;
            }
            if pass == PASSES {
                let restless: Vec<_> =
                    nodes.iter().map(Node::name).filter(|it| visited.contains(*it)).collect();
                if !restless.is_empty() {
                    return Err(Error::Failed(format!(
                        "the pod does not stay ready on {}",
                        short_list(restless)
                    )));
                }
                left.append(&mut nodes);
                break;
            }
            nodes.sort_by_key(|node| self.pace.rank(node));
            self.visit_all(&nodes, &revisions, width, pass == 0 && !self.is_going_back)?;
            visited.extend(nodes.iter().map(|node| node.name().to_owned()));
        }
        self.conclude()?;
        self.mention(&left);
        Ok(())
    }

    fn visit_all(&self, nodes: &[Node], revisions: &Revisions, width: usize, has_canary: bool) -> Result<()> {
        let (done, stuck) = (AtomicUsize::new(0), Mutex::new(BTreeSet::new()));
        let visit = |node: &Node, is_canary| {
            if is_canary {
                say(
                    0,
                    Style::Plain,
                    format_args!("{}: starting with {}.", self.plan.component.name(), node.name()),
                );
            }
            let outcome = self.visit(node, revisions, is_canary);
            let count = format!("{}/{}", done.fetch_add(1, Ordering::Relaxed) + 1, nodes.len());
            match outcome {
                Ok(state) => console::write(|page| {
                    page.labelled(2, Style::Good, &count, format_args!("{}: {state}", node.name()))
                }),
                Err(Error::Failed(cause)) if self.is_going_back => {
                    console::warn(cause);
                    stuck.lock().insert(node.name().to_owned());
                }
                Err(error) => return Err(error),
            }
            Ok(())
        };
        let (canary, rest) = nodes.split_at(has_canary.into());
        canary.iter().try_for_each(|node| visit(node, true))?;
        self.for_each(rest, width, |node| visit(node, false))?;
        let stuck = stuck.into_inner();
        if stuck.is_empty() {
            Ok(())
        } else {
            Err(Error::Stopped(format!("it failed on {}", short_list(stuck))))
        }
    }

    /// Works on several nodes at once, until one fails.
    fn for_each<T: Sync>(
        &self,
        nodes: &[T],
        width: usize,
        work: impl Fn(&T) -> Result<()> + Sync,
    ) -> Result<()> {
        let first = Mutex::new(None);
        ops::parallel_up_to(width, nodes, |node| {
            if !self.is_halting.load(Ordering::Relaxed)
                && let Err(error) = work(node)
            {
                first.lock().get_or_insert(error);
                self.is_halting.store(true, Ordering::Relaxed);
            }
        });
        self.is_halting.store(false, Ordering::Relaxed);
        first.into_inner().map_or(Ok(()), Err)
    }

    fn mention(&self, left: &[Node]) {
        if left.is_empty() {
            return;
        }
        let advice = match self.plan.goal {
            Goal::Nodegate { .. } => {
                "Once they are back, `nodegate doctor --local` there shows any leftovers".into()
            }
            Goal::Predecessor => format!(
                "They keep nodegate's rules until they reboot, or `nodegate {} --cleanup` is run there",
                self.plan.component.name()
            ),
        };
        let names = short_list(left.iter().map(Node::name));
        console::warn(format_args!("{} had no turn: {names}. {advice}", counted(left.len(), "node")));
    }
}

fn unfinished(cause: &dyn std::fmt::Display) -> Error {
    Error::Stopped(format!(
        "{cause}\nThe change is unfinished, and each node keeps its rules. `nodegate install` goes forward from \
         here, and `nodegate uninstall` back."
    ))
}
