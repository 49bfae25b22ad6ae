//! Typed access to an object without losing the fields that the type does not know.

use std::ops::Deref;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

use crate::{ObjectRef, Typed};

/// A `K` together with the JSON that it was read from, which is what gets written again.
///
/// A cluster may be newer than our types. Writing a plain `K` back would delete the fields added since.
#[derive(Clone, Debug)]
pub struct Lossless<K> {
    typed: K,
    json: Value,
}

/// An object of any kind.
pub type Object = Lossless<ObjectRef>;

impl<K> Lossless<K> {
    /// The whole object.
    pub fn json(&self) -> &Value {
        &self.json
    }

    /// The same object as another type, if it has that shape.
    pub fn cast<T: Typed>(&self) -> Option<T> {
        T::from_json(self.json.clone()).ok()
    }

    /// Like [`Self::edit`], through another type that describes part of the object. Does nothing if it does not fit.
    pub fn edit_as<T: Serialize + Typed>(&mut self, change: impl FnOnce(&mut T))
    where
        K: Typed,
    {
        let Some(mut view) = self.cast::<Lossless<T>>() else { return };
        view.edit(change);
        if let Some(changed) = view.cast() {
            *self = changed;
        }
    }

    /// The same object as an [`Object`].
    pub fn erase(&self) -> Object {
        Object::from_json(self.json.clone())
    }
}

impl Object {
    /// Wraps an object's JSON.
    pub fn from_json(json: Value) -> Self {
        Self { typed: ObjectRef::deserialize(&json).unwrap_or_default(), json }
    }
}

impl<K: Default + Serialize> Default for Lossless<K> {
    fn default() -> Self {
        K::default().into()
    }
}

impl<K: Serialize> Lossless<K> {
    /// Changes the object through its type. Fields that `change` leaves alone stay, known or not.
    pub fn edit<R>(&mut self, change: impl FnOnce(&mut K) -> R) -> R {
        let before = serde_json::json!(self.typed);
        let outcome = change(&mut self.typed);
        apply_change(&mut self.json, &before, &serde_json::json!(self.typed));
        outcome
    }
}

/// Makes in `whole` the change that turned `before` into `after`. Those two lack the unknown fields of `whole`.
fn apply_change(whole: &mut Value, before: &Value, after: &Value) {
    match (whole, before, after) {
        _ if before == after => {}
        (Value::Object(whole), Value::Object(before), Value::Object(after)) => {
            for (key, old) in before.iter().filter(|(key, _)| !after.contains_key(*key)) {
                let Some(field) = whole.get_mut(key) else { continue };
                // A removed mapping stays for as long as it holds unknown fields.
                apply_change(field, old, &Map::new().into());
                if field.as_object().is_none_or(Map::is_empty) {
                    whole.shift_remove(key);
                }
            }
            for (key, new) in after.iter().filter(|(key, new)| before.get(*key) != Some(new)) {
                let old = before.get(key).unwrap_or(&Value::Null);
                apply_change(whole.entry(key).or_insert(Value::Null), old, new);
            }
        }
        (Value::Array(whole), Value::Array(before), Value::Array(after)) if whole.len() == before.len() => {
            let item = |(index, new): (usize, &Value)| {
                // An unchanged item may have moved. A changed one is known by its position, if the length is the same.
                let unchanged =
                    (index..before.len()).chain(0..index.min(before.len())).find(|it| before[*it] == *new);
                let Some(origin) = unchanged.or((before.len() == after.len()).then_some(index)) else {
                    return new.clone();
                };
                let mut item = whole[origin].clone();
                apply_change(&mut item, &before[origin], new);
                item
            };
            *whole = after.iter().enumerate().map(item).collect();
        }
        (whole, ..) => whole.clone_from(after),
    }
}

impl<K: Serialize> From<K> for Lossless<K> {
    fn from(typed: K) -> Self {
        Self { json: serde_json::json!(typed), typed }
    }
}

impl<K> Deref for Lossless<K> {
    type Target = K;

    fn deref(&self) -> &K {
        &self.typed
    }
}

impl<K> PartialEq for Lossless<K> {
    fn eq(&self, other: &Self) -> bool {
        self.json == other.json
    }
}

impl<K> Serialize for Lossless<K> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.json.serialize(serializer)
    }
}

impl<'de, K: Typed> Deserialize<'de> for Lossless<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Value::deserialize(deserializer)?;
        Ok(Self { typed: K::from_json(json.clone()).map_err(D::Error::custom)?, json })
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{Container, PodSpec};
    use serde_json::json;

    use super::*;

    fn edited(spec: Value, change: impl FnOnce(&mut PodSpec)) -> Value {
        let mut spec: Lossless<PodSpec> = serde_json::from_value(spec).unwrap();
        spec.edit(change);
        json!(spec)
    }

    #[test]
    fn an_edit_keeps_unknown_fields_beside_the_changed_one() {
        let spec = json!({"future": 1, "containers": [{"name": "a", "image": "old", "future": 2}]});
        assert_eq!(
            edited(spec, |spec| spec.containers[0].image = Some("new".into())),
            json!({"future": 1, "containers": [{"name": "a", "image": "new", "future": 2}]})
        );
    }

    #[test]
    fn unknown_fields_stay_with_their_item_when_another_is_removed_or_added() {
        let spec = json!({"containers": [{"name": "a", "future": 1}, {"name": "b", "future": 2}]});
        assert_eq!(
            edited(spec.clone(), |spec| drop(spec.containers.remove(0))),
            json!({"containers": [{"name": "b", "future": 2}]})
        );
        let added = Container { name: "c".into(), ..Container::default() };
        assert_eq!(
            edited(spec, |spec| spec.containers.insert(0, added)),
            json!({"containers": [{"name": "c"}, {"name": "a", "future": 1}, {"name": "b", "future": 2}]})
        );
    }

    #[test]
    fn a_removed_mapping_goes_unless_it_holds_unknown_fields() {
        let without_affinity = |affinity| edited(json!({"affinity": affinity}), |spec| spec.affinity = None);
        assert_eq!(without_affinity(json!({"nodeAffinity": {}})), json!({}));
        assert_eq!(
            without_affinity(json!({"nodeAffinity": {}, "future": 1})),
            json!({"affinity": {"future": 1}})
        );
    }

    #[test]
    fn an_edit_does_not_add_the_defaults_of_required_fields() {
        assert_eq!(edited(json!({}), |spec| spec.host_network = Some(true)), json!({"hostNetwork": true}));
    }
}
