//! Writes JSON values as YAML that every reader of YAML 1.1 or 1.2 takes for the same values.
//!
//! serde-saphyr's writer is not used because it puts IPv4 addresses in quotes, and `--write-config-to` must
//! give the same bytes as kube-proxy does.

use serde_json::Value;

/// Readers look no further than 1024 characters for the colon after a key.
const LONGEST_IMPLICIT_KEY: usize = 1000;

/// One document in kubectl's layout, with keys in their given order and a final newline.
///
/// ```
/// let object = serde_json::json!({"data": {"on": "a\nb\n"}, "ports": [80, "80"], "status": {}});
/// let yaml = "data:\n  \"on\": |\n    a\n    b\nports:\n- 80\n- \"80\"\nstatus: {}\n";
/// assert_eq!(yaml::to_yaml(&object), yaml);
/// ```
pub fn to_yaml(value: &Value) -> String {
    let mut output = String::new();
    match value {
        // A `|` block is indented relative to its parent, so a string that is the whole document cannot be one.
        Value::String(text) => output = one_line(text) + "\n",
        _ => write(&mut output, value, 0),
    }
    output
}

/// Continues the current line, and indents further ones by `indent`.
fn write(output: &mut String, value: &Value, indent: usize) {
    let margin = " ".repeat(indent);
    let margins = std::iter::once("").chain(std::iter::repeat(margin.as_str()));
    match value {
        Value::Object(entries) if !entries.is_empty() => {
            for ((key, value), start) in entries.iter().zip(margins) {
                match one_line(key) {
                    key if key.len() > LONGEST_IMPLICIT_KEY => {
                        output.extend([start, "? ", &key, "\n", &margin])
                    }
                    key => output.extend([start, &key]),
                }
                let (separator, indent) = match value {
                    Value::Object(inner) if !inner.is_empty() => (format!(":\n{margin}  "), indent + 2),
                    Value::Array(inner) if !inner.is_empty() => (format!(":\n{margin}"), indent),
                    _ => (": ".to_owned(), indent + 2),
                };
                output.push_str(&separator);
                write(output, value, indent);
            }
        }
        Value::Array(items) if !items.is_empty() => {
            for (item, start) in items.iter().zip(margins) {
                output.extend([start, "- "]);
                write(output, item, indent + 2);
            }
        }
        Value::String(text) if fits_a_block(text) => write_block(output, text, &margin),
        Value::String(text) => output.extend([&one_line(text), "\n"]),
        _ => output.extend([&value.to_string(), "\n"]),
    }
}

fn write_block(output: &mut String, text: &str, margin: &str) {
    output.push_str(match text.len() - text.trim_end_matches('\n').len() {
        0 => "|-\n",
        1 => "|\n",
        _ => "|+\n",
    });
    for line in text.lines() {
        output.extend([if line.is_empty() { "" } else { margin }, line, "\n"]);
    }
}

/// Whether text can be a `|` block, which has no escapes and takes its indentation from its first line.
fn fits_a_block(text: &str) -> bool {
    let is_literal = |c: char| match c {
        '\n' | '\t' => true,
        // Line breaks in YAML 1.1, and what readers refuse or drop.
        '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}' => false,
        _ => !c.is_control(),
    };
    text.contains('\n') && !text.starts_with(char::is_whitespace) && text.chars().all(is_literal)
}

fn one_line(text: &str) -> String {
    if needs_no_quotes(text) {
        return text.to_owned();
    }
    let escaped = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '\n' => "\\n".to_owned(),
        ' '..='~' => c.to_string(),
        _ if c.is_alphanumeric() => c.to_string(),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    format!("\"{}\"", text.chars().map(escaped).collect::<String>())
}

fn needs_no_quotes(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '/')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "/.,:-_".contains(c))
        && !text.ends_with(':')
        && !may_be_typed(text)
}

/// Whether some reader would take the text for null, a boolean, a date or a number, even one in base 60.
fn may_be_typed(text: &str) -> bool {
    let text = text.replace('_', "").to_ascii_lowercase();
    let is_numeric = text.starts_with(|c: char| c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_digit() || ":-.etz".contains(c))
        && text.matches('.').count() <= 1;
    is_numeric
        || ["0x", "0o", "0b"].iter().any(|base| text.starts_with(base))
        || ["null", "true", "false", "y", "yes", "n", "no", "on", "off"].contains(&text.as_str())
}
