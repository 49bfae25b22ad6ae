//! The plan of `uninstall`.

use manifests::Component;
use ops::Api;
use ops::daemons::Daemon;
use ops::json::text;
use ops::terminal::{counted, short_list};
use proxy_config::Mode;

use super::difference::Difference;
use super::predecessor::{self, Census};
use super::{COMPONENTS, Plan, mode};
use crate::gate::{Place, Side};
use crate::{Error, Result, UninstallOptions, kubeadm, nodes, objects};

pub fn uninstall(api: &Api, options: &UninstallOptions) -> Result<Vec<Plan>> {
    let census = Census::take(api)?;
    let (mut plans, mut unrecorded) = (Vec::new(), None);
    // The reverse of install's order, since an IAM agent may need the proxy.
    for component in
        COMPONENTS.into_iter().rev().filter(|it| options.component.is_none_or(|only| only == *it))
    {
        let mut plan = Plan::new(api, component)?;
        if plan.found.is_some() {
            plan.prepare_uninstall(api, &census, options)?;
            plans.push(plan);
        } else {
            unrecorded = unrecorded.or(census.ours(component).next());
        }
    }
    match unrecorded.filter(|_| plans.is_empty()) {
        Some(daemon_set) => Err(Error::Stopped(format!(
            "{} was not made by install, so there is no backup to restore. Remove it the way it was made, once \
             another daemon can take its place",
            objects::title(daemon_set)
        ))),
        None => Ok(plans),
    }
}

impl Plan {
    fn prepare_uninstall(&mut self, api: &Api, census: &Census, options: &UninstallOptions) -> Result<()> {
        self.keeps_rules = options.keep_rules;
        // One that runs already, such as a newer one that kubeadm brought back, is kept.
        if let Some(live) = census.only_predecessor(self.component, &self.record)? {
            self.record.replaced = Some(predecessor::back_up(api, live, self.component, &self.record)?);
        }
        self.record.stage = None;
        self.nodes = nodes::list(api, self.component, &self.record)?;
        if self.record.incumbent.is_none() {
            self.open_handover();
            // A node without our pod may yet hold our rules.
            if self.record.incumbent == Some(Side::Predecessor) {
                self.nodes
                    .iter_mut()
                    .for_each(|node| node.label = node.label.or(Some(Place::Moving(Side::Predecessor))));
            }
        }
        self.note_fallback(api)?;

        for object in self.record.replaced.iter().flat_map(|backup| backup.objects()) {
            self.differences.extend(Difference::of_creating(api, &object)?);
        }
        if let Some(kubeadm::Change::Disabled { before, after }) = &self.record.kubeadm {
            let restore = |map: &mut _| kubeadm::restore(map, before, after);
            self.differences.extend(Difference::of_editing(api, &kubeadm::configuration(), restore)?);
        }
        for object in self.record.created.iter().rev().chain([&self.store.reference()]) {
            self.differences.extend(Difference::of_deleting(api, object)?);
        }
        self.headline = match self.predecessor() {
            Some(daemon_set) => format!("hand back to {}", objects::title(daemon_set)),
            None => "remove nodegate, which replaced nothing".to_owned(),
        };
        self.warn_of_losses(api);
        self.warn_of_another_mode(api, census)?;
        self.note_visits(&options.pace, None)
    }

    /// As it starts, kube-proxy removes the rules of nftables mode, or in that mode those of the others. Our
    /// tables serve nothing without them.
    fn warn_of_another_mode(&mut self, api: &Api, census: &Census) -> Result<()> {
        let backup =
            self.record.replaced.as_ref().filter(|it| !Daemon::any(&it.daemon_set).program.is_nodegate());
        let theirs = backup.and_then(|it| mode::among(&it.daemon_set, &it.companions));
        let (Some(theirs), Some(ours)) = (theirs, census.ours(self.component).next()) else { return Ok(()) };
        let differs = |ours: &Mode| (*ours == Mode::Nftables) != (theirs == Mode::Nftables);
        if let Some(ours) = mode::live(api, ours)?.filter(differs) {
            self.warnings.push(format!(
                "kube-proxy comes back in {theirs} mode, and nodegate is in {ours} mode, so on each node new \
                 connections fail until kube-proxy has synced. To avoid that, first run install with a \
                 configuration in {theirs} mode"
            ));
        }
        Ok(())
    }

    fn warn_of_losses(&mut self, api: &Api) {
        let is_bare = |node: &&nodes::Node| !self.predecessor().is_some_and(|it| node.admits(it));
        let bare: Vec<_> = self.nodes.iter().filter(|node| node.our_pod.is_some()).filter(is_bare).collect();
        let consequence = match self.component {
            Component::Proxy => "no Service will work",
            Component::Iam => "every pod will get the node's own role",
        };
        let loss = (!bare.is_empty()).then(|| {
            let names = short_list(bare.iter().map(|node| node.name()));
            format!("nothing takes over on {}, so {consequence} there: {names}", counted(bare.len(), "node"))
        });
        let image = self.predecessor().map(|it| text(&Daemon::any(it).container["image"]));
        let is_skewed = |image: &&str| {
            let tag = image.split('@').next().and_then(|name| name.rsplit(':').next());
            minor_version(tag.unwrap_or_default())
                .is_some_and(|minor| Some(minor) != minor_version(api.version()))
        };
        let skew = image.filter(|_| self.component == Component::Proxy).filter(is_skewed).map(|image| {
            format!("the backup runs {image}, and the cluster is at {}; upgrade it afterwards", api.version())
        });
        self.warnings.extend(loss.into_iter().chain(skew));
    }
}

fn minor_version(version: &str) -> Option<&str> {
    version.strip_prefix("v1.")?.split('.').next()
}
