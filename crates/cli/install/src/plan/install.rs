//! The plan of `install`.

use k8s_openapi::api::core::v1::ConfigMap;
use manifests::Style;
use model::Component;
use proxy_config::Mode;
use terminal::{counted, short_list};

use super::state::{Change, ForwardCheck, Plan};
use super::{edits, owners, predecessor, scheduler};
use crate::daemon_set::DaemonSet;
use crate::error::{Error, Result};
use crate::handover::Side;
use crate::kubeadm;
use crate::nodes::Node;
use crate::options::InstallOptions;
use crate::record::{Goal, Objects};
use crate::snapshot::Snapshot;

/// One plan for each chosen component. `config` is the text of `--config`.
pub fn install(
    snapshots: Vec<Snapshot>,
    options: &InstallOptions,
    config: Option<&str>,
) -> Result<Vec<Plan>> {
    if options.choices.style == Some(Style::StaticPod) {
        return Err(Error::stopped(
            "a static pod is a file on each node, which install cannot write; use `nodegate manifests`",
        ));
    }
    let (chosen, others) = choose(snapshots);
    let is_for_one = config.is_some()
        || options.choices.startup_taint.is_some()
        || options.choices.iam_server.is_some()
        || !options.choices.iam_server_nodes.is_empty()
        || !options.arguments.is_empty()
        || !options.assignments.is_empty();
    if chosen.len() > 1 && is_for_one {
        return Err(Error::stopped(
            "--config, --set, --startup-taint, --iam-server and flags after -- are for one daemon, and this cluster has \
             two; name it with --component proxy or --component iam",
        ));
    }
    let mut plans = chosen.iter().map(|it| Plan::install(it, options, config)).collect::<Result<Vec<_>>>()?;
    for Snapshot { component, predecessors, .. } in &others {
        let warn = |it: &DaemonSet| {
            format!("{} is left as it is; --component {} replaces it", it.reference(), component.name())
        };
        plans[0].warnings.extend(predecessors.iter().map(warn));
    }
    Ok(plans)
}

/// Splits off the components that are installed, or else those that have a predecessor, or else the first.
fn choose(mut all: Vec<Snapshot>) -> (Vec<Snapshot>, Vec<Snapshot>) {
    let mut chosen: Vec<_> =
        all.extract_if(.., |it| it.record.is_some() || !it.nodegate.is_empty()).collect();
    if chosen.is_empty() {
        chosen.extend(all.extract_if(.., |it| !it.predecessors.is_empty()));
    }
    if chosen.is_empty() {
        chosen.push(all.remove(0));
    }
    (chosen, all)
}

impl Plan {
    fn install(snapshot: &Snapshot, options: &InstallOptions, config: Option<&str>) -> Result<Self> {
        let mut plan = Self::new(snapshot);
        let (nodegate, outgoing) =
            (predecessor::at_most_one(&snapshot.nodegate)?, predecessor::live(snapshot)?);
        if let Some((live, record)) = nodegate.zip(plan.found.as_ref())
            && live.reference().namespace() != record.namespace
        {
            return Err(Error::stopped(format_args!(
                "nodegate was installed in the namespace {}, so {} is not its DaemonSet; delete that, and run this again",
                record.namespace,
                live.reference()
            )));
        }
        owners::check_proxies_outside_daemon_sets(snapshot)?;
        // The owner of a DaemonSet is checked the first time that install touches that DaemonSet.
        if let Some(outgoing) =
            outgoing.filter(|_| plan.record.incumbent.is_none() && !options.owner_disabled)
        {
            owners::check(snapshot, outgoing)?;
        }
        let is_handover = outgoing.is_some() || nodegate.is_none() || plan.record.incumbent.is_some();
        let managed = nodegate
            .filter(|_| !options.owner_disabled && (plan.found.is_none() || plan.record.is_helm_release));
        let keeps_image =
            |it: &DaemonSet| options.choices.image.as_ref().is_none_or(|image| image == it.daemon.image());
        // Beside the old daemon, a Helm release only needs the nodes handed over. Its objects stay as they are.
        let release = managed.filter(|it| {
            owners::is_helm_release(it) && is_handover && keeps_image(it) && !options.has_settings()
        });
        if let Some(managed) = managed.filter(|_| release.is_none()) {
            owners::check(snapshot, managed)?;
        }
        plan.record.is_helm_release = release.is_some();
        if let Some(outgoing) = outgoing {
            plan.record.replaced = Some(predecessor::back_up(snapshot, outgoing));
        }

        let objects = match release {
            Some(release) => {
                plan.choose_stage(&mut options.choices.clone(), options.all_nodes, is_handover);
                Objects { supporting: Vec::new(), ..snapshot.live_objects(release) }
            }
            None => plan.new_objects(snapshot, options, config, is_handover)?,
        };
        objects.daemon_set.reference().namespace().clone_into(&mut plan.record.namespace);
        if plan.component == Component::Proxy && !options.ignore_forward_policy {
            plan.forward_check = forward_check(snapshot, &objects, nodegate);
        }
        if let Some(serving) = outgoing.or(nodegate).filter(|_| plan.component == Component::Iam) {
            plan.compare_role_rules(serving, &objects.daemon_set);
            let own = nodegate.filter(|_| outgoing.is_none()).map(|it| snapshot.live_objects(it).supporting);
            plan.compare_account_roles(serving, &own.unwrap_or_default(), &objects.daemon_set);
        }
        plan.check_iam_server(&objects, nodegate)?;
        plan.check_node_port_addresses(snapshot, &objects, options.ignore_node_port_addresses)?;
        plan.notes.extend(scheduler::check(snapshot, &objects)?);
        plan.needs_hash = scheduler::is_source_hash(snapshot, &objects);
        plan.describe_changed_settings(snapshot, &objects);
        let image = objects.daemon_set.daemon.image().to_owned();
        if is_handover {
            plan.start_handover();
        }
        plan.record_fallback(snapshot);
        plan.aim_at(Goal::Nodegate { objects, stage: plan.record.stage.clone() });
        plan.check_coverage(nodegate.is_some())?;
        plan.check_stage_spares_kiam()?;
        plan.describe_upgrade_stage()?;
        plan.retire_predecessor(snapshot, outgoing)?;

        let is_staged = plan.found.as_ref().is_some_and(|it| it.upgrade_stage.is_some());
        plan.headline = match (nodegate.map(|it| it.daemon.image()), outgoing) {
            (_, Some(outgoing)) => format!("replace {} with {image}", outgoing.reference()),
            (Some(current), None) if current == image && is_staged => format!("bring more nodes to {image}"),
            (Some(current), None) if current == image => format!("stay on {image}"),
            (Some(current), None) => format!("go from {current} to {image}"),
            (None, None) => format!("install {image}, with nothing to replace"),
        };
        Ok(plan)
    }

