//! The plan of `install`.

use manifests::{Component, Settings};
use ops::Api;
use ops::daemons::Daemon;
use ops::json::items;
use ops::terminal::{counted, short_list};
use proxy_config::Mode;
use serde_json::Value;

use super::difference::Difference;
use super::predecessor::{self, Census};
use super::{COMPONENTS, ForwardCheck, Plan, arguments, carry, mode, owners, servers, stage_of};
use crate::daemon_set::Revisions;
use crate::gate::{self, Side};
use crate::nodes::{self, Node};
use crate::record::Goal;
use crate::{Error, InstallOptions, Result, console, kubeadm, objects};

/// With no predecessor no pod has a role to lose, and with the flag the agent does not wait for one that names a role.
const RESTRICTIONS: &str = "namespace-restrictions";

pub fn install(api: &Api, options: &InstallOptions) -> Result<Vec<Plan>> {
    if options.choices.style == Some(manifests::Style::StaticPod) {
        return Err(Error::Stopped(
            "a static pod is a file on each node, which install cannot write; use `nodegate manifests`"
                .into(),
        ));
    }
    let census = Census::take(api)?;
    let mut plans = choose(api, &census, options)?;
    for plan in &mut plans {
        plan.prepare_install(api, &census, options)?;
    }
    Ok(plans)
}

/// Without `--component`: the daemons that are installed, else those that have a predecessor, else the proxy.
fn choose(api: &Api, census: &Census, options: &InstallOptions) -> Result<Vec<Plan>> {
    if let Some(component) = options.choices.component {
        return Ok(vec![Plan::new(api, component)?]);
    }
    let all = COMPONENTS.iter().map(|component| Plan::new(api, *component)).collect::<Result<Vec<_>>>()?;
    let (mut chosen, mut others): (Vec<_>, Vec<_>) = all
        .into_iter()
        .partition(|plan| plan.found.is_some() || census.ours(plan.component).next().is_some());
    let has_predecessor = |plan: &mut Plan| census.predecessors(plan.component).next().is_some();
    if chosen.is_empty() {
        chosen.extend(others.extract_if(.., has_predecessor));
    }
    if chosen.is_empty() {
        chosen.push(others.remove(0));
    }
    for component in others.iter().map(|plan| plan.component) {
        for title in census.predecessors(component).map(objects::title) {
            console::warn(format_args!(
                "{title} is left as it is; --component {} replaces it",
                component.name()
            ));
        }
    }
    let is_particular = options.config.is_some() || options.choices.startup_taint.is_some();
    if chosen.len() > 1 && (is_particular || !options.arguments.is_empty()) {
        return Err(Error::Stopped(
            "--config, --startup-taint and flags after -- are for one daemon, and this cluster has two; name it \
             with --component proxy or --component iam"
                .into(),
        ));
    }
    Ok(chosen)
}

impl Plan {
    fn prepare_install(&mut self, api: &Api, census: &Census, options: &InstallOptions) -> Result<()> {
        let ours = census.our_only(self.component)?;
        let rival = census.only_predecessor(self.component, &self.record)?;
        if self.component == Component::Proxy && ours.is_none() {
            owners::check_outside_daemon_sets(api)?;
        }
        if !options.owner_disabled {
            let is_new = |_: &&Value| self.record.incumbent.is_none();
            for daemon_set in rival.filter(is_new).into_iter().chain(ours.filter(|_| self.found.is_none())) {
                owners::check(api, daemon_set)?;
            }
        }
        if let Some(rival) = rival {
            self.record.replaced = Some(predecessor::back_up(api, rival, self.component, &self.record)?);
        }
        let is_handover = rival.is_some() || ours.is_none() || self.record.incumbent.is_some();

        let settings = self.settings(api, options, ours, is_handover)?;
        let wanted = settings.objects()?;
        self.warnings.extend(settings.warnings());
        self.record.namespace.clone_from(&settings.namespace);
        self.goal = Goal::Nodegate { objects: wanted, stage: self.record.stage.clone() };
        self.record.note_goal(&self.goal);
        if self.component == Component::Proxy && !options.ignore_forward_policy {
            self.forward_check = self.needed_forward_check(api, ours)?;
        }
        self.nodes = nodes::list(api, self.component, &self.record)?;
        if is_handover {
            self.open_handover();
        }
        self.check_coverage(ours)?;
        self.note_fallback(api)?;

        self.headline = match (ours.map(Daemon::any), rival) {
            (_, Some(rival)) => format!("replace {} with {}", objects::title(rival), settings.image),
            (Some(ours), None) if ours.container["image"] == settings.image.as_str() => {
                format!("stay on {}", settings.image)
            }
            (Some(ours), None) => {
                format!("go from {} to {}", ops::json::text(&ours.container["image"]), settings.image)
            }
            (None, None) => format!("install {}, with nothing to replace", settings.image),
        };
        if let Some(serving) = rival.or(ours).filter(|_| self.component == Component::Iam) {
            self.note_roles(api, serving)?;
        }
        let replaces_pods = self.note_differences(api, rival)?;
        let revisions = ours.filter(|_| !replaces_pods).map(|it| Revisions::read(api, it, self.component));
        self.note_visits(&options.pace, revisions.transpose()?.as_ref())
    }

