//! The plan of `uninstall`.

use model::Component;
use proxy_config::Mode;
use terminal::{counted, short_list};

use super::predecessor;
use super::state::{Change, Plan};
use crate::error::{Error, Result};
use crate::handover::{NodeState, Side};
use crate::kubeadm;
use crate::leftovers::Leftovers;
use crate::nodes::Node;
use crate::options::UninstallOptions;
use crate::record::Goal;
use crate::snapshot::Snapshot;

/// One plan for each component that has a record, or that may have left rules behind.
pub fn uninstall(snapshots: &[Snapshot], options: &UninstallOptions) -> Result<Vec<Plan>> {
    let mut plans = Vec::new();
    // This is the reverse of install's order, since an IAM agent may need the proxy.
    for snapshot in snapshots.iter().rev() {
        match snapshot.record {
            Some(_) => plans.push(Plan::uninstall(snapshot, options)?),
            None => plans.extend(Plan::sweep(snapshot, options)?),
        }
    }
    match snapshots.iter().find_map(|it| it.nodegate.first()).filter(|_| plans.is_empty()) {
        Some(unrecorded) => Err(Error::stopped(format_args!(
            "{} was not made by install, so there is no backup to restore. Remove it the way it was made, once \
             another daemon can take its place",
            unrecorded.reference()
        ))),
        None => Ok(plans),
    }
}

impl Plan {
    fn uninstall(snapshot: &Snapshot, options: &UninstallOptions) -> Result<Self> {
        let mut plan = Self { keeps_rules: options.keep_rules, ..Self::new(snapshot) };
        // A predecessor that runs already, such as a newer one that kubeadm brought back, is used instead of the backup.
        if let Some(live) = predecessor::live(snapshot)? {
            plan.record.replaced = Some(predecessor::back_up(snapshot, live));
        }
        (plan.record.stage, plan.record.upgrade_stage) = (None, None);
        plan.leftovers = snapshot
            .leftovers
            .as_ref()
            .ok()
            .and_then(|it| Leftovers::combine(it, Some(&plan.record.namespace)));
        if plan.record.incumbent.is_none() {
            plan.start_handover();
            // A node without a nodegate pod may still have nodegate's rules, so every node needs an update.
            for node in plan.nodes.iter_mut().filter(|_| plan.record.incumbent == Some(Side::Predecessor)) {
                node.label.get_or_insert(NodeState::MovingTo(Side::Predecessor));
            }
        }
        plan.record_fallback(snapshot);

        plan.keep_changed_settings(snapshot, options.original_settings)?;
        plan.restore_predecessor(snapshot);
        plan.aim_at(Goal::Predecessor);
        plan.changes.push(Change::Delete(plan.store.reference.clone()));
        if plan.record.is_helm_release {
            plan.notes.push(
                "If the Helm release is still there, remove it afterwards with `helm uninstall`.".into(),
            );
        }
        plan.headline = match plan.predecessor() {
            Some(predecessor) => format!("hand back to {}", predecessor.reference()),
            None => "remove nodegate, which replaced nothing".to_owned(),
        };
        Ok(plan)
    }

    /// Lists the changes that bring the predecessor back, and warns of what will not work with it.
    pub(super) fn restore_predecessor(&mut self, snapshot: &Snapshot) {
        self.changes
            .extend(self.record.replaced.iter().flat_map(|it| it.objects()).map(Change::CreateIfAbsent));
        if let Some(kubeadm::Change::Disabled { before, after }) = self.record.kubeadm.clone() {
            self.changes.push(Change::RestoreKubeadm { before, after });
        }
        let earlier = snapshot.config_maps.iter().filter(|it| !self.record.created.contains(it));
        self.changes.extend(earlier.cloned().map(Change::Delete));
        let warnings = [
            self.uncovered_nodes(),
            self.lost_servers(snapshot),
            self.version_skew(snapshot),
            self.mode_mismatch(snapshot),
        ];
        self.warnings.extend(warnings.into_iter().flatten());
    }

    fn uncovered_nodes(&self) -> Option<String> {
        let is_uncovered = |node: &&Node| {
            node.nodegate_pod.is_some() && self.predecessor().is_none_or(|it| !it.runs_on(&node.info))
        };
        let names: Vec<_> = self.nodes.iter().filter(is_uncovered).map(Node::name).collect();
        let consequence = match self.component {
            Component::Proxy => "no Service will work",
            Component::Iam => "every pod will get the node's own role",
        };
        let count = counted(names.len(), "node");
        (!names.is_empty())
            .then(|| format!("nothing takes over on {count}, so {consequence} there: {}", short_list(names)))
    }

    fn lost_servers(&self, snapshot: &Snapshot) -> Option<String> {
        model::iam::server_of(&snapshot.nodegate.first()?.daemon)
            .filter(|_| self.record.kiam_server().is_none())?;
        let name = self.predecessor()?.reference().name();
        Some(format!(
            "{name} calls STS from every node, so workers need sts:AssumeRole again, and pods' roles must trust them"
        ))
    }

    fn version_skew(&self, snapshot: &Snapshot) -> Option<String> {
        let image = self.predecessor().filter(|_| self.component == Component::Proxy)?.daemon.image();
        let tag = image.split('@').next()?.rsplit(':').next()?;
        (Some(minor_version(tag)?) != minor_version(&snapshot.version)).then(|| {
            format!(
                "the backup runs {image}, and the cluster is at {}; upgrade it afterwards",
                snapshot.version
            )
        })
    }

    /// When kube-proxy starts, it removes the rules of its other modes. If nodegate runs in such a mode, that includes
    /// the rule that nodegate's own tables depend on.
    fn mode_mismatch(&self, snapshot: &Snapshot) -> Option<String> {
        let backup =
            self.record.replaced.as_ref().filter(|it| !it.daemon_set.daemon.program.is_nodegate())?;
        let theirs = snapshot.resolve(&backup.daemon_set.daemon, &backup.companions).mode()?;
        let ours = snapshot.resolve(&snapshot.nodegate.first()?.daemon, &[]).mode()?;
        ((ours == Mode::Nftables) != (theirs == Mode::Nftables)).then(|| {
            format!(
                "kube-proxy comes back in {theirs} mode, and nodegate is in {ours} mode, so on each node new \
                 connections fail until kube-proxy has synced. To avoid that, first run \
                 `nodegate install --set mode={theirs}`"
            )
        })
    }
}

fn minor_version(version: &str) -> Option<&str> {
    version.strip_prefix("v1.")?.split('.').next()
}
