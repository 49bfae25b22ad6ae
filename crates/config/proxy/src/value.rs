//! The types of fields: how each is read from a file and from a flag, and how it is written.

use std::collections::BTreeMap;

use duration::GoDuration;
use logging::Module;
use serde_json::{Value as Json, json};
use yaml::tree::{Node, Value};

/// An absent list is written as `null`, and an empty one as `[]`.
pub(crate) type List = Option<Vec<String>>;
pub(crate) type Gates = BTreeMap<String, bool>;

/// A type that a field can have.
pub(crate) trait FieldType: PartialEq + Sized {
    /// What stands for the value in `--help`. Empty for a boolean flag, which needs no value.
    const PLACEHOLDER: &str;
    /// Completes the sentence "The field must be ...".
    const EXPECTATION: &str;
    fn from_node(node: &Node) -> Option<Self>;
    fn from_flag(text: &str) -> Option<Self>;
    fn json(&self) -> Json;
    /// Takes the value of one use of a flag. Collections grow with each use; other values are replaced.
    fn apply(&mut self, value: Self) {
        *self = value;
    }
}

/// A field of any [`FieldType`]. The `read` methods return whether the value was of that type.
pub(crate) trait FieldValue {
    fn placeholder(&self) -> &'static str;
    fn expectation(&self) -> &'static str;
    fn read_node(&mut self, node: &Node) -> bool;
    fn read_flag(&mut self, text: &str) -> bool;
    fn to_json(&self) -> Json;
    /// Whether the value is a number or duration of zero.
    fn is_zero(&self) -> bool;
}

impl<T: FieldType> FieldValue for T {
    fn placeholder(&self) -> &'static str {
        T::PLACEHOLDER
    }

    fn expectation(&self) -> &'static str {
        T::EXPECTATION
    }

    fn read_node(&mut self, node: &Node) -> bool {
        T::from_node(node).map(|value| *self = value).is_some()
    }

    fn read_flag(&mut self, text: &str) -> bool {
        T::from_flag(text).map(|value| self.apply(value)).is_some()
    }

    fn to_json(&self) -> Json {
        self.json()
    }

    fn is_zero(&self) -> bool {
        T::from_node(&Node { line: 0, value: Value::Integer(0) }).as_ref() == Some(self)
    }
}

/// Implements [`FieldType`] for a type that serde reads and writes as kube-proxy does.
macro_rules! serde_field_type {
    ($type:ty, $placeholder:literal, $expectation:literal, $($methods:item)*) => {
        impl FieldType for $type {
            const PLACEHOLDER: &str = $placeholder;
            const EXPECTATION: &str = $expectation;

            fn from_node(node: &Node) -> Option<Self> {
                node.deserialize().ok()
            }

            fn json(&self) -> Json {
                json!(self)
            }

            $($methods)*
        }
    };
}

serde_field_type! {
    bool, "", "true or false",

    fn from_flag(text: &str) -> Option<Self> {
        match text {
            "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
            "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
            _ => None,
        }
    }
}

serde_field_type! {
    i32, "N", "a whole number that fits in 32 bits",

    /// As Go reads an integer: with a sign, underscores, and `0x`, `0o`, `0b` or `0` for a base.
    fn from_flag(text: &str) -> Option<Self> {
        let text = text.replace('_', "").to_ascii_lowercase();
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(&text);
        let bases = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8), ("", 10)];
        let (digits, radix) = bases.into_iter().find_map(|(prefix, radix)| {
            unsigned.strip_prefix(prefix).filter(|digits| !digits.is_empty()).zip(Some(radix))
        })?;
        let magnitude = i64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with(['+', '-']))?;
        (if text.starts_with('-') { -magnitude } else { magnitude }).try_into().ok()
    }
}

serde_field_type! {
    String, "TEXT", "a string",

    fn from_flag(text: &str) -> Option<Self> {
        Some(text.to_owned())
    }
}

serde_field_type! {
    List, "LIST", "a list of strings, such as [198.51.100.0/24]",

    /// Go reads the value as a line of CSV, so an item may be in quotes.
    fn from_flag(text: &str) -> Option<Self> {
        let items = text.split(',').filter(|_| !text.is_empty());
        Some(Some(items.map(|item| item.trim_matches('"').to_owned()).collect()))
    }

    fn apply(&mut self, items: Self) {
        self.get_or_insert_default().extend(items.into_iter().flatten());
    }
}

/// A log level, which kube-proxy limits to the range of an `i32`.
impl FieldType for u32 {
    const PLACEHOLDER: &str = "LEVEL";
    const EXPECTATION: &str = "a whole number from 0 up";

    fn from_node(node: &Node) -> Option<Self> {
        i32::from_node(node)?.try_into().ok()
    }

    fn from_flag(text: &str) -> Option<Self> {
        text.parse::<i32>().ok()?.try_into().ok()
    }

    fn json(&self) -> Json {
        json!(self)
    }
}

