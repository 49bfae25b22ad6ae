//! Writes to objects that others also write.

use k8s_openapi::api::core::v1::ConfigMap;
use model::{Api, Component, Lossless, Object, ObjectRef, Query, Source, Typed};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// A controller's status updates make conflicts common, so an edit is tried this often.
const EDIT_ATTEMPTS: usize = 20;

/// The parts that every kind of object has.
#[derive(Serialize, Deserialize)]
pub struct Common {
    pub metadata: kube::core::ObjectMeta,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<serde_json::Value>,
}

/// The object without its status and the metadata that the server sets, so that it can be created again.
pub fn without_server_fields<K: Typed>(mut object: Lossless<K>) -> Lossless<K> {
    object.edit_as(|Common { metadata, status }| {
        (metadata.uid, metadata.resource_version, metadata.self_link) = (None, None, None);
        (metadata.generation, metadata.creation_timestamp, *status) = (None, None, None);
        metadata
            .annotations
            .iter_mut()
            .for_each(|it| drop(it.remove("deprecated.daemonset.template.generation")));
        metadata.annotations.take_if(|it| it.is_empty());
    });
    object
}

/// Changes a live object without losing its unknown fields or anyone else's change. Returns the changed object,
/// or `None` if it does not exist.
pub fn edit<K>(api: &Api, at: &ObjectRef, change: impl Fn(&mut K)) -> Result<Option<Lossless<K>>>
where
    K: Clone + Serialize + Typed,
{
    for _ in 0..EDIT_ATTEMPTS {
        let Some(live) = api.get::<Lossless<K>>(at)? else { return Ok(None) };
        let mut changed = live.clone();
        changed.edit(&change);
        match if changed == live { Ok(changed) } else { api.replace(at, &changed) } {
            Err(error) if error.code() == Some(409) => {}
            outcome => return Ok(Some(outcome?)),
        }
    }
    Err(Error::stopped(format_args!("something keeps changing {at}; stop it, and run this again")))
}

/// Creates an object, unless one of its name exists.
pub fn create_if_absent(api: &Api, object: &Object) -> Result<(), model::Error> {
    match api.create(object, object) {
        Err(error) if error.code() != Some(409) => Err(error),
        _ => Ok(()),
    }
}

/// Looks an object up as [`model::Source::require`] does.
pub fn find<'a>(
    objects: impl IntoIterator<Item = &'a Object>,
    reference: &ObjectRef,
) -> Result<Object, model::Error> {
    let found = objects.into_iter().find(|it| ***it == *reference);
    found.cloned().ok_or_else(|| model::Error::NotInCluster(reference.to_string()))
}

/// The ConfigMaps that hold the files of one of the daemon's revisions.
pub fn config_maps(source: &Source, component: Component, namespace: &str) -> Result<Vec<ObjectRef>> {
    let query = Query::<ConfigMap>::within(namespace).labelled(component.labels()).read_as();
    Ok(source.filter_map(&query, |map: ObjectRef| {
        manifests::is_config_map_name(component, map.name()).then_some(map)
    })?)
}
