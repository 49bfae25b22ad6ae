//! Tries a node's traffic, or its pods' roles, before and after the node changes. What worked must still work.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::OnceLock;
use std::time::Duration;

use check::{NodeTraffic, Outcome, PathResult, RoleCheck, RoleResult, Traffic};
use model::daemon::Daemon;
use model::{Component, Image};
use node_pods::{Failure, PodError, Runner};
use parking_lot::Mutex;
use terminal::{counted, short_list};

use super::state::Rollout;
use crate::console;
use crate::error::{Error, Result};
use crate::nodes::Node;
use crate::record::Goal;

/// How long the old daemon gets to take up a new Service. If it needs longer, its paths count as not having worked.
const BASELINE_TIMEOUT: Duration = Duration::from_secs(15);
/// The most that a pod of the check, or the new daemon, is waited for. The image has been pulled by then.
const MAX_TIMEOUT: Duration = Duration::from_secs(60);

/// The checks of one rollout.
pub struct Verifier<'a> {
    rollout: &'a Rollout<'a>,
    /// The nodes that change, in their order.
    nodes: &'a [Node],
    traffic: OnceLock<Result<Traffic, PodError>>,
    /// The nodes that each warning is about.
    warnings: Mutex<BTreeMap<String, BTreeSet<String>>>,
}