impl FieldType for f32 {
    const PLACEHOLDER: &str = "N";
    const EXPECTATION: &str = "a number";

    fn from_node(node: &Node) -> Option<Self> {
        node.deserialize().ok().filter(|float: &f32| float.is_finite())
    }

    fn from_flag(text: &str) -> Option<Self> {
        text.parse().ok().filter(|float: &f32| float.is_finite())
    }

    /// Converts through text, so that 5 does not become 5.0, nor 1.1 become 1.100000023.
    fn json(&self) -> Json {
        self.to_string().parse().unwrap_or_default()
    }
}

impl FieldType for GoDuration {
    const PLACEHOLDER: &str = "DURATION";
    const EXPECTATION: &str = "a duration with a unit, such as 30s or 1h30m";

    fn from_node(node: &Node) -> Option<Self> {
        if i32::from_node(node) == Some(0) { Some(Self::ZERO) } else { Self::parse(node.as_str()?) }
    }

    fn from_flag(text: &str) -> Option<Self> {
        Self::parse(text)
    }

    fn json(&self) -> Json {
        json!(self.to_string())
    }
}

/// A duration that a file may also give as a count of nanoseconds.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Nanoseconds(pub(crate) GoDuration);

impl FieldType for Nanoseconds {
    const PLACEHOLDER: &str = GoDuration::PLACEHOLDER;
    const EXPECTATION: &str = GoDuration::EXPECTATION;

    fn from_node(node: &Node) -> Option<Self> {
        node.deserialize().map(GoDuration).ok().or_else(|| GoDuration::from_node(node)).map(Self)
    }

    fn from_flag(text: &str) -> Option<Self> {
        GoDuration::parse(text).map(Self)
    }

    fn json(&self) -> Json {
        self.0.json()
    }
}

/// A size in bytes. No such field has an effect in nodegate, so the size is checked and kept as written.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Quantity(pub(crate) String);

impl FieldType for Quantity {
    const PLACEHOLDER: &str = "SIZE";
    const EXPECTATION: &str = "a size, such as 512 or 64Ki";

    fn from_node(node: &Node) -> Option<Self> {
        if let Value::Integer(bytes) = node.value {
            Some(Self(bytes.to_string()))
        } else {
            Self::from_flag(node.as_str()?)
        }
    }

    fn from_flag(text: &str) -> Option<Self> {
        let suffixes = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei", "m", "k", "M", "G", "T", "P", "E"];
        let number = suffixes.iter().find_map(|suffix| text.strip_suffix(suffix)).unwrap_or(text);
        f32::from_flag(number).map(|_| Self(text.to_owned()))
    }

    fn json(&self) -> Json {
        json!(self.0)
    }
}

impl FieldType for Gates {
    const PLACEHOLDER: &str = "NAME=BOOL,...";
    const EXPECTATION: &str = "gate names, each set to true or false";

    fn from_node(node: &Node) -> Option<Self> {
        // Up to Kubernetes 1.9 the field was a string, spelled like the flag.
        let Value::Mapping(entries, _) = &node.value else { return Self::from_flag(node.as_str()?) };
        let is_enabled = |node: &Node| Some(!node.is_null() && bool::from_node(node)?);
        entries.iter().map(|entry| Some((entry.key.clone(), is_enabled(&entry.value)?))).collect()
    }

    fn from_flag(text: &str) -> Option<Self> {
        pairs(text).collect()
    }

    fn json(&self) -> Json {
        if self.is_empty() { Json::Null } else { json!(self) }
    }

    fn apply(&mut self, gates: Self) {
        self.extend(gates);
    }
}

impl FieldType for Vec<Module> {
    const PLACEHOLDER: &str = "PATTERN=LEVEL,...";
    const EXPECTATION: &str = "a list of filePattern and verbosity pairs";

    fn from_node(node: &Node) -> Option<Self> {
        let Value::Sequence(items) = &node.value else { return None };
        let module = |item: &Node| {
            let verbosity = item.get("verbosity").map_or(Some(0), u32::from_node)?;
            Some(Module { pattern: String::from_node(item.get("filePattern")?)?, verbosity })
        };
        items.iter().map(module).collect()
    }

    fn from_flag(text: &str) -> Option<Self> {
        pairs(text).map(|pair| pair.map(|(pattern, verbosity)| Module { pattern, verbosity })).collect()
    }

    fn json(&self) -> Json {
        let item = |module: &Module| json!({"filePattern": module.pattern, "verbosity": module.verbosity});
        if self.is_empty() { Json::Null } else { self.iter().map(item).collect() }
    }

    fn apply(&mut self, modules: Self) {
        self.extend(modules);
    }
}

/// The items of `a=1,b=2`, with `None` for a malformed one.
fn pairs<T: FieldType>(text: &str) -> impl Iterator<Item = Option<(String, T)>> {
    text.split(',').filter(|item| !item.is_empty()).map(|item| {
        let (name, value) = item.split_once('=')?;
        Some((name.trim().to_owned(), T::from_flag(value.trim())?))
    })
}
