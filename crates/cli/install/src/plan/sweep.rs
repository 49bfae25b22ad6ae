//! The plan of `uninstall` for a nodegate that is gone, but whose rules may still be on nodes.

use manifests::Settings;
use model::Component;
use terminal::{counted, short_list};

use super::predecessor;
use super::state::{Change, Plan};
use crate::error::{Error, Result};
use crate::leftovers::Leftovers;
use crate::options::UninstallOptions;
use crate::record::Objects;
use crate::snapshot::Snapshot;

impl Plan {
    /// `None` if nodegate still runs, or if nothing tells of leftovers and `--image` does not ask to look for them.
    pub(super) fn sweep(snapshot: &Snapshot, options: &UninstallOptions) -> Result<Option<Self>> {
        if snapshot.runs_nodegate() || options.keep_rules {
            return Ok(None);
        }
        let leftovers = Leftovers::combine(&snapshot.leftovers.clone()?, options.pods.namespace.as_deref());
        // Most clusters have never had an IAM agent, so --image alone does not ask to look for one's rules.
        let is_asked = snapshot.component == Component::Proxy
            || options.component.is_some()
            || !snapshot.predecessors.is_empty();
        let image = options.pods.applied_to(leftovers.as_ref().map(|it| it.image.clone()));
        let Some(image) = image.filter(|_| leftovers.is_some() || is_asked) else { return Ok(None) };

        let mut plan = Self { is_sweep: true, ..Self::new(snapshot) };
        // The pods that remove the rules are made from the daemon's, whose API server they never use.
        let mut settings = Settings::new(plan.component, &image.name);
        settings.api_servers.push("https://unused.invalid".to_owned());
        settings.image_pull_secrets = image.pull_secrets;
        let objects = Objects::try_from(settings.objects()?).map_err(Error::stopped)?;
        plan.record.pod = objects.daemon_set.workload().pod_spec.clone().into();
        plan.record.namespace = image.namespace;
        plan.record.replaced =
            predecessor::at_most_one(&snapshot.predecessors)?.map(|it| predecessor::back_up(snapshot, it));

        let only = leftovers
            .as_ref()
            .map(|it| &it.nodes)
            .filter(|it| !it.is_empty() && options.pods.image.is_none());
        plan.nodes.retain(|node| {
            !node.info.is_virtual() && only.is_none_or(|names| names.contains(&node.info.name))
        });
        plan.headline = format!("remove the rules that nodegate left, with {}", image.name);
        plan.notes
            .extend(leftovers.as_ref().map(|it| format!("Nodes may have some, because {}.", it.history)));
        let names = short_list(plan.nodes.iter().map(|node| node.name()));
        plan.notes.push(format!("It looks at {}: {names}.", counted(plan.nodes.len(), "node")));
        if plan.predecessor().is_none() {
            plan.warnings.push(match plan.component {
                Component::Proxy => {
                    "no kube-proxy DaemonSet is here, so unless another proxy runs, no Service will work"
                        .into()
                }
                Component::Iam => "no kube2iam is here, so every pod will get its node's own role".into(),
            });
        }
        plan.changes.extend(leftovers.iter().flat_map(|it| it.markers.clone()).map(Change::Delete));
        // Helm keeps these too.
        let config_maps = snapshot.config_maps.iter().filter(|it| it.namespace() == plan.record.namespace);
        plan.changes.extend(config_maps.cloned().map(Change::Delete));
        Ok(Some(Self { leftovers, ..plan }))
    }
}
