//! Finds the daemons that run now, and backs a predecessor up.

use manifests::Component;
use ops::Api;
use ops::daemons::{Daemon, Program};
use ops::json::{items, text};
use ops::placement::OS_LABEL;
use ops::terminal::short_list;
use serde_json::Value;

use crate::record::{Backup, Record};
use crate::{Error, Result, gate, objects};

const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// The DaemonSets that run a proxy or an IAM agent on Linux.
pub struct Census(Vec<(Component, Value)>);

impl Census {
    pub fn take(api: &Api) -> Result<Self> {
        let mut found = Vec::new();
        api.list_each("/apis/apps/v1/daemonsets", |object| {
            let Some(daemon) = Daemon::recognise(&object) else { return };
            let is_windows = daemon.pod_spec["nodeSelector"][OS_LABEL] == "windows";
            let component = if daemon.program.is_proxy() { Component::Proxy } else { Component::Iam };
            if !is_windows && object["metadata"]["deletionTimestamp"].is_null() {
                found.push((component, object));
            }
        })?;
        Ok(Self(found))
    }

    fn all(&self, component: Component, are_ours: bool) -> impl Iterator<Item = &Value> {
        let is_wanted = move |(kind, object): &&(Component, Value)| {
            *kind == component && (objects::name(object) == component.object_name()) == are_ours
        };
        self.0.iter().filter(is_wanted).map(|(_, object)| object)
    }

    pub fn ours(&self, component: Component) -> impl Iterator<Item = &Value> {
        self.all(component, true)
    }

    /// They include a kube-proxy or kube2iam whose image was swapped for ours.
    pub fn predecessors(&self, component: Component) -> impl Iterator<Item = &Value> {
        self.all(component, false)
    }

    pub fn our_only(&self, component: Component) -> Result<Option<&Value>> {
        only(self.ours(component).collect())
    }

    pub fn only_predecessor(&self, component: Component, record: &Record) -> Result<Option<&Value>> {
        let live = only(self.predecessors(component).collect())?;
        if let Some(kiam) = live.filter(|it| Daemon::any(it).program == Program::Kiam) {
            return Err(Error::Stopped(format!(
                "{} runs kiam, whose flags and trust policies differ from kube2iam's, so they cannot be carried \
                 over. Pass --component proxy, or replace it with the help of `nodegate manifests --component iam`",
                objects::title(kiam)
            )));
        }
        let gated = record.replaced.as_ref().map(|it| &it.daemon_set).filter(|_| record.incumbent.is_some());
        if let Some((live, gated)) = live.zip(gated).filter(|(a, b)| objects::path(a) != objects::path(b)) {
            only(vec![live, gated])?;
        }
        Ok(live)
    }
}

fn only(daemon_sets: Vec<&Value>) -> Result<Option<&Value>> {
    if daemon_sets.len() < 2 {
        return Ok(daemon_sets.first().copied());
    }
    Err(Error::Stopped(format!(
        "{} do the same job, and one can be handled at most. Keep one of them, or swap the image in each",
        short_list(daemon_sets.into_iter().map(objects::title))
    )))
}

/// The predecessor as it is now, without what an open handover has done to it.
pub fn back_up(api: &Api, live: &Value, component: Component, record: &Record) -> Result<Backup> {
    let mut daemon_set = objects::authored(live.clone());
    let was_gated = gate::open(&mut daemon_set, component);
    match &record.replaced {
        Some(earlier) if record.incumbent.is_some() => {
            daemon_set["spec"]["updateStrategy"] = earlier.daemon_set["spec"]["updateStrategy"].clone();
        }
        // The record of that handover is lost.
        _ if was_gated => daemon_set["spec"]["updateStrategy"]["type"] = "RollingUpdate".into(),
        _ => {}
    }
    let mut companions = Vec::new();
    for reference in references(api, &Daemon::any(live))? {
        companions.extend(api.get(&objects::path(&reference))?.map(objects::authored));
    }
    for earlier in record.replaced.iter().flat_map(|it| &it.companions) {
        if companions.iter().all(|it| objects::path(it) != objects::path(earlier)) {
            companions.push(earlier.clone());
        }
    }
    Ok(Backup { daemon_set, companions })
}

/// What it could not run without, in case someone tidies that away later.
fn references(api: &Api, daemon: &Daemon<'_>) -> Result<Vec<Value>> {
    let (namespace, account) = (daemon.namespace(), daemon.service_account());
    let holders = items(&daemon.pod_spec["volumes"]).iter();
    let holders = holders.flat_map(|it| std::iter::once(it).chain(items(&it["projected"]["sources"])));
    let maps =
        holders.filter_map(|it| it["configMap"]["name"].as_str()).filter(|it| *it != "kube-root-ca.crt");
    let mut found: Vec<_> = maps.map(|name| objects::reference("v1", "ConfigMap", namespace, name)).collect();
    if account == "default" {
        return Ok(found);
    }
    found.push(objects::reference("v1", "ServiceAccount", namespace, account));
    let is_it =
        |it: &Value| it["kind"] == "ServiceAccount" && it["name"] == account && it["namespace"] == namespace;
    api.list_each(&format!("/apis/{RBAC}/clusterrolebindings"), |binding| {
        if items(&binding["subjects"]).iter().any(is_it) {
            let role = Some(text(&binding["roleRef"]["name"])).filter(|name| !name.starts_with("system:"));
            found.extend(role.map(|name| objects::reference(RBAC, "ClusterRole", "", name)));
            found.push(objects::reference_to(&binding));
        }
    })?;
    Ok(found)
}