    fn needed_forward_check(&self, api: &Api, ours: Option<&Value>) -> Result<ForwardCheck> {
        let accepts = |mode| matches!(mode, Some(Mode::Iptables | Mode::Ipvs));
        if accepts(self.goal.daemon_set().and_then(|it| mode::among(it, self.goal.objects()))) {
            return Ok(ForwardCheck::Nowhere);
        }
        let before = ours.map(|it| mode::live(api, it)).transpose()?.flatten();
        Ok(if accepts(before) { ForwardCheck::Everywhere } else { ForwardCheck::OnTakeover })
    }

    /// What runs now, overlaid with the flags.
    fn settings(
        &mut self,
        api: &Api,
        options: &InstallOptions,
        ours: Option<&Value>,
        is_handover: bool,
    ) -> Result<Settings> {
        let mut choices = options.choices.clone();
        let mut settings = Settings::new(self.component, &choices.image);
        if let Some(path) = &options.config {
            settings.config = Some(yaml::read_text(path).map_err(|it| Error::Stopped(it.to_string()))?);
            settings.config_name = path.display().to_string();
        }
        let mut source = ours.or(self.predecessor()).cloned();
        if let Some(source) = &mut source {
            gate::open(source, self.component);
        }
        let source = source.as_ref().map(Daemon::any);
        if let Some(daemon) = &source {
            let backup = self.record.replaced.as_ref().filter(|_| ours.is_none());
            let carried = carry::Source { api, daemon, backup };
            carried.fill(&mut settings, options, &mut self.notes, &mut self.warnings)?;
            // Its pods' SDKs may send none. If it required them, the flag is carried over.
            settings.requires_tokens = false;
            settings.arguments =
                arguments::carry(daemon, self.component, &options.arguments, ours.is_some())?;
        } else if self.component == Component::Iam && !arguments::mention(&options.arguments, RESTRICTIONS) {
            settings.arguments.push(format!("--{RESTRICTIONS}"));
            self.notes
                .push(format!("A pod gets only the roles that its namespace allows (--{RESTRICTIONS})."));
        }
        settings.arguments.extend_from_slice(&options.arguments);

        let is_narrowed = !(choices.node_selector.is_empty() && choices.tolerations.is_empty());
        if options.all_nodes {
            // After a stage, what was carried over stays: a pool may have been left out for good reason.
            let was_staged = self.record.stage.take().is_some();
            let staged =
                if was_staged { nodes::list(api, self.component, &self.record)? } else { Vec::new() };
            let misses = |node: &Node| {
                node.has_predecessors_pod && source.as_ref().is_some_and(|it| !node.admits(it.object))
            };
            if !was_staged || staged.iter().any(misses) {
                (settings.node_selector, settings.tolerations, settings.affinity) = Default::default();
            }
        } else if is_narrowed && is_handover && self.predecessor().is_some() {
            // In the DaemonSet, a selector would leave a node with neither daemon once its label changed.
            let labels = std::mem::take(&mut choices.node_selector);
            self.record.stage = Some(stage_of(labels, std::mem::take(&mut choices.tolerations)));
        } else if is_narrowed {
            settings.allow_uncovered_nodes = false;
        }
        if !self.record.namespace.is_empty() {
            settings.namespace.clone_from(&self.record.namespace);
        }
        let fixed = (ours.is_some() || self.found.is_some()).then(|| settings.namespace.clone());
        choices.apply_to(&mut settings)?;
        if let Some(fixed) = fixed.filter(|fixed| *fixed != settings.namespace) {
            return Err(Error::Stopped(format!(
                "nodegate is in the namespace {fixed}, and cannot be moved; leave --namespace out, or uninstall first"
            )));
        }
        servers::settle(api, &mut settings, !choices.api_servers.is_empty(), ours.is_some())?;
        if !settings.api_servers.is_empty() {
            self.notes.push(format!("API servers: {}.", short_list(&settings.api_servers)));
        }
        Ok(settings)
    }

