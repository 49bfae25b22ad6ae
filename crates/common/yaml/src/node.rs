//! The tree that a document is read into.

use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use crate::tree::Lines;
use crate::{Error, FieldError, MAX_BYTES};

/// A value and the line where it starts. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Node {
    pub(crate) line: usize,
    /// A `|` block, whose lines are lines of the file.
    pub(crate) is_literal_block: bool,
    /// In quotes or a block, so that it is no merge key.
    pub(crate) is_quoted: bool,
    pub(crate) value: Arc<Value>,
}

/// What a [`Node`] holds. Its `Debug` output shows only the type, since a value may be a secret.
pub enum Value {
    /// `null`, `~` or nothing at all.
    Null,
    /// `true` or `false`, and YAML 1.1's `yes`, `no`, `on` and `off`.
    Bool(bool),
    /// A whole number, however it was written.
    Integer(i64),
    /// Any other number.
    Float(f64),
    /// Text.
    String(String),
    /// A list.
    Sequence(Vec<Node>),
    /// Keys with values.
    Mapping(Mapping),
}

/// Keys with values, after merge keys have been applied.
#[derive(Debug, Default)]
pub struct Mapping {
    /// One entry for each key, holding the last value given.
    pub entries: Vec<Entry>,
    /// The keys that were written more than once.
    pub duplicates: Vec<Duplicate>,
}

/// A key and its value.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The key, as text.
    pub key: String,
    /// The line of the key.
    pub line: usize,
    /// The value.
    pub value: Node,
}

/// A key whose earlier value was dropped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Duplicate {
    /// The key.
    pub key: String,
    /// Where the dropped value was.
    pub dropped_line: usize,
    /// Where the key came again.
    pub line: usize,
}

impl Node {
    pub(crate) fn new(line: usize, value: Value) -> Self {
        Self { line, is_literal_block: false, is_quoted: false, value: Arc::new(value) }
    }

    /// The line where the value starts, counted from 1.
    pub fn line(&self) -> usize {
        self.line
    }

    /// The value.
    pub fn value(&self) -> &Value {
        &self.value
    }

    /// Whether the value is null.
    pub fn is_null(&self) -> bool {
        matches!(self.value(), Value::Null)
    }

    /// The text, if this is a string.
    pub fn as_str(&self) -> Option<&str> {
        match self.value() {
            Value::String(text) => Some(text),
            _ => None,
        }
    }

    /// The items of a sequence; empty for anything else.
    pub fn items(&self) -> &[Node] {
        match self.value() {
            Value::Sequence(items) => items,
            _ => &[],
        }
    }

    /// The entries of a mapping, null values included; empty for anything else.
    pub fn entries(&self) -> &[Entry] {
        match self.value() {
            Value::Mapping(mapping) => &mapping.entries,
            _ => &[],
        }
    }

    /// The keys that this mapping repeats; empty for anything else.
    pub fn duplicates(&self) -> &[Duplicate] {
        match self.value() {
            Value::Mapping(mapping) => &mapping.duplicates,
            _ => &[],
        }
    }

    /// The last value of `key` in a mapping. A null value counts as an absent key.
    pub fn get(&self, key: &str) -> Option<&Node> {
        let entry = self.entries().iter().find(|entry| entry.key == key)?;
        Some(&entry.value).filter(|value| !value.is_null())
    }

    /// Converts the tree into `T`. A null value counts as an absent key.
    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T, FieldError> {
        crate::deserialize::from_node(self)
    }

    /// Parses a string that holds a file, as a ConfigMap's values do. Anything else holds no documents.
    /// Line numbers go on referring to the outer file, which errors call `name`.
    pub fn parse_embedded(&self, name: &str) -> Result<Vec<Node>, Error> {
        let text = self.as_str().unwrap_or_default();
        if self.is_literal_block {
            // A block's line is that of its first text.
            crate::parse_at(text.trim_start_matches('\n').as_bytes(), name, Lines::From(self.line), MAX_BYTES)
        } else {
            crate::parse_at(text.as_bytes(), name, Lines::AllAt(self.line), MAX_BYTES)
        }
    }
}

impl Value {
    /// The type in words, such as "a list".
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "a boolean",
            Self::Integer(_) | Self::Float(_) => "a number",
            Self::String(_) => "a string",
            Self::Sequence(_) => "a list",
            Self::Mapping(_) => "a mapping",
        }
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.type_name())
    }
}
