//! The report as a page for a terminal, and as JSON.

use std::collections::BTreeSet;

use ops::daemons::Program;
use ops::terminal::{Page, Style, counted, printable, short_list};
use serde_json::{Value, json};

use crate::Report;
use crate::report::{Finding, Gap, Severity};

const MOST_NAMES: usize = 10;
/// Of one id and severity.
const MOST_FINDINGS: usize = 8;
const WIDE: &str = "-o wide shows them all";
const MEND_INDENT: usize = 4;

impl Report {
    /// Writes it for a person. Unless `is_wide`, long lists are cut short.
    pub fn write(&self, page: &mut Page<'_>, is_wide: bool) {
        page.styled(0, Style::Strong, &self.title);
        for (program, object) in &self.daemons {
            let program = if *program == Program::Other { "by request" } else { program.name() };
            page.line(2, format_args!("{object} ({program})"));
        }
        if self.daemons.is_empty() && !self.is_local {
            page.line(2, "No kube-proxy, kube2iam, kiam or nodegate was found; --daemonset names others.");
        }
        for alike in self.findings.chunk_by(|one, other| (one.id, one.severity) == (other.id, other.severity))
        {
            let (shown, hidden) =
                alike.split_at(if is_wide { alike.len() } else { alike.len().min(MOST_FINDINGS) });
            shown.iter().for_each(|finding| finding.write(page, is_wide));
            if let Some(first) = hidden.first() {
                page.blank();
                page.styled(
                    0,
                    Style::Faint,
                    format_args!("And {} more of {}; {WIDE}.", hidden.len(), first.id.name()),
                );
            }
        }
        self.write_gaps(page);
        page.blank();
        if self.is_offline && !self.findings.is_empty() {
            page.paragraph(
                0,
                "The commands change a cluster that has these objects. Change the files alike.",
            );
        }
        page.styled(0, if self.has_problems() { Style::Strong } else { Style::Good }, self.summary());
    }

    /// The findings, and what was not checked.
    pub fn to_json(&self) -> String {
        let gap = |gap: &Gap| json!({"id": gap.id.name(), "object": gap.object, "reason": gap.reason});
        let report = json!({
            "findings": Value::from_iter(self.findings.iter().map(Finding::to_json)),
            "notChecked": Value::from_iter(self.gaps.iter().map(gap)),
        });
        // JSON's own escaping leaves characters that can steer a terminal.
        let mut text = String::new();
        for character in format!("{report:#}").chars() {
            let is_plain = |text: &str| printable(text) == text;
            if character.is_ascii() && character != '\x7f' || is_plain(character.encode_utf8(&mut [0; 4])) {
                text.push(character);
            } else {
                text.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            }
        }
        text
    }

    fn write_gaps(&self, page: &mut Page<'_>) {
        if !self.gaps.is_empty() {
            page.blank();
            page.styled(0, Style::Warning, "Not checked");
        }
        for gaps in self.gaps.chunk_by(|one, other| one.reason == other.reason) {
            let ids = Vec::from_iter(
                BTreeSet::from_iter(gaps.iter().map(|gap| gap.id)).into_iter().map(|id| id.name()),
            );
            let objects = short_list(BTreeSet::from_iter(gaps.iter().map(|gap| &gap.object)));
            page.line(2, format_args!("{} ({objects}): {}", ids.join(", "), gaps[0].reason));
        }
    }

    fn summary(&self) -> String {
        let count = |severity| self.findings.iter().filter(|it| it.severity == severity).count();
        let found = match [Severity::Critical, Severity::Warning, Severity::Note].map(count) {
            [0, 0, 0] => "No findings".to_owned(),
            [critical, warnings, notes] => {
                format!("{critical} critical, {}, {}", counted(warnings, "warning"), counted(notes, "note"))
            }
        };
        match BTreeSet::from_iter(self.gaps.iter().map(|gap| gap.id)).len() {
            0 => format!("{found}."),
            count => format!("{found}; {} not made in full.", counted(count, "check")),
        }
    }
}

impl Finding {
    fn write(&self, page: &mut Page<'_>, is_wide: bool) {
        let style = match self.severity {
            Severity::Critical => Style::Bad,
            Severity::Warning => Style::Warning,
            Severity::Note => Style::Faint,
        };
        page.blank();
        page.styled(
            0,
            style,
            format_args!("{} {}: {}", self.severity.name(), self.id.name(), self.label.object),
        );
        let mut row = |label: &str, text: &str| page.labelled(2, Style::Faint, &format!("{label:6}"), text);
        self.label.place.iter().for_each(|place| row("In", place));
        row("Found", &self.evidence);
        self.names(if is_wide { usize::MAX } else { MOST_NAMES }, WIDE)
            .iter()
            .for_each(|names| row("", names));
        row("So", &self.consequence);
        row("Mend", &self.mend.advice);
        for line in self.mend.commands.iter().flat_map(|command| command.lines(MEND_INDENT)) {
            page.verbatim(&line);
        }
    }

    fn names(&self, most: usize, hint: &str) -> Option<String> {
        let (what, names) = &self.affected;
        let (shown, hidden) = names.split_at(names.len().min(most));
        let more =
            if hidden.is_empty() { String::new() } else { format!(" and {} more; {hint}", hidden.len()) };
        (!shown.is_empty()).then(|| format!("{what}: {}{more}.", shown.join(", ")))
    }

    fn to_json(&self) -> Value {
        let names = self.names(MOST_NAMES, "see affected");
        let message = [Some(&self.evidence), names.as_ref(), Some(&self.consequence)];
        let commands = self.mend.commands.iter().map(ToString::to_string);
        let fix = [format!("# {}", printable(&self.mend.advice))].into_iter().chain(commands);
        let mut finding = json!({
            "id": self.id.name(),
            "severity": self.severity.name(),
            "object": self.label.object,
            "message": Vec::from_iter(message.into_iter().flatten().map(String::as_str)).join(" "),
            "fix": Vec::from_iter(fix).join("\n"),
            "affected": self.affected.1,
        });
        if let Some(place) = &self.label.place {
            finding["file"] = place.as_str().into();
        }
        finding
    }
}
