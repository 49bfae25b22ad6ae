//! Removes the rules of a nodegate that is gone, and keeps track of the nodes that still have some.

use host::report::{NodeReport, Tables};
use k8s_openapi::api::apps::v1 as apps;
use model::daemon::Daemon;
use model::{Component, Image, Workload};
use terminal::{Style, counted, short_list};

use super::node::status_address;
use super::state::Rollout;
use crate::console::{self, say};
use crate::error::{Error, Result};
use crate::leftovers::{CLEANED_ANNOTATION, Leftovers};
use crate::nodes::Node;
use crate::objects;

impl Rollout<'_> {
    pub(super) fn sweep(&self) -> Result<()> {
        let parallelism = self.options.parallelism(self.plan.nodes.len());
        self.for_each(&self.plan.nodes, parallelism, |node| {
            let outcome = match node.is_included(self.options) {
                true => self.sweep_node(node),
                false => Err(Error::failed(format_args!("{} is unreachable or skipped", node.name()))),
            };
            match outcome {
                Ok(state) => console::write(|page| page.line(2, format_args!("{}: {state}", node.name()))),
                Err(error @ (Error::Failed(_) | Error::NoRoom { .. })) => {
                    console::warn(error);
                    self.uncleaned.lock().insert(node.name().to_owned());
                }
                Err(other) => return Err(other),
            }
            Ok(())
        })?;
        self.update_markers()?;
        let unused = objects::config_maps(&self.source(), self.plan.component, &self.plan.record.namespace)?;
        unused.iter().try_for_each(|map| self.api.delete(map))?;
        let uncleaned = self.uncleaned.lock();
        if !uncleaned.is_empty() {
            let (count, names) = (counted(uncleaned.len(), "node"), short_list(&*uncleaned));
            return Err(Error::stopped(format_args!(
                "{count} may still have nodegate's rules: {names}. Run this again for them"
            )));
        }
        say(Style::Good, format_args!("{}: done.", self.plan.component.name()));
        Ok(())
    }

    fn sweep_node(&self, node: &Node) -> Result<&'static str> {
        let (component, report) = (self.plan.component, self.node_report(node.name())?);
        let had_tables = has_tables(&report, component);
        // An agent's boot guard and routing rules do not show in the report.
        if component == Component::Proxy && !had_tables {
            return Ok("it has no rules of nodegate's");
        }
        let backup = self.plan.record.replaced.as_ref().filter(|_| node.has_predecessor_pod);
        // A proxy that runs outside a DaemonSet is waited for too, at the default address of its metrics.
        let has_other_proxy = component == Component::Proxy && report.proxy_listens == Some(true);
        let other_proxy = has_other_proxy.then(|| ["127.0.0.1", "10249"].map(str::to_owned));
        self.remove_rules(
            node.name(),
            backup.map(|it| status_address(it, component)).or(other_proxy),
            || Ok(()),
        )?;
        Ok(match has_tables(&self.node_report(node.name())?, component) {
            true => "nodegate still runs there, so its rules stay",
            false => "nodegate's rules are gone",
        })
    }

    /// Replaces the signs of leftovers by a marker for the nodes that still have some, if any do.
    pub(super) fn update_markers(&self) -> Result<()> {
        let (plan, uncleaned) = (&self.plan, self.uncleaned.lock());
        let daemon = Daemon::any(&Workload { pod_spec: (*plan.record.pod).clone(), ..self.nodegate() });
        let nodes = Vec::from_iter(uncleaned.iter().map(String::as_str));
        let marker =
            (!nodes.is_empty()).then(|| Leftovers::marker(plan.component, &Image::of(&daemon), &nodes));
        marker.iter().try_for_each(|marker| self.api.apply(marker, marker).map(drop))?;
        let Some(Leftovers { markers, swapped, .. }) = &plan.leftovers else { return Ok(()) };
        if let Some((daemon_set, revision)) = swapped {
            objects::edit(self.api, daemon_set, |it: &mut apps::DaemonSet| {
                it.metadata
                    .annotations
                    .get_or_insert_default()
                    .insert(CLEANED_ANNOTATION.into(), revision.to_string());
            })?;
        }
        let mut outdated = markers.iter().filter(|it| marker.as_deref() != Some(it));
        Ok(outdated.try_for_each(|it| self.api.delete(it))?)
    }
}

/// A table that cannot be read counts as one that is there.
fn has_tables(report: &NodeReport, component: Component) -> bool {
    let is_there =
        |it: &Tables| if component == Component::Proxy { it.nodegate_proxy } else { it.nodegate_iam };
    report
        .families()
        .iter()
        .any(|(_, family)| family.tables.get().map_or(family.in_use.get() != Ok(&false), is_there))
}
