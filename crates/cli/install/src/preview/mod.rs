//! Has the server dry-run a plan, and shows the result. Nothing here changes the cluster.

mod difference;
mod permissions;

use model::Api;
use terminal::{Page, Style, counted, short_list};

use crate::daemon_set;
use crate::error::{Error, Result};
use crate::options::RolloutOptions;
use crate::plan::Plan;
use crate::pods::Revisions;
use crate::record::{Goal, Record};
use difference::Difference;
pub use permissions::check_permissions;

pub struct Preview {
    pub plan: Plan,
    differences: Vec<Difference>,
    /// How many nodes the rollout will update.
    node_count: usize,
}

impl Preview {
    pub fn new(api: &Api, mut plan: Plan, options: &RolloutOptions) -> Result<Self> {
        let differences = plan.changes.iter().filter_map(|change| Difference::of(api, change).transpose());
        let differences = differences.collect::<Result<Vec<_>>>()?;
        let reloads = plan.goal.daemon_set().is_some_and(|it| it.daemon.is_on("reload-config"));
        if reloads
            && differences.iter().any(|it| it.changes_config_map() && plan.goal.includes(&it.reference))
        {
            plan.warnings.push(
                "with --reload-config, a new configuration reaches every node ahead of the canary".into(),
            );
        }
        let keeps_pods = !differences.iter().any(|it| it.changes_pods(plan.component));
        let nodegate = daemon_set::nodegate(plan.component, &plan.record.namespace);
        let revisions = keeps_pods.then(|| Revisions::read(api, &nodegate, plan.component)).transpose()?;
        let node_count = describe_order(&mut plan, options, revisions.as_ref())?;
        Ok(Self { plan, differences, node_count })
    }

    pub fn has_work(&self) -> bool {
        let plan = &self.plan;
        let is_unfinished = |record: &Record| {
            record.is_unfinished()
                || record.upgrade_stage.is_some() && plan.record.upgrade_stage.is_none()
                || record.stage != plan.record.stage
                || record.incumbent.is_none() && plan.nodes.iter().any(|node| node.label.is_some())
        };
        plan.goal == Goal::Predecessor
            || self.node_count > 0
            || !self.differences.is_empty()
            || plan.found.as_ref().is_none_or(is_unfinished)
    }

    pub fn show(&self, page: &mut Page, with_diff: bool) {
        let plan = &self.plan;
        page.blank();
        page.styled(0, Style::Strong, format_args!("{}: {}", plan.component.name(), plan.headline));
        if self.has_work() {
            self.differences.iter().for_each(|difference| difference.summarise(page));
            plan.notes.iter().for_each(|note| page.line(2, note));
        } else {
            page.line(2, "It is all in place.");
        }
        plan.warnings.iter().for_each(|warning| page.labelled(2, Style::Warning, "warning:", warning));
        self.differences.iter().filter(|_| with_diff).for_each(|difference| difference.show_diff(page));
    }
}

/// Adds a note on which nodes change and in what order, and returns their number.
fn describe_order(plan: &mut Plan, options: &RolloutOptions, revisions: Option<&Revisions>) -> Result<usize> {
    let mut named = options.canary.iter().chain(&options.skipped_nodes);
    if let Some(unknown) =
        named.find(|name| !plan.is_sweep && plan.nodes.iter().all(|node| node.name() != *name))
    {
        return Err(Error::stopped(format_args!(
            "there is no Linux node {unknown:?}; see `kubectl get nodes`"
        )));
    }
    let pending = plan.nodes.iter().filter(|node| node.needs_update(&plan.goal, &plan.record, revisions));
    let (included, left_out): (Vec<_>, Vec<_>) = pending.partition(|node| node.is_included(options));
    if let Some(first) =
        included.iter().min_by_key(|it| (plan.record.may_run_kiam_server(&it.info), it.sort_key(options)))
    {
        let rest = match included.len() - 1 {
            0 => String::new(),
            count => format!(", then {count} more, {} at a time", options.parallelism(plan.nodes.len())),
        };
        plan.notes.push(format!("Nodes: {} first{rest}.", first.name()));
    }
    if !left_out.is_empty() {
        plan.warnings.push(format!(
            "{} will be neither checked nor waited for, being unreachable or skipped: {}",
            counted(left_out.len(), "node"),
            short_list(left_out.iter().map(|node| node.name()))
        ));
    }
    Ok(included.len())
}
