//! Reading objects in which anything may be absent.

use std::collections::BTreeMap;

use serde_json::Value;

/// The string, or an empty one for anything else.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The items of a list, or none for anything else.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The entries of a mapping of strings, such as labels, or none for anything else.
pub fn strings(value: &Value) -> BTreeMap<String, String> {
    value.as_object().into_iter().flatten().map(|(key, it)| (key.clone(), text(it).to_owned())).collect()
}

/// An object's condition of this type, or null.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    items(&object["status"]["conditions"]).iter().find(|it| it["type"] == kind).unwrap_or(&Value::Null)
}

/// The first document of a YAML or JSON file. Errors quote none of it.
pub fn parse(content: &[u8], name: &str) -> Result<Value, String> {
    let documents = yaml::parse(content, name).map_err(|error| error.to_string())?;
    let first = documents.first().ok_or_else(|| format!("{name} is empty"))?;
    first.deserialize().map_err(|error| format!("{name}: {error}"))
}
