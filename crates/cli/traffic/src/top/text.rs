//! Renders a table as text.

use routing::traffic::Outcome;
use terminal::{Page, Style, counted, printable};

use super::table::{Rates, Row, Scope, Table};

/// A table's rows, each with the cells that name it.
struct Section<'a> {
    headings: Vec<&'static str>,
    rows: Vec<(Vec<String>, &'a Rates)>,
}

impl Table {
    /// Writes the tables. With a `height`, rows are left out so that they fit in about that many lines.
    pub fn write(&self, height: Option<usize>, page: &mut Page) {
        let Scope { namespace, service, node } = &self.scope;
        let subject = service.clone().or(namespace.as_ref().map(|it| format!("the Services of {it}")));
        let place = node.clone().unwrap_or(format!(
            "{} of {}",
            self.nodes_answered,
            counted(self.nodes_running, "node")
        ));
        let subject = subject.unwrap_or("Services".to_owned());
        page.styled(0, Style::Strong, format_args!("Connections to {subject} on {place}, in the last 10 s"));
        if self.nodes_asked < self.nodes_running {
            page.styled(
                0,
                Style::Warning,
                "This is a sample, and counts only those nodes. See --node and --max-nodes.",
            );
        }
        let mut sections = vec![of_rows("SERVICE", &self.services), self.endpoint_section()];
        sections.extend(node.is_none().then(|| of_rows("FROM NODE", &self.nodes)));
        sections.retain(|section| !section.rows.is_empty());
        if self.services.is_empty() {
            page.blank();
            page.line(
                0,
                if self.nodes_answered == 0 { "No node gives its counts." } else { "No new connections." },
            );
        }
        let mut room =
            height.unwrap_or(usize::MAX).saturating_sub(5 + 3 * sections.len() + 2 * self.not_checked.len());
        for (index, section) in sections.iter().enumerate() {
            let shown = section.rows.len().min(room / (sections.len() - index)).max(1);
            room = room.saturating_sub(shown);
            section.write(shown, page);
        }
        if !self.not_checked.is_empty() {
            page.blank();
            self.not_checked.iter().for_each(|gap| page.styled(0, Style::Warning, format_args!("{gap}.")));
        }
    }

    fn endpoint_section(&self) -> Section<'_> {
        let is_one_service = self.scope.service.is_some();
        let rows = self.endpoints.iter().map(|row| {
            let [pod, node] = [&row.pod, &row.node].map(|name| name.clone().unwrap_or("-".to_owned()));
            let last = if is_one_service { node } else { row.service.clone() };
            (vec![row.address.to_string(), pod, last], &row.rates)
        });
        Section {
            headings: vec!["ENDPOINT", "POD", if is_one_service { "NODE" } else { "SERVICE" }],
            rows: rows.collect(),
        }
    }
}

fn of_rows<'a>(heading: &'static str, rows: &'a [Row]) -> Section<'a> {
    Section {
        headings: vec![heading],
        rows: rows.iter().map(|row| (vec![row.name.clone()], &row.rates)).collect(),
    }
}

impl Section<'_> {
    fn write(&self, shown: usize, page: &mut Page) {
        let has_connections = self.rows.iter().any(|(_, rates)| rates.connections_per_second.is_some());
        let figures = &["CONN/S", "FAIL/S", "WHY"][usize::from(!has_connections)..];
        let heading = self.headings.iter().chain(figures).map(ToString::to_string).collect();
        let rows = self.rows.iter().take(shown).map(|(names, rates)| {
            let style = if rates.failures_per_second > 0.0 { Style::Bad } else { Style::Plain };
            let numbers =
                rates.connections_per_second.into_iter().chain([rates.failures_per_second]).map(rate);
            (
                style,
                Vec::from_iter(
                    names.iter().map(|name| printable(name)).chain(numbers).chain([causes(rates)]),
                ),
            )
        });
        let lines = Vec::from_iter([(Style::Strong, heading)].into_iter().chain(rows));
        let width =
            |column: usize| lines.iter().map(|(_, cells)| cells[column].chars().count()).max().unwrap_or(0);
        let widths = Vec::from_iter((0..self.headings.len() + figures.len()).map(width));
        let numbers = self.headings.len()..widths.len() - 1;
        page.blank();
        for (style, cells) in &lines {
            let pad = |(column, (cell, &width)): (usize, (&String, &usize))| {
                if numbers.contains(&column) { format!("{cell:>width$}") } else { format!("{cell:<width$}") }
            };
            page.row(
                *style,
                Vec::from_iter(cells.iter().zip(&widths).enumerate().map(pad)).join("  ").trim_end(),
            );
        }
        if let hidden @ 1.. = self.rows.len() - shown {
            page.row(Style::Faint, &format!("and {hidden} more, which --once lists"));
        }
    }
}

fn rate(per_second: f64) -> String {
    if per_second == 0.0 || per_second >= 100.0 {
        format!("{per_second:.0}")
    } else {
        format!("{:.1}", per_second.max(0.1))
    }
}

/// The kinds of failure, the most frequent first.
fn causes(rates: &Rates) -> String {
    let mut failures =
        Vec::from_iter(rates.outcomes.iter().filter(|(outcome, _)| **outcome != Outcome::Forwarded));
    failures.sort_by(|one, other| other.1.total_cmp(one.1));
    Vec::from_iter(failures.iter().map(|(outcome, _)| outcome.words())).join(", ")
}
