//! Writes YAML that kubectl reads back as the same values.

use serde::{Serialize, Serializer};
use serde_json::Value;
use serde_saphyr::DoubleQuoted;

/// One document in kubectl's layout, with keys in their given order and a final newline.
///
/// ```
/// let object = serde_json::json!({"data": {"on": "a\nb\n"}, "ports": [80, "80"], "status": {}});
/// let yaml = "data:\n  \"on\": |\n    a\n    b\nports:\n- 80\n- \"80\"\nstatus: {}\n";
/// assert_eq!(yaml::to_yaml(&object), yaml);
/// ```
pub fn to_yaml(value: &Value) -> String {
    // Long lines are not folded, so that a value can be searched for and a diff shows it whole.
    let options = serde_saphyr::ser_options! { folded_wrap_chars: usize::MAX };
    // JSON is YAML too, should the library ever refuse a value.
    serde_saphyr::to_string_with_options(&Quoting(value), options).unwrap_or_else(|_| format!("{value:#}\n"))
}

/// Quotes each string that starts with white space, since the library would write some as a `|` block,
/// whose indentation libyaml then misjudges.
struct Quoting<'a>(&'a Value);

impl Serialize for Quoting<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::String(text) if text.starts_with(char::is_whitespace) => {
                DoubleQuoted(text).serialize(serializer)
            }
            Value::Array(items) => serializer.collect_seq(items.iter().map(Quoting)),
            Value::Object(entries) => {
                serializer.collect_map(entries.iter().map(|(key, it)| (key, Quoting(it))))
            }
            other => other.serialize(serializer),
        }
    }
}
