//! Formats one event as one line of klog text or JSON.

use std::error::Error;
use std::fmt::{self, Display, Write};

use jiff::Timestamp;
use tracing::field::{Field, Visit};
use tracing::{Event, Level};

use crate::settings::{DEBUG_FROM, Format, TRACE_FROM};

pub(crate) struct Line {
    time: Timestamp,
    process: u32,
    level: Level,
    file: &'static str,
    number: u32,
    message: String,
    /// Each value is a number, a Boolean or a quoted string, and so is valid in both formats.
    fields: Vec<(&'static str, String)>,
}

impl Line {
    pub(crate) fn of(event: &Event<'_>) -> Self {
        let metadata = event.metadata();
        let mut line = Self {
            time: Timestamp::now(),
            process: std::process::id(),
            level: *metadata.level(),
            file: metadata.file().unwrap_or_default(),
            number: metadata.line().unwrap_or_default(),
            message: String::new(),
            fields: Vec::new(),
        };
        event.record(&mut line);
        line
    }

    pub(crate) fn write(&self, format: Format, f: &mut impl Write) -> fmt::Result {
        match format {
            Format::Text => self.write_text(f),
            Format::Json => self.write_json(f),
        }
    }

    fn write_text(&self, f: &mut impl Write) -> fmt::Result {
        let severity = match self.level {
            Level::ERROR => 'E',
            Level::WARN => 'W',
            _ => 'I',
        };
        let time = self.time.strftime("%m%d %H:%M:%S%.6f");
        let file = self.file.rsplit('/').next().unwrap_or_default();
        write!(f, "{severity}{time} {:>7} {file}:{}] {}", self.process, self.number, Quoted(&self.message))?;
        self.fields.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))?;
        f.write_char('\n')
    }

    fn write_json(&self, f: &mut impl Write) -> fmt::Result {
        let micros = self.time.as_microsecond();
        write!(f, r#"{{"ts":{}.{:03}"#, micros / 1000, micros.unsigned_abs() % 1000)?;
        write!(f, r#","caller":{},"msg":{}"#, Quoted(&self.caller()), Quoted(&self.message))?;
        // Kubernetes marks an error by leaving out "v", and has no mark for a warning.
        match self.level {
            Level::ERROR => {}
            Level::WARN => f.write_str(r#","v":0,"level":"warning""#)?,
            Level::INFO => f.write_str(r#","v":0"#)?,
            Level::DEBUG => write!(f, r#","v":{DEBUG_FROM}"#)?,
            Level::TRACE => write!(f, r#","v":{TRACE_FROM}"#)?,
        }
        self.fields.iter().try_for_each(|(name, value)| write!(f, ",{}:{value}", Quoted(name)))?;
        f.write_str("}\n")
    }

    /// `DIRECTORY/FILE:LINE`, as klog writes it. `src` is skipped, so the directory names the crate or the module.
    fn caller(&self) -> String {
        let mut parts = self.file.rsplit('/').filter(|part| *part != "src");
        let file = parts.next().unwrap_or_default();
        format!("{}/{file}:{}", parts.next().unwrap_or("nodegate"), self.number)
    }

    fn push_literal(&mut self, field: &Field, value: impl Display) {
        self.fields.push((field.name(), value.to_string()));
    }
}

impl Visit for Line {
    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => value.clone_into(&mut self.message),
            _ => self.push_literal(field, Quoted(value)),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_error(&mut self, field: &Field, error: &(dyn Error + 'static)) {
        let chain = std::iter::successors(Some(error), |&error| error.source());
        self.record_str(field, &chain.map(ToString::to_string).collect::<Vec<_>>().join(": "));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.push_literal(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.push_literal(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.push_literal(field, value);
    }

    fn record_i128(&mut self, field: &Field, value: i128) {
        self.push_literal(field, value);
    }

    fn record_u128(&mut self, field: &Field, value: u128) {
        self.push_literal(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        if value.is_finite() {
            self.push_literal(field, value);
        } else {
            self.record_debug(field, &value);
        }
    }
}

/// A string literal that is valid in both Go and JSON. Text from the cluster cannot start a new line
/// or inject terminal escapes, while apostrophes and letters of every script stay as they are.
struct Quoted<'a>(&'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        for c in self.0.chars() {
            match c {
                '"' | '\\' | '\n' | '\r' | '\t' => write!(f, "{}", c.escape_default())?,
                _ if c.is_control() || changes_layout(c) => write!(f, "\\u{:04x}", u32::from(c))?,
                _ => f.write_char(c)?,
            }
        }
        f.write_char('"')
    }
}

/// Unicode's line separators, direction overrides and zero-width marks.
fn changes_layout(c: char) -> bool {
    matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(level: Level, format: Format) -> String {
        let mut text = String::new();
        line(level).write(format, &mut text).unwrap();
        text
    }

    fn line(level: Level) -> Line {
        Line {
            time: "2026-01-05T04:03:00.012045Z".parse().unwrap(),
            process: 42,
            level,
            file: "crates/daemon/proxy/src/sync.rs",
            number: 12,
            message: "Synced".to_owned(),
            fields: vec![("services", "3".to_owned())],
        }
    }

    #[test]
    fn each_level_has_its_mark_in_both_formats() {
        for (level, severity, mark) in [
            (Level::ERROR, 'E', ""),
            (Level::WARN, 'W', r#""v":0,"level":"warning","#),
            (Level::INFO, 'I', r#""v":0,"#),
            (Level::DEBUG, 'I', r#""v":2,"#),
            (Level::TRACE, 'I', r#""v":5,"#),
        ] {
            let text = format!("{severity}0105 04:03:00.012045      42 sync.rs:12] \"Synced\" services=3\n");
            assert_eq!(render(level, Format::Text), text);
            let head = r#"{"ts":1767585780012.045,"caller":"proxy/sync.rs:12","msg":"Synced","#;
            assert_eq!(render(level, Format::Json), format!("{head}{mark}\"services\":3}}\n"));
        }
    }

    #[test]
    fn quoting_keeps_words_readable_and_hides_nothing() {
        assert_eq!(
            Quoted("nœud's \"名\"\n\x1b[2J\u{202e}").to_string(),
            r#""nœud's \"名\"\n\u001b[2J\u202e""#
        );
        let everything: String = (char::MIN..='\u{1ffff}').collect();
        let quoted = Quoted(&everything).to_string();
        assert!(!quoted.contains(char::is_control));
        assert_eq!(serde_json::from_str::<String>(&quoted).unwrap(), everything);
    }
}