    /// No node may lose its daemon.
    fn check_coverage(&mut self, ours: Option<&Value>) -> Result<()> {
        let is_ours = |node: &&Node| node.target(&self.goal) == Side::Nodegate;
        let names = |nodes: &[&Node]| short_list(nodes.iter().map(|node| node.name()));
        let (covered, others): (Vec<_>, Vec<_>) = self.nodes.iter().partition(is_ours);
        if covered.is_empty() && !others.is_empty() {
            return Err(Error::Stopped(
                "no node has the labels that are asked for, by --node-selector or by the DaemonSet in use; correct \
                 them, or pass --all-nodes"
                    .into(),
            ));
        }
        let stays = self.predecessor().filter(|_| self.record.stage.is_some());
        let is_abandoned = |node: &&Node| match stays {
            Some(predecessor) => node.our_pod.is_some() && !node.admits(predecessor),
            None => node.our_pod.is_some() || node.has_predecessors_pod,
        };
        let abandoned: Vec<_> = others.iter().copied().filter(is_abandoned).collect();
        if !abandoned.is_empty() {
            return Err(Error::Stopped(format!(
                "this would leave {} with no {} at all: {}. Widen --node-selector and --toleration, or pass \
                 --all-nodes",
                counted(abandoned.len(), "node"),
                self.component.object_name(),
                names(&abandoned)
            )));
        }
        if stays.is_some() {
            self.notes.push(format!(
                "This is a stage: the old daemon stays, on {}. Run install with a wider --node-selector for the \
                 next, and with --all-nodes for the last.",
                counted(others.len(), "node")
            ));
        }
        let was_missed =
            |node: &&Node| self.predecessor().is_some_and(|it| ours.is_none() && !node.admits(it));
        let gained: Vec<_> = covered.into_iter().filter(was_missed).collect();
        if !gained.is_empty() {
            self.notes.push(format!("It will also run where the old daemon could not: {}.", names(&gained)));
        }
        Ok(())
    }

    /// Asks the server what would change. Returns whether our pods would.
    fn note_differences(&mut self, api: &Api, rival: Option<&Value>) -> Result<bool> {
        let mut replaces_pods = false;
        for object in self.goal.objects() {
            let mut object = object.clone();
            if object["kind"] == "DaemonSet" && self.record.stage.is_some() {
                gate::hold(&mut object, self.component, Side::Nodegate, self.record.incumbent);
            }
            let difference = Difference::of_applying(api, &object)?;
            replaces_pods |= difference.as_ref().is_some_and(|it| it.changes_pods(self.component));
            let reloads =
                items(&self.record.pod["containers"][0]["args"]).contains(&"--reload-config".into());
            if reloads
                && object["kind"] == "ConfigMap"
                && difference.as_ref().is_some_and(Difference::is_change)
            {
                self.warnings.push(
                    "with --reload-config, a new configuration reaches every node ahead of the canary".into(),
                );
            }
            self.differences.extend(difference);
        }
        for spent in self.record.created.iter().filter(|it| !self.goal.includes(it)) {
            self.differences.extend(Difference::of_deleting(api, spent)?);
        }
        let is_last_stage = self.record.stage.is_none();
        if self.component == Component::Proxy
            && let Some(change) = kubeadm::needed_change(api)?
        {
            if change == kubeadm::Change::ConfigMapDeleted {
                if is_last_stage && self.predecessor().is_some() {
                    self.differences.extend(Difference::of_deleting(api, &kubeadm::proxy_config_map())?);
                }
                self.warnings.push(
                    "this kubeadm has no proxy.disabled, and leaves kube-proxy out only while its ConfigMap is \
                     gone; run install again right after upgrading to 1.31"
                        .into(),
                );
            } else {
                self.differences.extend(Difference::of_editing(
                    api,
                    &kubeadm::configuration(),
                    kubeadm::disable,
                )?);
                self.notes
                    .push("kubeadm gets proxy.disabled, so that an upgrade leaves kube-proxy out.".into());
            }
            self.record.kubeadm = Some(change);
        }
        if let Some(rival) = rival.filter(|_| is_last_stage) {
            self.differences.extend(Difference::of_deleting(api, rival)?);
            self.notes.push(format!("The backup goes in {}.", objects::title(&self.store.reference())));
        }
        Ok(replaces_pods)
    }
}
