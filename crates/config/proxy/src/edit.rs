//! Changes single fields of a configuration file, and leaves its other keys as they are.

use serde_json::{Map, Value};

use crate::Config;
use crate::fields::{Field, Fields};
use crate::flags::{Effect, Flag};

/// Why `FIELD=VALUE` cannot be applied.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum EditError {
    #[error("{path:?} is not a field of the configuration; {hint}")]
    UnknownField { path: String, hint: String },
    #[error(
        "{path} cannot have that value; write it as in a flag or in YAML, or leave it empty for the default"
    )]
    WrongValue { path: String },
    #[error(transparent)]
    Unreadable(#[from] yaml::Error),
}

/// A new value for the field at a path such as `conntrack.maxPerCore`.
#[derive(Clone, Debug, PartialEq)]
pub struct Edit {
    /// The keys that lead to the field, joined by dots.
    pub path: String,
    /// Null removes the field, so that its default applies.
    pub value: Value,
}

impl Edit {
    /// `value` is written as for a flag, or is a YAML list or mapping. If it is empty, the default applies.
    pub fn parse(path: &str, value: &str) -> Result<Self, EditError> {
        let wrong_value = || EditError::WrongValue { path: path.to_owned() };
        let is_gate = path.strip_prefix("featureGates.").is_some_and(|gate| !gate.contains('.'));
        let field = if is_gate { Field::FeatureGates } else { field_at(path)? };
        let value = match value.trim() {
            "" => Value::Null,
            text if is_gate => text.parse::<bool>().map_err(|_| wrong_value())?.into(),
            // An IPv6 address with a port starts with a bracket too.
            text if text.starts_with(['[', '{']) && text.ends_with([']', '}']) => {
                yaml::documents(text.as_bytes(), path)
                    .ok()
                    .and_then(|mut it| it.pop())
                    .ok_or_else(wrong_value)?
            }
            text => {
                let mut fields = Fields::default();
                let is_read = fields.get_mut(field).read_flag(text);
                is_read.then(|| fields.get(field).to_json()).ok_or_else(wrong_value)?
            }
        };
        Ok(Self { path: path.to_owned(), value })
    }

    /// The name of the flag that sets the same field, without its dashes.
    pub fn flag(&self) -> Option<&'static str> {
        let sets_it = |flag: &&Flag| {
            !matches!(flag.effect, Effect::Port(_))
                && flag.fields().iter().any(|field| field.path() == self.path)
        };
        Flag::listed().find(sets_it).map(|flag| flag.name)
    }

    /// `text`, a configuration on its own, after the edits. Comments are lost, unless nothing changes.
    pub fn apply_all(edits: &[Self], text: &str, name: &str) -> Result<String, EditError> {
        let before: Map<String, Value> = yaml::documents(text.as_bytes(), name)?.pop().unwrap_or_default();
        let mut after = before.clone();
        edits.iter().for_each(|edit| set(&mut after, &edit.path, &edit.value));
        Ok(if after == before { text.to_owned() } else { yaml::to_yaml(&after.into()) })
    }
}

impl Config {
    /// The edits that turn this configuration into `other`.
    pub fn edits_to(&self, other: &Self) -> Vec<Edit> {
        let edit =
            |&field: &Field| Edit { path: field.path().to_owned(), value: other.fields.get(field).to_json() };
        let changed = self.changed_fields(other);
        Field::ALL.iter().filter(|field| changed.contains(&field.path())).map(edit).collect()
    }
}

fn field_at(path: &str) -> Result<Field, EditError> {
    Field::ALL.iter().copied().find(|field| field.path() == path).ok_or_else(|| {
        let last_key = |path: &str| path.rsplit('.').next().unwrap_or_default().to_lowercase();
        let paths = || Field::ALL.iter().map(|field| field.path());
        let meant =
            crate::suggest::closest(path, paths()).or(paths().find(|it| last_key(it) == last_key(path)));
        let hint = match meant {
            Some(meant) => format!("did you mean {meant}?"),
            None => "`nodegate proxy --write-config-to /dev/stdout` lists them".to_owned(),
        };
        EditError::UnknownField { path: path.to_owned(), hint }
    })
}

fn set(mapping: &mut Map<String, Value>, path: &str, value: &Value) {
    match path.split_once('.') {
        None if value.is_null() => drop(mapping.shift_remove(path)),
        None => drop(mapping.insert(path.to_owned(), value.clone())),
        Some((key, rest)) => {
            let mut inner = mapping.get(key).and_then(Value::as_object).cloned().unwrap_or_default();
            set(&mut inner, rest, value);
            if !inner.is_empty() || mapping.contains_key(key) {
                mapping.insert(key.to_owned(), inner.into());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(text: &str, path: &str, value: &str) -> String {
        Edit::apply_all(&[Edit::parse(path, value).unwrap()], text, "file").unwrap()
    }

    #[test]
    fn a_nested_field_is_set_and_unknown_keys_stay() {
        assert_eq!(edited("future: 1\n", "conntrack.min", "7"), "future: 1\nconntrack:\n  min: 7\n");
    }

    #[test]
    fn a_list_may_be_written_as_in_a_flag_or_in_yaml() {
        let [flag, yaml] = ["primary,198.18.0.0/15", "[primary, 198.18.0.0/15]"]
            .map(|value| Edit::parse("nodePortAddresses", value).unwrap().value);
        assert_eq!([flag, yaml], [(); 2].map(|()| serde_json::json!(["primary", "198.18.0.0/15"])));
    }

    #[test]
    fn an_empty_value_removes_the_field() {
        assert_eq!(edited("a: 1\nmode: ipvs\n", "mode", ""), "a: 1\n");
    }

    #[test]
    fn a_value_that_is_set_already_keeps_the_comments() {
        assert_eq!(edited("mode: ipvs # ours\n", "mode", "ipvs"), "mode: ipvs # ours\n");
    }

    #[test]
    fn one_feature_gate_is_set_beside_the_others() {
        let text = edited("featureGates: {A: true}", "featureGates.B", "false");
        assert_eq!(text, "featureGates:\n  A: true\n  B: false\n");
    }

    #[test]
    fn a_misplaced_field_gets_a_suggestion() {
        let error = Edit::parse("maxPerCore", "1").unwrap_err().to_string();
        assert!(error.contains("did you mean conntrack.maxPerCore?"), "{error}");
    }

    #[test]
    fn a_value_of_the_wrong_type_is_refused() {
        assert!(matches!(Edit::parse("conntrack.min", "many"), Err(EditError::WrongValue { .. })));
    }

    #[test]
    fn a_field_knows_its_flag() {
        assert_eq!(Edit::parse("mode", "nftables").unwrap().flag(), Some("proxy-mode"));
    }
}
