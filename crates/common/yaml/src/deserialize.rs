//! Converts a tree to a serde type, with errors that give the line and the path but never the value.
//!
//! serde-saphyr cannot fill the type directly: it would read `123` as a string and refuse a null field,
//! and Kubernetes does the opposite of both.

use std::fmt;

use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, Deserializer, Expected, IntoDeserializer, Unexpected, Visitor};

use crate::tree::{Node, Value};

/// A value of the wrong type. Displays as `line 7: users[0].name: expected a string, found a list`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{}", .0.place(), .0.problem)]
pub struct FieldError(Box<Details>);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Details {
    /// The line of the innermost field. It is 0 for a tree that was not read from a file.
    line: usize,
    /// Such as `.users[0].name`. Each [`Field`] puts its own step in front as the error passes through it.
    path: String,
    problem: String,
    /// Whether a type's own `Deserialize` wrote `problem`, which may then quote the value.
    is_custom: bool,
}

impl Details {
    fn place(&self) -> String {
        let line = (self.line > 0).then(|| format!("line {}: ", self.line));
        let path = self.path.strip_prefix('.').unwrap_or(&self.path);
        format!("{}{path}{}", line.unwrap_or_default(), if path.is_empty() { "" } else { ": " })
    }
}

impl FieldError {
    fn expected(what: impl fmt::Display) -> Self {
        Self(Details { problem: format!("expected {what}"), ..Details::default() }.into())
    }
}

/// serde's default messages quote the value, so those are replaced.
impl de::Error for FieldError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self(Details { problem: message.to_string(), is_custom: true, ..Details::default() }.into())
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let expected = in_plain_words(expected);
        let (found, fix) = match found {
            Unexpected::Str(_) if expected == WHOLE_NUMBER || expected == "a boolean" => {
                return Self::expected(format_args!("{expected} without quotes, found a string"));
            }
            Unexpected::Str(_) => ("a string", ""),
            Unexpected::Bool(_) => ("a boolean", "; put it in quotes"),
            Unexpected::Signed(_) | Unexpected::Float(_) => ("a number", "; put it in quotes"),
            Unexpected::Seq => ("a list", ""),
            Unexpected::Map => ("a mapping", ""),
            _ => ("null", ""),
        };
        Self::expected(format_args!(
            "{expected}, found {found}{}",
            if expected == "a string" { fix } else { "" }
        ))
    }

    fn invalid_value(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let range =
            if matches!(found, Unexpected::Signed(_)) { ", found one that is out of range" } else { "" };
        Self::expected(in_plain_words(expected) + range)
    }

    fn unknown_variant(_: &str, expected: &'static [&'static str]) -> Self {
        Self::expected(format_args!("one of {}", expected.join(", ")))
    }
}

const WHOLE_NUMBER: &str = "a whole number";

/// Translates the names that serde, jiff and k8s-openapi give to their types.
fn in_plain_words(expected: &dyn Expected) -> String {
    match expected.to_string().as_str() {
        "i8" | "i16" | "i32" | "i64" | "u8" | "u16" | "u32" | "u64" | "usize" => WHOLE_NUMBER,
        "f32" | "f64" => "a number",
        "a map" => "a mapping",
        "a sequence" => "a list",
        "IntOrString" => "a whole number or a string",
        "Quantity" => "a quantity, such as 100m or 64Mi",
        "a timestamp string" => "a time, such as 2024-01-31T12:00:00Z",
        other => other,
    }
    .to_owned()
}

impl Node {
    /// Converts the tree into `T`. A null value counts as an absent key.
    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T, FieldError> {
        let root = Field::inner(self);
        root.locate(T::deserialize(root))
    }
}

/// A node, and how it is reached from its parent.
#[derive(Clone, Copy)]
struct Field<'a> {
    node: &'a Node,
    step: Option<Step<'a>>,
}

#[derive(Clone, Copy)]
enum Step<'a> {
    Key(&'a str),
    Index(usize),
}

impl<'a> Field<'a> {
    /// A field that adds nothing to the path: the root, or the content of an `Option` or a newtype.
    fn inner(node: &'a Node) -> Self {
        Self { node, step: None }
    }

    fn locate<T>(&self, result: Result<T, FieldError>) -> Result<T, FieldError> {
        result.map_err(|error| self.add_place(error))
    }

    #[cold]
    fn add_place(&self, FieldError(mut details): FieldError) -> FieldError {
        if details.line == 0 {
            details.line = self.node.line;
        }
        match self.step {
            Some(Step::Key(key)) => details.path.insert_str(0, &format!(".{}", key.escape_debug())),
            Some(Step::Index(index)) => details.path.insert_str(0, &format!("[{index}]")),
            None => {}
        }
        FieldError(details)
    }

    fn entries(&self) -> MapDeserializer<'a, impl Iterator<Item = (&'a str, Field<'a>)>, FieldError> {
        let present = self.node.entries().iter().filter(|entry| !entry.value.is_null());
        MapDeserializer::new(
            present.map(|it| (&*it.key, Field { node: &it.value, step: Some(Step::Key(&it.key)) })),
        )
    }

    fn items(&self) -> SeqDeserializer<impl Iterator<Item = Field<'a>>, FieldError> {
        let items = self.node.items().iter().enumerate();
        SeqDeserializer::new(items.map(|(index, node)| Field { node, step: Some(Step::Index(index)) }))
    }
}

impl<'de> IntoDeserializer<'de, FieldError> for Field<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Field<'de> {
    type Error = FieldError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, FieldError> {
        self.locate(match &self.node.value {
            Value::Null => visitor.visit_unit(),
            Value::Bool(boolean) => visitor.visit_bool(*boolean),
            Value::Integer(integer) => visitor.visit_i64(*integer),
            Value::Float(float) => visitor.visit_f64(*float),
            Value::String(text) => {
                let expected = in_plain_words(&visitor);
                let redact = |error: FieldError| {
                    if error.0.is_custom { FieldError::expected(expected) } else { error }
                };
                visitor.visit_borrowed_str(text).map_err(redact)
            }
            Value::Sequence(_) => self.items().deserialize_any(visitor),
            Value::Mapping(..) => self.entries().deserialize_any(visitor),
        })
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, FieldError> {
        self.locate(if self.node.is_null() {
            visitor.visit_none()
        } else {
            visitor.visit_some(Self::inner(self.node))
        })
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, FieldError> {
        self.locate(visitor.visit_newtype_struct(Self::inner(self.node)))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, FieldError> {
        // Given a list, serde would fill the fields from the items, by position.
        match &self.node.value {
            Value::Mapping(..) => self.deserialize_any(visitor),
            other => {
                self.locate(Err(FieldError::expected(format_args!("a mapping, found {}", other.type_name()))))
            }
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, FieldError> {
        self.locate(match &self.node.value {
            Value::String(name) => visitor.visit_enum(name.as_str().into_deserializer()),
            Value::Mapping(..) => visitor.visit_enum(MapAccessDeserializer::new(self.entries())),
            _ => Err(de::Error::unknown_variant("", variants)),
        })
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, FieldError> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf
        unit unit_struct seq tuple tuple_struct map identifier
    }
}