    fn new_objects(
        &mut self,
        snapshot: &Snapshot,
        options: &InstallOptions,
        config: Option<&str>,
        is_handover: bool,
    ) -> Result<Objects> {
        let settings = self.settings(snapshot, options, config, is_handover)?;
        let objects = Objects::try_from(settings.objects()?).map_err(Error::stopped)?;
        edits::refuse_overridden_flags(&settings, &options.arguments)?;
        self.warnings.extend(settings.warnings());
        Ok(objects)
    }

    /// Fails if any node would lose its daemon.
    pub(super) fn check_coverage(&mut self, is_installed: bool) -> Result<()> {
        let names = |nodes: &[&Node]| short_list(nodes.iter().map(|node| node.name()));
        let (mut covered, mut others): (Vec<_>, Vec<_>) =
            self.nodes.iter().partition(|node| node.target(&self.goal) == Side::Nodegate);
        if covered.is_empty() && !others.is_empty() {
            return Err(Error::stopped(
                "no node has the labels that are asked for, by --node-selector or by the DaemonSet in use; correct \
                 them, or pass --all-nodes",
            ));
        }
        let staying = self.record.predecessor().filter(|_| self.record.stage.is_some());
        if staying.is_some() {
            self.notes.push(format!(
                "This is a stage: the old daemon stays, on {}. Run install with a wider --node-selector for the \
                 next, and with --all-nodes for the last.",
                counted(others.len(), "node")
            ));
        }
        others.retain(|node| match staying {
            Some(predecessor) => node.nodegate_pod.is_some() && !predecessor.runs_on(&node.info),
            None => node.nodegate_pod.is_some() || node.has_predecessor_pod,
        });
        if !others.is_empty() {
            return Err(Error::stopped(format_args!(
                "this would leave {} with no {} at all: {}. Widen --node-selector and --toleration, or pass --all-nodes",
                counted(others.len(), "node"),
                self.component.object_name(),
                names(&others)
            )));
        }
        covered.retain(|node| {
            !is_installed && self.record.predecessor().is_some_and(|it| !it.runs_on(&node.info))
        });
        if !covered.is_empty() {
            self.notes.push(format!("It will also run where the old daemon could not: {}.", names(&covered)));
        }
        Ok(())
    }

    /// Lists the changes that remove the predecessor for good.
    fn retire_predecessor(&mut self, snapshot: &Snapshot, outgoing: Option<&DaemonSet>) -> Result<()> {
        let is_last_stage = self.record.stage.is_none();
        let kubeadm_config =
            snapshot.object(&model::kubeadm::config_map()).and_then(|it| it.cast::<ConfigMap>());
        let has_proxy_config = snapshot.object(&kubeadm::proxy_config_map()).is_some();
        let change =
            kubeadm_config.map(|it| kubeadm::needed_change(&it, has_proxy_config)).transpose()?.flatten();
        match change {
            Some(kubeadm::Change::ConfigMapDeleted) => {
                if is_last_stage && self.predecessor().is_some() {
                    self.changes.push(Change::Delete(kubeadm::proxy_config_map()));
                }
                self.warnings.push(
                    "this kubeadm has no proxy.disabled, and leaves kube-proxy out only while its ConfigMap is gone; \
                     run install again right after upgrading to 1.31"
                        .into(),
                );
            }
            Some(kubeadm::Change::Disabled { .. }) => {
                self.changes.push(Change::DisableKubeadmProxy);
                self.notes
                    .push("kubeadm gets proxy.disabled, so that an upgrade leaves kube-proxy out.".into());
            }
            None => {}
        }
        self.record.kubeadm = change.or(self.record.kubeadm.take());
        if let Some(outgoing) = outgoing.filter(|_| is_last_stage) {
            self.changes.push(Change::Delete(outgoing.reference().clone()));
            self.changes.extend(self.record.kiam_server().map(|it| Change::Delete(it.workload.reference)));
            self.notes.push(format!("The backup goes in {}.", self.store.reference));
        }
        Ok(())
    }
}

fn forward_check(snapshot: &Snapshot, wanted: &Objects, current: Option<&DaemonSet>) -> ForwardCheck {
    let adds_accept_rules = |daemon_set: &DaemonSet, files| {
        matches!(snapshot.resolve(&daemon_set.daemon, files).mode(), Some(Mode::Iptables | Mode::Ipvs))
    };
    if adds_accept_rules(&wanted.daemon_set, &wanted.supporting) {
        ForwardCheck::Nowhere
    } else if current.is_some_and(|it| adds_accept_rules(it, &[])) {
        ForwardCheck::Everywhere
    } else {
        ForwardCheck::OnTakeover
    }
}
