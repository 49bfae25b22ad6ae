//! An object, kept as JSON text, which takes a tenth of the memory of a tree.

use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Serialize, Serializer};
use yaml::tree::{Node, Value};

use crate::error::Error;

/// A line of a file. Displays as `FILE:LINE`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// The file, as the user would name it.
    pub file: Arc<str>,
    /// The line, counted from 1.
    pub line: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// A Kubernetes object from a file. An absent string is empty.
#[derive(Clone)]
pub struct Object {
    /// Where the object starts.
    pub place: Place,
    /// `apiVersion`. An item of a typed list, such as a `PodList`, takes it from the list.
    pub api_version: String,
    /// `kind`. An item of a typed list takes it from the list.
    pub kind: String,
    /// `metadata.namespace`.
    pub namespace: String,
    /// `metadata.name`.
    pub name: String,
    json: Box<str>,
    /// The line of each value of `json` in the file, in the order of [`for_each_node`].
    lines: Box<[u32]>,
}

impl Object {
    pub(crate) fn new(mut node: Node, file: Arc<str>) -> Self {
        if let Value::Mapping(entries, _) = &mut node.value
            && let Some(metadata) = entries.iter_mut().find(|entry| entry.key == "metadata")
            && let Value::Mapping(entries, _) = &mut metadata.value.value
        {
            entries.retain(|entry| entry.key != "managedFields");
        }
        let mut lines = Vec::new();
        for_each_node(&mut node, &mut |node| {
            lines.push(node.line as u32);
            if let Value::Mapping(entries, _) = &mut node.value {
                entries.retain(|entry| !entry.value.is_null());
            }
        });
        let owned = |path: &[&str]| text_at(&node, path).to_owned();
        Self {
            place: Place { file, line: node.line },
            api_version: owned(&["apiVersion"]),
            kind: owned(&["kind"]),
            namespace: owned(&["metadata", "namespace"]),
            name: owned(&["metadata", "name"]),
            // A tree has only string keys and finite numbers, so writing it cannot fail.
            json: serde_json::to_string(&Json(&node)).unwrap_or_default().as_str().into(),
            lines: lines.as_slice().into(),
        }
    }

    /// The object as compact JSON, without null fields and without `metadata.managedFields`.
    pub fn json(&self) -> &str {
        &self.json
    }

    /// The object as a `T`. An error gives the line and the path of the field, and never its value.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        // serde_json is quick, but its errors quote the value. So a failure is repeated on a tree.
        serde_json::from_str(&self.json).or_else(|_| {
            self.tree()?
                .deserialize()
                .map_err(|cause| Error::Field { name: self.place.file.to_string(), cause })
        })
    }

    /// The object as a tree, in which each value has the line that it has in the file.
    fn tree(&self) -> Result<Node, Error> {
        let source = yaml::Source::new(self.json.as_bytes(), &self.place.file);
        let mut node = source.resolve(source.stream(std::marker::PhantomData)?)?;
        let mut lines = self.lines.iter();
        for_each_node(&mut node, &mut |node| {
            node.line = lines.next().map_or(self.place.line, |&it| it as usize)
        });
        Ok(node)
    }
}

/// Leaves out the content, which may be a Secret's.
impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{} at {}", self.kind, self.namespace, self.name, self.place)
    }
}

/// The string at a path of keys, or an empty one.
pub(crate) fn text_at<'a>(node: &'a Node, path: &[&str]) -> &'a str {
    path.iter().try_fold(node, |node, key| node.get(key)).and_then(Node::as_str).unwrap_or_default()
}

/// Visits each node before its children.
fn for_each_node(node: &mut Node, visit: &mut impl FnMut(&mut Node)) {
    visit(node);
    match &mut node.value {
        Value::Sequence(items) => items.iter_mut().for_each(|item| for_each_node(item, visit)),
        Value::Mapping(entries, _) => {
            entries.iter_mut().for_each(|entry| for_each_node(&mut entry.value, visit))
        }
        _ => {}
    }
}

struct Json<'a>(&'a Node);

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0.value {
            Value::Null => serializer.serialize_unit(),
            Value::Bool(boolean) => serializer.serialize_bool(*boolean),
            Value::Integer(integer) => serializer.serialize_i64(*integer),
            Value::Float(float) => serializer.serialize_f64(*float),
            Value::String(text) => serializer.serialize_str(text),
            Value::Sequence(items) => serializer.collect_seq(items.iter().map(Json)),
            Value::Mapping(entries, _) => {
                serializer.collect_map(entries.iter().map(|it| (&it.key, Json(&it.value))))
            }
        }
    }
}
