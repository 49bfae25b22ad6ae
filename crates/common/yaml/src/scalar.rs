//! The types of scalars. Kubernetes reads YAML 1.1, where `on` is true and `010` is eight.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use granit_parser::{ScalarStyle, Tag};

use crate::{Cause, Value};

pub(crate) fn resolve(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Result<Value, Cause> {
    let standard_tag = tag.and_then(|tag| tag.suffix_in_namespace("tag:yaml.org,2002:"));
    Ok(match standard_tag.as_deref() {
        // Python's YAML library writes byte strings, such as a kubeconfig's certificates, this way.
        Some("binary") => Value::String(binary(text)?),
        Some("bool" | "float" | "int" | "null") => plain(text),
        _ if tag.is_none() && style == ScalarStyle::Plain => plain(text),
        _ => Value::String(text.to_owned()),
    })
}

fn binary(text: &str) -> Result<String, Cause> {
    let bytes = STANDARD.decode(text.split_whitespace().collect::<String>()).ok();
    bytes
        .and_then(|bytes| String::from_utf8(bytes).ok())
        .ok_or_else(|| Cause::syntax("a !!binary value is not text in base64; write it as a plain string"))
}

fn plain(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => {
            Value::Bool(true)
        }
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => {
            Value::Bool(false)
        }
        ".inf" | ".Inf" | ".INF" | "+.inf" | "+.Inf" | "+.INF" => Value::Float(f64::INFINITY),
        "-.inf" | "-.Inf" | "-.INF" => Value::Float(f64::NEG_INFINITY),
        ".nan" | ".NaN" | ".NAN" => Value::Float(f64::NAN),
        _ => number(text).unwrap_or_else(|| Value::String(text.to_owned())),
    }
}

fn number(text: &str) -> Option<Value> {
    if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
        return None;
    }
    if let Some(integer) = parse_integer(text) {
        return Some(Value::Integer(integer));
    }
    let float = text.replace('_', "").parse::<f64>().ok().filter(|float| float.is_finite())?;
    // Kubernetes goes through JSON, where 5.0 and 1e3 are written as integers.
    let is_whole = float.fract() == 0.0 && float.abs() < i64::MAX as f64;
    Some(if is_whole { Value::Integer(float as i64) } else { Value::Float(float) })
}

/// Parses an integer as Go writes one: with a sign, underscores, and `0x`, `0o`, `0b` or `0` for a base.
pub fn parse_integer(text: &str) -> Option<i64> {
    let text = text.replace('_', "");
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(&text);
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &unsigned[2..]),
        [b'0', b'o' | b'O', ..] => (8, &unsigned[2..]),
        [b'0', b'b' | b'B', ..] => (2, &unsigned[2..]),
        [b'0', _, ..] => (8, &unsigned[1..]),
        _ => (10, unsigned),
    };
    if digits.starts_with(['+', '-']) {
        return None;
    }
    let magnitude = i128::from_str_radix(digits, radix).ok()?;
    i64::try_from(if text.starts_with('-') { -magnitude } else { magnitude }).ok()
}
