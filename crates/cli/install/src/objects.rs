//! Where an object lives, and what of it its author wrote.

use ops::daemons::{Daemon, Source};
use ops::json::text;
use ops::{Api, segment};
use serde_json::Value;

use crate::{Error, Result};

/// A controller's status updates make conflicts common, so an edit is tried this often.
const EDIT_ATTEMPTS: usize = 20;

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub fn namespace(object: &Value) -> &str {
    text(&object["metadata"]["namespace"])
}

/// "DaemonSet kube-system/kube-proxy".
pub fn title(object: &Value) -> String {
    let slash = if namespace(object).is_empty() { "" } else { "/" };
    format!("{} {}{slash}{}", text(&object["kind"]), namespace(object), name(object))
}

/// The least that [`path`] and [`title`] need.
pub fn reference(api_version: &str, kind: &str, namespace: &str, name: &str) -> Value {
    serde_json::json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "namespace": namespace}})
}

pub fn reference_to(object: &Value) -> Value {
    reference(text(&object["apiVersion"]), text(&object["kind"]), namespace(object), name(object))
}

/// A reference to the ConfigMap that a path in the daemon's container comes from, and the key.
pub fn mounted_at(daemon: &Daemon<'_>, path: &str) -> Option<(Value, String)> {
    let Source::ConfigMap { name, key } = daemon.source(path)? else { return None };
    Some((reference("v1", "ConfigMap", daemon.namespace(), &name), key))
}

/// The plural of its kind, by a rule that holds for every kind used here.
pub fn resource(object: &Value) -> String {
    let kind = text(&object["kind"]).to_lowercase();
    kind.strip_suffix('y').map_or_else(|| format!("{kind}s"), |stem| format!("{stem}ies"))
}

pub fn collection(object: &Value) -> String {
    let version = text(&object["apiVersion"]);
    let root = if version.contains('/') { "apis" } else { "api" };
    match namespace(object) {
        "" => format!("/{root}/{version}/{}", resource(object)),
        namespace => format!("/{root}/{version}/namespaces/{}/{}", segment(namespace), resource(object)),
    }
}

pub fn path(object: &Value) -> String {
    format!("{}/{}", collection(object), segment(name(object)))
}

/// The object without what the server keeps about it.
pub fn authored(mut object: Value) -> Value {
    remove(&mut object, &["status"]);
    for field in ["uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"] {
        remove(&mut object, &["metadata", field]);
    }
    remove(&mut object, &["metadata", "annotations", "deprecated.daemonset.template.generation"]);
    remove(&mut object, &["spec", "template", "metadata", "creationTimestamp"]);
    object
}

/// Removes a field, and each mapping above it that this leaves empty.
pub fn remove(object: &mut Value, fields: &[&str]) {
    let (Some(entries), Some((first, rest))) = (object.as_object_mut(), fields.split_first()) else { return };
    let is_spent = |inner: &mut Value| {
        remove(inner, rest);
        rest.is_empty() || inner.as_object().is_some_and(serde_json::Map::is_empty)
    };
    if entries.get_mut(*first).is_some_and(is_spent) {
        entries.shift_remove(*first);
    }
}

/// Changes the live counterpart of `object`, if there is one, without losing anyone else's change.
pub fn edit(api: &Api, object: &Value, change: impl Fn(&mut Value)) -> Result<Option<Value>> {
    for _ in 0..EDIT_ATTEMPTS {
        let Some(live) = api.get(&path(object))? else { return Ok(None) };
        let mut changed = live.clone();
        change(&mut changed);
        match if changed == live { Ok(live) } else { api.replace(&path(object), &changed) } {
            Err(error) if error.code() == Some(409) => {}
            outcome => return Ok(Some(outcome?)),
        }
    }
    Err(Error::Stopped(format!("something keeps changing {}; stop it, and run this again", title(object))))
}

/// Creates an object, unless one of its name exists.
pub fn create_if_absent(api: &Api, object: &Value) -> Result<()> {
    match api.create(&collection(object), object) {
        Err(error) if error.code() != Some(409) => Err(error.into()),
        _ => Ok(()),
    }
}
