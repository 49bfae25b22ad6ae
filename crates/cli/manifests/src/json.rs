//! Tidies the JSON of objects.

use serde_json::{Value, json};

/// Drops the fields of `object` that are null or empty.
pub(crate) fn without_empty(mut object: Value) -> Value {
    if let Some(entries) = object.as_object_mut() {
        entries.retain(|_, value| ![Value::Null, json!([]), json!({})].contains(value));
    }
    object
}