/// What worked on a node before it changed, and the means to try it again.
pub enum Baseline<'a> {
    Traffic(NodeTraffic<'a>, Vec<PathResult>),
    /// The runner owns the stand-ins, so it comes after them.
    Roles(RoleCheck, Vec<RoleResult>, #[allow(dead_code, reason = "it is only kept alive")] Box<Runner>),
    /// Nothing is checked, and a warning says why if that is news.
    None,
}

impl<'a> Verifier<'a> {
    pub fn new(rollout: &'a Rollout<'a>, nodes: &'a [Node]) -> Self {
        Self { rollout, nodes, traffic: OnceLock::new(), warnings: Mutex::default() }
    }

    /// Call this before the node changes. It fails only for a full canary where there are credentials servers, since a
    /// change to those reaches all nodes at once, and may show only at the pods' next refresh.
    pub fn baseline(&self, node: &Node, is_canary: bool) -> Result<Baseline<'_>> {
        let Rollout { plan, options, is_rolling_back, .. } = self.rollout;
        // If nothing takes over, the plan has said that nothing will work.
        let is_replaced =
            plan.goal != Goal::Predecessor || plan.predecessor().is_some_and(|it| it.runs_on(&node.info));
        let outcome = match plan.component {
            _ if *is_rolling_back || !is_replaced => Ok(Baseline::None),
            Component::Iam if !is_canary => Ok(Baseline::None),
            _ if options.no_check => Ok(self.skip(node, "--no-check was given")),
            _ if !node.info.is_ready => Ok(self.skip(node, "the node was not ready")),
            Component::Proxy => self.traffic_baseline(node),
            Component::Iam => self.role_baseline(node),
        };
        let goals = [Some(&plan.goal), plan.record.fallback.as_ref()];
        let has_servers = goals.into_iter().flatten().any(|it| it.iam_server().is_some());
        match outcome {
            Err(PodError::NoRoom(cause)) if has_servers => Err(Error::failed(format_args!(
                "{} has no room for the pods that try the roles ({cause}); choose another node with --canary, or pass \
                 --no-check",
                node.name()
            ))),
            outcome => Ok(outcome.unwrap_or_else(|error| self.skip_for(node, &error))),
        }
    }

    /// Call this once the node has changed. Returns words for its summary, and fails if something no longer works.
    pub fn compare(&self, node: &Node, baseline: Baseline<'_>) -> Result<&'static str> {
        let outcome = match baseline {
            Baseline::Traffic(traffic, before) => {
                // A drain may have evicted the node's pods meanwhile, so new ones get a second try.
                let with_new_pods =
                    |_| self.compare_traffic(node, self.traffic()?.on_node(node.name())?, &before);
                self.compare_traffic(node, traffic, &before).or_else(with_new_pods)
            }
            Baseline::Roles(roles, before, _runner) => self.compare_roles(node, roles, &before),
            Baseline::None => Ok(Ok("")),
        };
        outcome.unwrap_or_else(|error| match self.rollout.is_reachable(node.name())? {
            true => Err(Error::stopped(format_args!(
                "{} could be checked before its change, but not after it: {error}. Look at the node with `nodegate check`",
                node.name()
            ))),
            false => Ok(""),
        })
    }

    /// Like [`Self::compare`], for a node whose agent has kept running, and so has the first stand-ins' keys cached.
    pub fn compare_with_new_stand_ins(&self, node: &Node, baseline: Baseline<'_>) -> Result<&'static str> {
        let Baseline::Roles(old, before, runner) = baseline else { return Ok("") };
        drop(old);
        let Some(agent) = self.rollout.plan.goal.daemon_set() else { return Ok("") };
        match RoleCheck::start(&runner, node.name(), &agent.daemon) {
            Ok(Some(new)) => self.compare(node, Baseline::Roles(new, before, runner)),
            Ok(None) => self.compare(node, self.skip(node, "no running pod has a role")),
            Err(error) => self.compare(node, self.skip_for(node, &error)),
        }
    }

    /// Prints the warnings so far, each once for all its nodes.
    pub fn warn(&self) {
        for (warning, nodes) in std::mem::take(&mut *self.warnings.lock()) {
            console::warn(format_args!(
                "on {} ({}), {warning}",
                counted(nodes.len(), "node"),
                short_list(nodes)
            ));
        }
    }

    fn timeout(&self) -> Duration {
        self.rollout.options.timeout.min(MAX_TIMEOUT)
    }

    /// The pods run the new image. Going back, they run the one in use, which is the likelier to have the check.
    fn runner(&self) -> Result<Runner, PodError> {
        let (rollout, record) = (self.rollout, &self.rollout.plan.record);
        let is_going_back = rollout.plan.goal.objects() == record.previous.as_ref().map(|it| &it.objects);
        let in_use = record.fallback.as_ref().and_then(Goal::daemon_set).filter(|_| is_going_back);
        let newest = Daemon::any(&model::Workload { pod_spec: (*record.pod).clone(), ..rollout.nodegate() });
        Ok(Runner::new(
            rollout.api,
            Image::of(in_use.map_or(&newest, |it| &it.daemon)),
            rollout.options.timeout + rollout.options.canary_wait,
        )?
        .starting_within(self.timeout()))
    }

    fn traffic(&self) -> Result<&Traffic, PodError> {
        self.traffic.get_or_init(|| self.start_traffic()).as_ref().map_err(Clone::clone)
    }

    fn start_traffic(&self) -> Result<Traffic, PodError> {
        // The nodes that change last make the steadiest peers. Those that do not change at all are better still.
        let changing: BTreeSet<_> = self.nodes.iter().map(Node::name).collect();
        let others = self
            .rollout
            .plan
            .nodes
            .iter()
            .filter(|it| !changing.contains(it.name()) && it.is_included(self.rollout.options));
        let peers = others.chain(self.nodes.iter().rev()).map(|it| &it.info);
        Traffic::start(self.runner()?, peers)
    }

    fn traffic_baseline(&self, node: &Node) -> Result<Baseline<'_>, PodError> {
        let mut on_node = self.traffic()?.on_node(node.name())?;
        let has_daemon = node.has_predecessor_pod || node.nodegate_pod.is_some();
        let before = if has_daemon { on_node.run(BASELINE_TIMEOUT.min(self.timeout()))? } else { Vec::new() };
        Ok(Baseline::Traffic(on_node, before))
    }

    fn compare_traffic(
        &self,
        node: &Node,
        mut traffic: NodeTraffic<'_>,
        before: &[PathResult],
    ) -> Result<Result<&'static str>, PodError> {
        let has_worked =
            |it: &PathResult| before.iter().any(|old| old.path == it.path && old.outcome == Outcome::Passed);
        let has_broken = |it: &PathResult| has_worked(it) && matches!(it.outcome, Outcome::Failed { .. });
        let has_baseline = before.iter().any(|it| it.outcome == Outcome::Passed);
        let mut after =
            traffic.run(if has_baseline { self.timeout() } else { BASELINE_TIMEOUT.min(self.timeout()) })?;
        // A rollback of every node is too much for a peer's restart, or a moment's overload.
        if after.iter().any(has_broken) {
            after = traffic.run(BASELINE_TIMEOUT.min(self.timeout()))?;
        }
        let cause = |it: &PathResult| match &it.outcome {
            Outcome::Failed { cause, at_fault, .. } => Some(format!("On {at_fault}, {cause}.")),
            _ => None,
        };
        let broken = Vec::from_iter(after.iter().filter(|it| has_broken(it)));
        if let Some(first) = broken.first() {
            let paths = short_list(broken.iter().map(|it| it.path));
            let summary = format!("{}: {paths} worked before the change, and not after it", node.name());
            return Ok(Err(Error::failed(format_args!("{summary}. {}", cause(first).unwrap_or_default()))));
        }
        let failing = Vec::from_iter(after.iter().filter(|it| cause(it).is_some()).map(|it| it.path));
        if !failing.is_empty() {
            let paths = short_list(failing);
            self.add_warning(
                node,
                format_args!("{paths} did not work before or after the change; `nodegate check` says why"),
            );
        }
        let untried = Vec::from_iter(
            after.iter().filter(|it| has_worked(it) && it.outcome != Outcome::Passed).map(|it| it.path),
        );
        if !untried.is_empty() {
            self.add_warning(
                node,
                format_args!("{} can no longer be tried; `nodegate check` says why", short_list(&untried)),
            );
        }
        let is_good = untried.is_empty()
            && after.iter().all(|it| cause(it).is_none())
            && after.iter().any(|it| it.outcome == Outcome::Passed);
        Ok(Ok(if is_good { ", and its traffic works" } else { "" }))
    }

    fn role_baseline(&self, node: &Node) -> Result<Baseline<'_>, PodError> {
        let plan = &self.rollout.plan;
        let old_nodegate =
            plan.record.fallback.as_ref().and_then(Goal::daemon_set).filter(|_| node.nodegate_pod.is_some());
        // Without an agent, a pod gets the node's own keys, which it is meant to lose.
        let Some(serving) = plan.predecessor().filter(|_| node.has_predecessor_pod).or(old_nodegate) else {
            return Ok(Baseline::None);
        };
        let runner = self.runner()?;
        let Some(roles) = RoleCheck::start(&runner, node.name(), &serving.daemon)? else {
            return Ok(self.skip(node, "no running pod has a role"));
        };
        roles
            .not_started
            .iter()
            .for_each(|it| self.add_warning(node, format_args!("keys were not checked for {it}")));
        let before = roles.run()?;
        if before.iter().all(|it| it.outcome.is_err()) {
            return Ok(self.skip(node, "no pod with a role got keys even before the change"));
        }
        Ok(Baseline::Roles(roles, before, runner.into()))
    }

    fn compare_roles(
        &self,
        node: &Node,
        roles: RoleCheck,
        before: &[RoleResult],
    ) -> Result<Result<&'static str>, PodError> {
        let loss = |after: Vec<RoleResult>| {
            after.into_iter().find_map(|RoleResult { who, outcome }| {
                let had = before.iter().find(|old| old.who == who)?.outcome.as_ref().ok()?;
                let now = match outcome {
                    // kube2iam shortens a role's name in other cases than nodegate does.
                    Ok(role) if role.rsplit('/').next() == had.rsplit('/').next() => return None,
                    Ok(role) => format!("it now gets those of {role}"),
                    Err(failure) => format!(
                        "it now gets none: {}",
                        failure.last_line().unwrap_or(&failure.summary).trim_start_matches("error: ")
                    ),
                };
                Some(Failure::new(
                    format_args!("{}: {who} got the keys of {had} before the change, and {now}", node.name()),
                    "",
                ))
            })
        };
        // STS may fail once for reasons of its own.
        let lost = if loss(roles.run()?).is_some() { loss(roles.run()?) } else { None };
        Ok(lost.map_or(Ok(", and pods still get their keys"), |failure| Err(failure.into())))
    }

    fn skip_for(&self, node: &Node, error: &PodError) -> Baseline<'_> {
        match error {
            PodError::Failed(failure) if failure.is_unknown_command() => {
                self.skip(node, "the image is too old for that")
            }
            other => self.skip(node, other),
        }
    }

    fn skip(&self, node: &Node, reason: impl Display) -> Baseline<'_> {
        let what =
            if self.rollout.plan.component == Component::Proxy { "traffic was" } else { "pods' keys were" };
        self.add_warning(node, format_args!("{what} not checked: {reason}"));
        Baseline::None
    }

    fn add_warning(&self, node: &Node, warning: impl Display) {
        self.warnings.lock().entry(warning.to_string()).or_default().insert(node.name().to_owned());
    }
}
