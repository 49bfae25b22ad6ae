//! Builders of Kubernetes objects.

mod node;
mod service;
mod slice;

pub use node::NodeObject;
use serde_json::{Value, json};
pub use service::Service;
pub use slice::{Endpoint, EndpointSlice};

/// A Kubernetes object held as JSON. A plain [`Value`] is one too, for kinds that have no builder.
pub trait Object: Sized {
    /// Wraps what the API server returned.
    fn from_json(json: Value) -> Self;

    /// The whole object.
    fn json(&self) -> &Value;

    /// The object's `metadata.name`.
    fn name(&self) -> &str {
        self.json()["metadata"]["name"].as_str().expect("every object has a name")
    }

    /// Applies a JSON merge patch, for fields that the builder has no method for.
    #[must_use]
    fn with(self, patch: Value) -> Self {
        let mut json = self.json().clone();
        merge(&mut json, patch);
        Self::from_json(json)
    }

    /// Sets a label.
    #[must_use]
    fn label(self, key: &str, value: &str) -> Self {
        self.with(json!({"metadata": {"labels": {key: value}}}))
    }

    /// Sets the name.
    #[must_use]
    fn named(self, name: &str) -> Self {
        self.with(json!({"metadata": {"name": name}}))
    }

    /// Sets the namespace, which must exist.
    #[must_use]
    fn in_namespace(self, namespace: &str) -> Self {
        self.with(json!({"metadata": {"namespace": namespace}}))
    }
}

impl Object for Value {
    fn from_json(json: Value) -> Self {
        json
    }

    fn json(&self) -> &Value {
        self
    }
}

fn merge(target: &mut Value, patch: Value) {
    let Value::Object(fields) = patch else {
        *target = patch;
        return;
    };
    for (key, value) in fields {
        match target.as_object_mut() {
            Some(existing) if value.is_null() => drop(existing.remove(&key)),
            _ => merge(&mut target[key], value),
        }
    }
}

/// The items of a list that may be absent.
pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn strings(values: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    values.into_iter().map(|value| value.to_string()).collect()
}
