//! The result of an audit, as a page for a terminal and as JSON.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use terminal::{Page, Style, counted, printable, short_list};

use crate::finding::{Finding, Findings, NotChecked, Severity};

/// How many affected names a finding shows, unless the output is wide.
const MAX_NAMES: usize = 10;
/// How many findings of one id and severity are shown, unless the output is wide.
const MAX_FINDINGS: usize = 8;
const WIDE_HINT: &str = "-o wide shows them all";

/// The result of an audit.
pub struct Report {
    title: String,
    /// A line for each daemon that was audited.
    daemons: Vec<String>,
    is_from_files: bool,
    findings: Vec<Finding>,
    not_checked: Vec<NotChecked>,
}

impl Report {
    pub(crate) fn new(title: String, daemons: Vec<String>, is_from_files: bool, results: Findings) -> Self {
        let not_checked = results.not_checked.into_iter().collect();
        Self { title, daemons, is_from_files, findings: results.all, not_checked }
    }

    /// Whether any finding is more than a note.
    pub fn has_problems(&self) -> bool {
        self.findings.iter().any(|finding| finding.severity != Severity::Note)
    }

    /// The report for a person. Unless `is_wide`, long lists are cut short.
    pub fn to_page(&self, is_wide: bool) -> Page {
        let mut page = Page::default();
        page.styled(0, Style::Strong, &self.title);
        self.daemons.iter().for_each(|daemon| page.line(2, daemon));
        for group in self.findings.chunk_by(|a, b| (a.id, a.severity) == (b.id, b.severity)) {
            let shown = if is_wide { group.len() } else { MAX_FINDINGS };
            group.iter().take(shown).for_each(|finding| write_finding(&mut page, finding, is_wide));
            if let hidden @ 1.. = group.len().saturating_sub(shown) {
                page.blank();
                page.styled(0, Style::Faint, format!("And {hidden} more of {}; {WIDE_HINT}.", group[0].id));
            }
        }
        if !self.not_checked.is_empty() {
            page.blank();
            page.styled(0, Style::Warning, "Not checked");
        }
        for group in self.not_checked.chunk_by(|a, b| a.reason == b.reason) {
            let mut ids = Vec::from_iter(group.iter().map(|it| it.id));
            ids.dedup();
            let objects = short_list(BTreeSet::from_iter(group.iter().map(|it| &it.object)));
            page.line(2, format!("{} ({objects}): {}", ids.join(", "), group[0].reason));
        }
        page.blank();
        if self.is_from_files && !self.findings.is_empty() {
            page.paragraph(0, "The commands change a cluster that has these objects. Change the files too.");
        }
        page.styled(0, if self.has_problems() { Style::Strong } else { Style::Good }, self.summary());
        page
    }

    /// The report for a program.
    pub fn to_json(&self) -> String {
        let not_checked = |it: &NotChecked| json!({"id": it.id, "object": it.object, "reason": it.reason});
        let report = json!({
            "findings": Value::from_iter(self.findings.iter().map(finding_json)),
            "notChecked": Value::from_iter(self.not_checked.iter().map(not_checked)),
        });
        terminal::printable_json(&format!("{report:#}"))
    }

    fn summary(&self) -> String {
        let count = |severity| self.findings.iter().filter(|it| it.severity == severity).count();
        let [warnings, notes] = [Severity::Warning, Severity::Note].map(|it| counted(count(it), &it.name()));
        let counts = format!("{} critical, {warnings}, {notes}", count(Severity::Critical));
        let found = if self.findings.is_empty() { "No findings" } else { &counts };
        match BTreeSet::from_iter(self.not_checked.iter().map(|it| it.id)).len() {
            0 => format!("{found}."),
            count => format!("{found}; {} not made in full.", counted(count, "check")),
        }
    }
}

fn write_finding(page: &mut Page, finding: &Finding, is_wide: bool) {
    let style = match finding.severity {
        Severity::Critical => Style::Bad,
        Severity::Warning => Style::Warning,
        Severity::Note => Style::Faint,
    };
    page.blank();
    page.styled(0, style, format!("{} {}: {}", finding.severity.name(), finding.id, finding.target.object));
    let mut row = |label: &str, text: &str| page.labelled(2, Style::Faint, &format!("{label:6}"), text);
    finding.target.place.iter().for_each(|place| row("In", &place.to_string()));
    row("Found", &finding.found);
    let shown = if is_wide { usize::MAX } else { MAX_NAMES };
    affected_sentence(finding, shown, WIDE_HINT).iter().for_each(|names| row("", names));
    row("So", &finding.impact);
    row("Fix", &finding.fix.advice);
    finding.fix.commands.iter().for_each(|command| page.verbatim(4, command));
}

/// Such as "Nodes: a, b and 3 more; HINT."
fn affected_sentence(finding: &Finding, max_names: usize, hint: &str) -> Option<String> {
    let (shown, hidden) = finding.affected.split_at(finding.affected.len().min(max_names));
    let more = if hidden.is_empty() { String::new() } else { format!(" and {} more; {hint}", hidden.len()) };
    (!shown.is_empty()).then(|| format!("{}: {}{more}.", finding.affected_heading, shown.join(", ")))
}

fn finding_json(finding: &Finding) -> Value {
    let names = affected_sentence(finding, MAX_NAMES, "see affected").map(|names| names + " ");
    let commands = String::from_iter(finding.fix.commands.iter().map(|command| format!("\n{command}")));
    let mut json = json!({
        "id": finding.id,
        "severity": finding.severity.name(),
        "object": finding.target.object,
        "message": format!("{} {}{}", finding.found, names.unwrap_or_default(), finding.impact),
        // A shell script, with the advice as a comment on one line.
        "fix": format!("# {}{commands}", printable(&finding.fix.advice)),
        "affected": finding.affected,
    });
    if let (Some(fields), Some(place)) = (json.as_object_mut(), &finding.target.place) {
        fields.insert("file".into(), place.to_string().into());
    }
    json
}
