//! The types of fields: how each is read from a file and from a flag, and how it is written.

use duration::GoDuration;
use serde_json::{Value as Json, json};
use yaml::{Node, Value};

/// A value was not of the field's type.
pub(crate) struct Mismatch;

pub(crate) trait FieldValue {
    /// What stands for the value in `--help`. Empty for a flag that needs none.
    fn placeholder(&self) -> &'static str;
    /// Completes "must be ...".
    fn expectation(&self) -> &'static str;
    fn read_node(&mut self, node: &Node) -> Result<(), Mismatch>;
    /// Collections grow with each use of their flag; other values are replaced.
    fn read_flag(&mut self, text: &str) -> Result<(), Mismatch>;
    fn to_json(&self) -> Json;
    /// Whether it is a number or duration of zero.
    fn is_zero(&self) -> bool {
        false
    }
}

/// A value that is replaced as a whole.
pub(crate) trait Scalar: PartialEq + Sized {
    const PLACEHOLDER: &str;
    const EXPECTATION: &str;
    fn from_value(value: &Value) -> Option<Self>;
    fn from_flag(text: &str) -> Option<Self>;
    fn json(&self) -> Json;
}

impl<T: Scalar> FieldValue for T {
    fn placeholder(&self) -> &'static str {
        T::PLACEHOLDER
    }

    fn expectation(&self) -> &'static str {
        T::EXPECTATION
    }

    fn read_node(&mut self, node: &Node) -> Result<(), Mismatch> {
        T::from_value(node.value()).map(|value| *self = value).ok_or(Mismatch)
    }

    fn read_flag(&mut self, text: &str) -> Result<(), Mismatch> {
        T::from_flag(text).map(|value| *self = value).ok_or(Mismatch)
    }

    fn to_json(&self) -> Json {
        self.json()
    }

    fn is_zero(&self) -> bool {
        T::from_value(&Value::Integer(0)).as_ref() == Some(self)
    }
}

impl Scalar for bool {
    const PLACEHOLDER: &str = "";
    const EXPECTATION: &str = "true or false";

    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Bool(boolean) = value { Some(*boolean) } else { None }
    }

    fn from_flag(text: &str) -> Option<Self> {
        match text {
            "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
            "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
            _ => None,
        }
    }

    fn json(&self) -> Json {
        json!(self)
    }
}

impl Scalar for i32 {
    const PLACEHOLDER: &str = "N";
    const EXPECTATION: &str = "a whole number that fits in 32 bits";

    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Integer(integer) = value { (*integer).try_into().ok() } else { None }
    }

    fn from_flag(text: &str) -> Option<Self> {
        yaml::parse_integer(text)?.try_into().ok()
    }

    fn json(&self) -> Json {
        json!(self)
    }
}

/// A log level.
impl Scalar for u32 {
    const PLACEHOLDER: &str = "LEVEL";
    const EXPECTATION: &str = "a whole number from 0 up";

    fn from_value(value: &Value) -> Option<Self> {
        i32::from_value(value)?.try_into().ok()
    }

    fn from_flag(text: &str) -> Option<Self> {
        text.parse::<i32>().ok()?.try_into().ok()
    }

    fn json(&self) -> Json {
        json!(self)
    }
}

impl Scalar for f32 {
    const PLACEHOLDER: &str = "N";
    const EXPECTATION: &str = "a number";

    fn from_value(value: &Value) -> Option<Self> {
        match *value {
            Value::Integer(integer) => Some(integer as f32),
            Value::Float(float) => Some(float as f32).filter(|float| float.is_finite()),
            _ => None,
        }
    }

    fn from_flag(text: &str) -> Option<Self> {
        text.parse().ok().filter(|float: &f32| float.is_finite())
    }

    /// By way of text, so that 5 does not become 5.0, nor 1.1 become 1.100000023.
    fn json(&self) -> Json {
        self.to_string().parse().unwrap_or_default()
    }
}

impl Scalar for String {
    const PLACEHOLDER: &str = "TEXT";
    const EXPECTATION: &str = "a string";

    fn from_value(value: &Value) -> Option<Self> {
        if let Value::String(text) = value { Some(text.clone()) } else { None }
    }

    fn from_flag(text: &str) -> Option<Self> {
        Some(text.to_owned())
    }

    fn json(&self) -> Json {
        json!(self)
    }
}

impl Scalar for GoDuration {
    const PLACEHOLDER: &str = "DURATION";
    const EXPECTATION: &str = "a duration with a unit, such as 30s or 1h30m";

    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::String(text) => Self::parse(text),
            Value::Integer(0) => Some(Self::ZERO),
            _ => None,
        }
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

impl Scalar for Nanoseconds {
    const PLACEHOLDER: &str = GoDuration::PLACEHOLDER;
    const EXPECTATION: &str = GoDuration::EXPECTATION;

    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Integer(count) => Some(Self(GoDuration(*count))),
            _ => GoDuration::from_value(value).map(Self),
        }
    }

    fn from_flag(text: &str) -> Option<Self> {
        GoDuration::parse(text).map(Self)
    }

    fn json(&self) -> Json {
        self.0.json()
    }
}

/// A size in bytes. It has no effect here, so it is checked and kept as written.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Quantity(pub(crate) String);

impl Scalar for Quantity {
    const PLACEHOLDER: &str = "SIZE";
    const EXPECTATION: &str = "a size, such as 512 or 64Ki";

    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Integer(bytes) => Some(Self(bytes.to_string())),
            Value::String(text) => Self::from_flag(text),
            _ => None,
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
