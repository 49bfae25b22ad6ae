//! From a tree to a serde type, with errors that give the place but never the value.

use std::fmt;

use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, Deserializer, Expected, IntoDeserializer, Unexpected, Visitor};

use crate::{Node, Value};

/// A value of the wrong shape. Displays as `line 7: users[0].name: expected a string, found a list`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldError {
    place: Option<(usize, String)>,
    problem: String,
}

impl FieldError {
    fn new(problem: String) -> Self {
        Self { place: None, problem }
    }
}

impl fmt::Display for FieldError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Some((line, path)) if path.is_empty() => write!(f, "line {line}: {}", self.problem),
            Some((line, path)) => write!(f, "line {line}: {path}: {}", self.problem),
            None => f.write_str(&self.problem),
        }
    }
}

impl std::error::Error for FieldError {}

/// serde's own wording quotes the value, so each message that would is replaced.
impl de::Error for FieldError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::new(message.to_string())
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Bool(_) => "a boolean",
            Unexpected::Signed(_) | Unexpected::Unsigned(_) | Unexpected::Float(_) => "a number",
            Unexpected::Str(_) | Unexpected::Char(_) => "a string",
            Unexpected::Seq => "a list",
            Unexpected::Map => "a mapping",
            Unexpected::Unit | Unexpected::Option => "null",
            _ => "something else",
        };
        let expected = in_plain_words(expected);
        let needs_quotes = expected == "a string" && matches!(found, "a boolean" | "a number");
        let mend = if needs_quotes { "; put it in quotes" } else { "" };
        Self::new(format!("expected {expected}, found {found}{mend}"))
    }

    fn invalid_value(_: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::new(format!("expected {}", in_plain_words(expected)))
    }

    fn unknown_variant(_: &str, expected: &'static [&'static str]) -> Self {
        Self::new(format!("expected one of {}", expected.join(", ")))
    }
}

fn in_plain_words(expected: &dyn Expected) -> String {
    match expected.to_string() {
        rust if rust.starts_with("struct ") || rust == "a map" => "a mapping".to_owned(),
        rust if rust == "a sequence" => "a list".to_owned(),
        other => other,
    }
}

pub(crate) fn from_node<T: DeserializeOwned>(node: &Node) -> Result<T, FieldError> {
    let root = Field { node, path: String::new() };
    root.locate(T::deserialize(root.clone()))
}

#[derive(Clone)]
struct Field<'a> {
    node: &'a Node,
    path: String,
}

impl<'a> Field<'a> {
    /// The innermost field that sees an error claims it.
    fn locate<T>(&self, result: Result<T, FieldError>) -> Result<T, FieldError> {
        result.map_err(|mut error| {
            error.place.get_or_insert_with(|| (self.node.line(), self.path.clone()));
            error
        })
    }

    fn entries(&self) -> MapDeserializer<'a, impl Iterator<Item = (&'a str, Field<'a>)>, FieldError> {
        let dot = if self.path.is_empty() { "" } else { "." };
        let present = self.node.entries().iter().filter(|entry| !entry.value.is_null());
        MapDeserializer::new(present.map(move |entry| {
            let path = format!("{}{dot}{}", self.path, entry.key.escape_debug());
            (entry.key.as_str(), Field { node: &entry.value, path })
        }))
    }

    fn items(&self) -> SeqDeserializer<impl Iterator<Item = Field<'a>>, FieldError> {
        let items = self.node.items().iter().enumerate();
        SeqDeserializer::new(
            items.map(|(index, node)| Field { node, path: format!("{}[{index}]", self.path) }),
        )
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
        self.locate(match self.node.value() {
            Value::Null => visitor.visit_unit(),
            Value::Bool(boolean) => visitor.visit_bool(*boolean),
            Value::Integer(integer) => visitor.visit_i64(*integer),
            Value::Float(float) => visitor.visit_f64(*float),
            Value::String(text) => visitor.visit_borrowed_str(text),
            Value::Sequence(_) => self.items().deserialize_any(visitor),
            Value::Mapping(_) => self.entries().deserialize_any(visitor),
        })
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, FieldError> {
        self.locate(if self.node.is_null() { visitor.visit_none() } else { visitor.visit_some(self.clone()) })
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, FieldError> {
        self.locate(visitor.visit_newtype_struct(self.clone()))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, FieldError> {
        match self.node.value() {
            // serde would fill the fields from the items, by position.
            Value::Sequence(_) => self.locate(Err(de::Error::invalid_type(Unexpected::Seq, &visitor))),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, FieldError> {
        self.locate(match self.node.value() {
            Value::String(name) => visitor.visit_enum(name.as_str().into_deserializer()),
            Value::Mapping(_) => visitor.visit_enum(MapAccessDeserializer::new(self.entries())),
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
