//! What serde-saphyr parses, and the few ways in which Kubernetes reads it differently.

use std::collections::HashMap;
use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

use crate::error::{Cause, NO_BREAK_SPACE, TYPOGRAPHIC_QUOTES};
use crate::limits::MAX_NODES;
use crate::tree::{Duplicate, Entry, Node, Value};

/// A value of up to [`MAX_NODES`] keys and values. [`Source::resolve`](crate::Source::resolve) makes it a tree.
pub struct Parsed {
    line: usize,
    /// Where a scalar starts and ends in the text, in bytes.
    span: (usize, usize),
    content: Content,
}

enum Content {
    Scalar(Value),
    /// The children of a mapping alternate between key and value. `size` counts the nodes at every depth.
    Collection {
        is_mapping: bool,
        children: Vec<Parsed>,
        size: usize,
    },
}

impl<'de> Deserialize<'de> for Parsed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value: content, defined, .. } = Spanned::deserialize(deserializer)?;
        let [start, length] =
            [defined.span().byte_offset(), defined.span().byte_len()].map(|it| it.unwrap_or(0) as usize);
        Ok(Self { line: defined.line() as usize, span: (start, start + length), content })
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ContentVisitor)
    }
}

struct ContentVisitor;

impl<'de> Visitor<'de> for ContentVisitor {
    type Value = Content;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Content, E> {
        Ok(Content::Scalar(Value::Null))
    }

    fn visit_bool<E>(self, boolean: bool) -> Result<Content, E> {
        Ok(Content::Scalar(Value::Bool(boolean)))
    }

    fn visit_i64<E>(self, integer: i64) -> Result<Content, E> {
        Ok(Content::Scalar(Value::Integer(integer)))
    }

    fn visit_u64<E>(self, integer: u64) -> Result<Content, E> {
        Ok(Content::Scalar(integer.try_into().map_or(Value::Float(integer as f64), Value::Integer)))
    }

    /// Kubernetes converts YAML to JSON, where `5.0` and `1e3` become integers.
    fn visit_f64<E>(self, float: f64) -> Result<Content, E> {
        let is_whole = float.fract() == 0.0 && float.abs() < i64::MAX as f64;
        Ok(Content::Scalar(if is_whole { Value::Integer(float as i64) } else { Value::Float(float) }))
    }

    fn visit_str<E>(self, text: &str) -> Result<Content, E> {
        Ok(Content::Scalar(Value::String(text.to_owned())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Content, A::Error> {
        collect(false, |_| items.next_element())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Content, A::Error> {
        collect(
            true,
            |index| if index % 2 == 0 { entries.next_key() } else { entries.next_value().map(Some) },
        )
    }
}

/// Reads the children of a collection. `next` is given the index of the child to read.
fn collect<E: de::Error>(
    is_mapping: bool,
    mut next: impl FnMut(usize) -> Result<Option<Parsed>, E>,
) -> Result<Content, E> {
    let (mut children, mut size) = (Vec::new(), 1);
    while let Some(child) = next(children.len())? {
        size += if let Content::Collection { size, .. } = child.content { size } else { 1 };
        if size > MAX_NODES {
            // `Cause::from_library` recognises this kind of error.
            return Err(E::invalid_length(size, &"fewer values"));
        }
        children.push(child);
    }
    Ok(Content::Collection { is_mapping, children, size })
}

impl Parsed {
    /// `text` is what was parsed, and `in_file` converts a line of it to a line of the file.
    pub(crate) fn resolve(
        self,
        text: &str,
        in_file: &dyn Fn(usize) -> usize,
    ) -> Result<Node, (usize, Cause)> {
        let (line, spelling) = (in_file(self.line), self.spelling(text));
        let value = match self.content {
            // To Kubernetes these are text, and kubectl writes them without quotes: `yEs`, and a commit
            // hash such as `1234e567`, which is too large for a float.
            Content::Scalar(Value::Bool(_)) if has_mixed_case(spelling) => Value::String(spelling.to_owned()),
            Content::Scalar(Value::Float(float)) if !float.is_finite() => Value::String(spelling.to_owned()),
            Content::Scalar(value) => value,
            Content::Collection { is_mapping: true, children, .. } => mapping(children, text, in_file)?,
            Content::Collection { children, .. } => Value::Sequence(
                children.into_iter().map(|it| it.resolve(text, in_file)).collect::<Result<_, _>>()?,
            ),
        };
        Ok(Node { line, value })
    }

    /// A scalar as it was written, with its quotes.
    fn spelling<'a>(&self, text: &'a str) -> &'a str {
        text.get(self.span.0..self.span.1).unwrap_or_default()
    }
}

/// Whether a word is written in none of the ways `yes`, `Yes` and `YES`.
fn has_mixed_case(word: &str) -> bool {
    word.chars().skip(1).any(char::is_uppercase) && word.chars().any(char::is_lowercase)
}

fn mapping(
    children: Vec<Parsed>,
    text: &str,
    in_file: &dyn Fn(usize) -> usize,
) -> Result<Value, (usize, Cause)> {
    let (mut entries, mut duplicates) = (Vec::new(), Vec::new());
    let (mut positions, mut key_lines) = (HashMap::new(), HashMap::new());
    let mut set = |entry: Entry| match *positions.entry(entry.key.clone()).or_insert(entries.len()) {
        position if position < entries.len() => entries[position] = entry,
        _ => entries.push(entry),
    };
    let mut children = children.into_iter();
    while let Some((key, value)) = children.next().zip(children.next()) {
        let spelling = key.spelling(text);
        let (Node { line, value: key }, value) = (key.resolve(text, in_file)?, value.resolve(text, in_file)?);
        let key = key_text(key, spelling).map_err(|cause| (line, cause))?;
        if spelling == "<<" {
            // As in Kubernetes, a merge overrides the keys above it, and the first of its sources wins.
            let sources =
                if let Value::Sequence(items) = &value.value { items } else { std::slice::from_ref(&value) };
            if !sources.iter().all(|source| matches!(source.value, Value::Mapping(..))) {
                return Err((line, Cause::syntax("<< needs a mapping or a list of mappings")));
            }
            sources.iter().rev().flat_map(Node::entries).cloned().for_each(&mut set);
            continue;
        }
        if let Some(dropped_line) = key_lines.insert(key.clone(), line) {
            duplicates.push(Duplicate { key: key.clone(), dropped_line, line });
        }
        set(Entry { key, line, value });
    }
    Ok(Value::Mapping(entries, duplicates))
}

fn key_text(key: Value, spelling: &str) -> Result<String, Cause> {
    match key {
        // These are valid YAML, but the field that the user meant would be ignored in silence.
        Value::String(_) if spelling.starts_with(NO_BREAK_SPACE) => Err(Cause::NoBreakSpace),
        Value::String(_) if spelling.starts_with(TYPOGRAPHIC_QUOTES) => Err(Cause::TypographicQuotes),
        Value::String(text) => Ok(text),
        Value::Null => Ok("null".to_owned()),
        Value::Bool(boolean) => Ok(boolean.to_string()),
        Value::Integer(integer) => Ok(integer.to_string()),
        Value::Float(float) => Ok(float.to_string()),
        Value::Sequence(_) | Value::Mapping(..) => {
            Err(Cause::syntax("a key is not text; if this is a {{ template }}, render the file first"))
        }
    }
}
