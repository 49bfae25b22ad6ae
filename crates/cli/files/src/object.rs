//! An object, kept as JSON text, which takes a tenth of the memory of a tree.

use std::fmt;
use std::sync::Arc;

use yaml::FieldError;
use yaml::tree::{Duplicate, Node, Value};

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
    /// Whether the input held the same object earlier, which this one replaced.
    pub is_repeated: bool,
    /// The keys that come twice in one of its mappings. The later value counts.
    pub duplicate_keys: Box<[Duplicate]>,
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
        let (mut lines, mut duplicate_keys) = (Vec::new(), Vec::new());
        for_each_node(&mut node, &mut |node| {
            lines.push(node.line as u32);
            if let Value::Mapping(entries, duplicates) = &mut node.value {
                duplicate_keys.append(duplicates);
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
            is_repeated: false,
            duplicate_keys: duplicate_keys.into(),
            // A tree has only string keys and finite numbers, so it always converts to JSON.
            json: node.deserialize::<serde_json::Value>().unwrap_or_default().to_string().as_str().into(),
            lines: lines.as_slice().into(),
        }
    }

    /// The object as compact JSON, without null fields and without `metadata.managedFields`.
    pub fn json(&self) -> &str {
        &self.json
    }

    /// The object as a tree, in which each value has the line that it has in the file.
    pub fn tree(&self) -> Node {
        let mut node = Node::from(serde_json::from_str::<serde_json::Value>(&self.json).unwrap_or_default());
        let mut lines = self.lines.iter();
        for_each_node(&mut node, &mut |node| {
            node.line = lines.next().map_or(self.place.line, |&it| it as usize)
        });
        if !self.namespace.is_empty() {
            node.set(&["metadata", "namespace"], &self.namespace);
        }
        node
    }

    /// Adds the file's name to an error in [`Self::tree`].
    pub fn error(&self, cause: FieldError) -> Error {
        Error::Field { name: self.place.file.to_string(), cause }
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
