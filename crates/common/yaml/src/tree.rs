//! A document with the line of each key and value, for messages that point into the file.

use std::fmt;

/// A value and its line.
#[derive(Clone, Debug)]
pub struct Node {
    /// The line where the value starts, counted from 1. It is 0 in a tree that was made from JSON.
    pub line: usize,
    /// The value.
    pub value: Value,
}

/// What a [`Node`] holds. Its `Debug` output shows only the type, since a value may be a secret.
#[derive(Clone)]
pub enum Value {
    /// `null`, `~` or nothing at all.
    Null,
    /// `true` or `false`, and YAML 1.1's `yes`, `no`, `on` and `off`.
    Bool(bool),
    /// A whole number, however it was written.
    Integer(i64),
    /// Any other finite number.
    Float(f64),
    /// Text.
    String(String),
    /// A list.
    Sequence(Vec<Node>),
    /// One entry for each key, with the last value given for it. Merge keys have been applied.
    Mapping(Vec<Entry>, Vec<Duplicate>),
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

/// A key that one mapping has twice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Duplicate {
    /// The key.
    pub key: String,
    /// The line of the earlier key, whose value was dropped.
    pub dropped_line: usize,
    /// The line of the later key.
    pub line: usize,
}

impl Node {
    /// Whether the value is null.
    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    /// The text, if this is a string.
    pub fn as_str(&self) -> Option<&str> {
        if let Value::String(text) = &self.value { Some(text) } else { None }
    }

    /// The items of a sequence; empty for anything else.
    pub fn items(&self) -> &[Node] {
        if let Value::Sequence(items) = &self.value { items } else { &[] }
    }

    /// The entries of a mapping, null values included; empty for anything else.
    pub fn entries(&self) -> &[Entry] {
        if let Value::Mapping(entries, _) = &self.value { entries } else { &[] }
    }

    /// The keys that a mapping repeats; empty for anything else.
    pub fn duplicates(&self) -> &[Duplicate] {
        if let Value::Mapping(_, duplicates) = &self.value { duplicates } else { &[] }
    }

    /// The value of `key` in a mapping. A null value counts as an absent key.
    pub fn get(&self, key: &str) -> Option<&Node> {
        let entry = self.entries().iter().find(|entry| entry.key == key)?;
        Some(&entry.value).filter(|value| !value.is_null())
    }

    /// Sets the string at a path of keys, if the mapping that is to hold it exists.
    pub fn set(&mut self, path: &[&str], text: &str) {
        let (Value::Mapping(entries, _), [key, rest @ ..]) = (&mut self.value, path) else { return };
        if rest.is_empty() {
            let value = Self { line: self.line, value: Value::String(text.to_owned()) };
            entries.retain(|entry| entry.key != *key);
            entries.insert(0, Entry { key: (*key).to_owned(), line: self.line, value });
        } else if let Some(entry) = entries.iter_mut().find(|entry| entry.key == *key) {
            entry.value.set(rest, text);
        }
    }
}

impl From<serde_json::Value> for Node {
    fn from(json: serde_json::Value) -> Self {
        use serde_json::Value as Json;
        let entry = |(key, value): (String, Json)| Entry { key, line: 0, value: value.into() };
        let value = match json {
            Json::Null => Value::Null,
            Json::Bool(boolean) => Value::Bool(boolean),
            Json::Number(it) => {
                it.as_i64().map_or(Value::Float(it.as_f64().unwrap_or_default()), Value::Integer)
            }
            Json::String(text) => Value::String(text),
            Json::Array(items) => Value::Sequence(items.into_iter().map(Self::from).collect()),
            Json::Object(fields) => Value::Mapping(fields.into_iter().map(entry).collect(), Vec::new()),
        };
        Self { line: 0, value }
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
            Self::Mapping(..) => "a mapping",
        }
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.type_name())
    }
}
