//! What a change would do to an object, according to a dry run on the server.

use k8s_openapi::api::apps::v1 as apps;
use k8s_openapi::api::core::v1::ConfigMap;
use model::{Api, Component, Lossless, Object, ObjectRef, Typed};
use serde::Serialize;
use terminal::{Page, Style};

use crate::error::{Error, Result};
use crate::plan::Change;
use crate::secrets::masked;
use crate::{daemon_set, handover, kubeadm, objects};

/// An object before and after a change. `None` means that it does not exist.
pub struct Difference {
    pub reference: ObjectRef,
    before: Option<Object>,
    after: Option<Object>,
}

impl Difference {
    /// `None` if the change would leave the object as it is.
    pub fn of(api: &Api, change: &Change) -> Result<Option<Self>> {
        let (api, kubeadm_config) = (&api.dry_run(), model::kubeadm::config_map());
        let reference = match change {
            Change::Apply(object) | Change::CreateIfAbsent(object) | Change::Save(object) => {
                (**object).clone()
            }
            Change::ApplyDaemonSet(daemon_set) => ObjectRef::to(&***daemon_set),
            Change::Delete(reference) => reference.clone(),
            Change::DisableKubeadmProxy | Change::RestoreKubeadm { .. } => kubeadm_config,
            Change::Annotate(annotation) => annotation.namespace.clone(),
            Change::SetFile(change) => change.config_map.clone(),
        };
        let before: Option<Object> = api.get(&reference)?;
        let after = dry_run(api, change, &reference, before.as_ref()).map_err(|error| match error {
            Error::Api(error) if matches!(error.code(), Some(400..500)) => {
                Error::stopped(format_args!("the server would refuse {reference}: {error}"))
            }
            other => other,
        })?;
        let [before, after] = [before, after].map(|it| it.map(objects::without_server_fields));
        Ok((before != after).then_some(Self { reference, before, after }))
    }

    pub fn changes_config_map(&self) -> bool {
        self.reference.is::<ConfigMap>() && self.before.is_some() && self.after.is_some()
    }

    /// Whether this is nodegate's DaemonSet, and its new pods would differ from its old ones.
    pub fn changes_pods(&self, component: Component) -> bool {
        let template = |object: &Option<Object>| {
            let mut daemon_set: apps::DaemonSet = object.as_ref()?.cast()?;
            handover::remove_affinity(&mut daemon_set, component);
            Some(daemon_set.spec.template)
        };
        self.reference.name() == component.object_name() && template(&self.before) != template(&self.after)
    }

    pub fn summarise(&self, page: &mut Page) {
        let (style, verb) = match (&self.before, &self.after) {
            (None, _) => (Style::Good, "create"),
            (_, None) => (Style::Bad, "delete"),
            _ => (Style::Warning, "change"),
        };
        page.labelled(2, style, verb, &self.reference);
    }

    /// Writes a unified diff. A deletion has none, since that would only repeat the object.
    pub fn show_diff(&self, page: &mut Page) {
        let text = |object: &Object| yaml::to_yaml(&masked(object.json()));
        let Some(after) = self.after.as_ref().map(text) else { return };
        let (before, title) = (self.before.as_ref().map(text).unwrap_or_default(), &self.reference);
        let diff = similar::TextDiff::from_lines(&before, &after);
        let diff =
            diff.unified_diff().header(&format!("{title}, now"), &format!("{title}, afterwards")).to_string();
        page.blank();
        diff.lines().for_each(|line| page.verbatim(0, line));
    }
}

/// The object as it would be after the change.
fn dry_run(api: &Api, change: &Change, at: &ObjectRef, live: Option<&Object>) -> Result<Option<Object>> {
    fn edit<K>(api: &Api, at: &ObjectRef, change: impl Fn(&mut K)) -> Result<Option<Object>>
    where
        K: Clone + Serialize + Typed,
    {
        Ok(objects::edit(api, at, change)?.as_ref().map(Lossless::erase))
    }
    match change {
        Change::SetFile(change) => edit(api, at, |map| change.apply_to(map)),
        Change::Apply(object) | Change::Save(object) => Ok(Some(api.apply(at, object)?)),
        Change::ApplyDaemonSet(wanted) => {
            let mut applied = api.apply(at, &**wanted)?;
            applied.edit(|it| daemon_set::copy_placement(&(**wanted).clone().into(), it));
            Ok(Some(applied.erase()))
        }
        Change::CreateIfAbsent(_) if live.is_some() => Ok(live.cloned()),
        Change::CreateIfAbsent(object) => Ok(Some(api.create(at, object)?)),
        Change::Delete(_) => Ok(None),
        Change::DisableKubeadmProxy => edit(api, at, kubeadm::disable_proxy),
        Change::RestoreKubeadm { before, after } => edit(api, at, |map| kubeadm::restore(map, before, after)),
        Change::Annotate(annotation) => edit(api, at, |namespace| annotation.add_to(namespace)),
    }
}
