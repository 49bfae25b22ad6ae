//! The readings of one part: a row for each measure, a column for each contender.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::chart::{Bar, Panel};
use crate::comparison::{Comparison, Target, Targets};
use crate::contender::Contender;
use crate::progress::progress;
use crate::reading::{Reading, percentile};
use crate::unit::Unit;

pub const NOT_MEASURED: &str = "not measured";
pub const COMPARISON_HEADING: &str = "nodegate against the best peer";

#[derive(Deserialize, Serialize)]
pub struct Table {
    pub title: String,
    /// The number of Services plus endpoints. Only the `growth` part sets this, in the table of each shape.
    pub size: Option<u32>,
    pub contenders: Vec<String>,
    rows: Vec<Row>,
}

#[derive(Deserialize, Serialize)]
pub struct Row {
    measure: String,
    pub unit: Unit,
    /// Each contender's readings, by its title. There is one reading for each repeat.
    readings: BTreeMap<String, Vec<Reading>>,
    target: Target,
    /// Compares the contenders' medians.
    #[serde(rename = "verdict")]
    comparison: Comparison,
}

impl Table {
    pub fn new(title: String, contenders: &[Contender]) -> Self {
        progress(&title);
        let contenders = contenders.iter().map(|it| it.title().to_owned()).collect();
        Self { title, size: None, contenders, rows: Vec::new() }
    }

    pub fn add(&mut self, contender: Contender, measure: &str, unit: Unit, reading: impl Into<Reading>) {
        let reading = reading.into();
        progress(format_args!("  {}: {measure}: {}", contender.title(), unit.text(reading)));
        let index = self.rows.iter().position(|row| row.measure == measure).unwrap_or_else(|| {
            let (readings, target, comparison) = Default::default();
            self.rows.push(Row { measure: measure.to_owned(), unit, readings, target, comparison });
            self.rows.len() - 1
        });
        self.rows[index].readings.entry(contender.title().to_owned()).or_default().push(reading);
        self.rows[index].update_comparison();
    }

    /// Gives a target to a row, if there are readings for it.
    pub fn set_target(&mut self, measure: &str, target: Target) {
        if let Some(row) = self.rows.iter_mut().find(|row| row.measure == measure) {
            row.target = target;
            row.update_comparison();
        }
    }

    pub fn row(&self, measure: &str) -> Option<&Row> {
        self.rows.iter().find(|row| row.measure == measure)
    }

    /// Whether `contender` is a peer that timed out at every try of `measure`. Further repeats skip such a peer,
    /// since each would wait for the whole cut-off again.
    pub fn was_cut_off(&self, contender: Contender, measure: &str) -> bool {
        let readings = self.row(measure).and_then(|row| row.readings.get(contender.title()));
        contender != Contender::Nodegate && readings.is_some_and(|all| all.iter().all(|it| it.is_cut_off))
    }

    pub fn markdown(&self, targets: Targets) -> String {
        let is_compared = self.rows.iter().any(|row| !row.comparison_text(targets).is_empty());
        let contenders = self.contenders.iter().map(String::as_str);
        let headings = Vec::from_iter(contenders.chain(is_compared.then_some(COMPARISON_HEADING)));
        let line = |row: &Row| {
            let cells = self.contenders.iter().map(|contender| row.cell(contender));
            [row.measure.clone()]
                .into_iter()
                .chain(cells)
                .chain(is_compared.then(|| row.comparison_text(targets)))
                .collect()
        };
        format!("### {}\n\n{}", self.title, grid(&headings, self.rows.iter().map(line)))
    }

    /// Without the comparison, for a table that has no peers.
    pub fn uncompared(mut self) -> Self {
        for row in &mut self.rows {
            row.target = Target::NotJudged;
            row.update_comparison();
        }
        self
    }

    /// A chart panel for each row whose target is relative to the peers.
    pub fn panels(&self) -> Vec<Panel<'_>> {
        let rows = self
            .rows
            .iter()
            .filter(|it| matches!(it.target, Target::TimesBetter(_) | Target::WithinPercent(_)));
        rows.map(|row| row.panel(&self.contenders)).collect()
    }
}

/// A Markdown table whose lines each start with a label.
pub fn grid(headings: &[&str], lines: impl Iterator<Item = Vec<String>>) -> String {
    let head = format!("| | {} |\n|---|{}\n", headings.join(" | "), "---|".repeat(headings.len()));
    lines.fold(head, |text, cells| format!("{text}| {} |\n", cells.join(" | ")))
}

impl Row {
    pub fn median(&self, contender: &str) -> Option<Reading> {
        self.readings.get(contender).filter(|all| !all.is_empty()).map(|all| percentile(all, 50))
    }

    /// The text of the column that compares nodegate with its peers.
    pub fn comparison_text(&self, targets: Targets) -> String {
        match targets {
            Targets::Hidden if self.target != Target::NotJudged => self.compare(Target::None).text,
            Targets::Hidden | Targets::Shown => self.comparison.text.clone(),
        }
    }

    fn update_comparison(&mut self) {
        self.comparison = self.compare(self.target);
    }

    fn compare(&self, target: Target) -> Comparison {
        let own = Contender::Nodegate.title();
        let peers =
            Vec::from_iter(self.readings.keys().filter(|it| *it != own).filter_map(|it| self.median(it)));
        self.median(own).map(|it| Comparison::new(it, &peers, self.unit, target)).unwrap_or_default()
    }

    pub fn cell(&self, contender: &str) -> String {
        let Some(median) = self.median(contender) else { return NOT_MEASURED.to_owned() };
        let readings = &self.readings[contender];
        let [median, least, most] = [median, percentile(readings, 1), percentile(readings, 100)]
            .map(|reading| self.unit.text(reading));
        if least == most { median } else { format!("{median} ({least} to {most})") }
    }

    fn panel<'a>(&'a self, contenders: &'a [String]) -> Panel<'a> {
        let bar = |label: &'a String| {
            Some(Bar {
                label,
                reading: self.median(label)?,
                is_nodegate: label == Contender::Nodegate.title(),
            })
        };
        Panel { title: &self.measure, unit: self.unit, bars: contenders.iter().filter_map(bar).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_give_the_median_the_range_and_the_cut_off() {
        let mut table = Table::new("Title".into(), &[Contender::Nodegate, Contender::Nftables]);
        for seconds in [1.5, 0.000_061, 0.25] {
            table.add(Contender::Nodegate, "Time", Unit::Seconds, seconds);
        }
        table.add(Contender::Nftables, "Time", Unit::Seconds, Reading { value: 30.0, is_cut_off: true });
        table.add(Contender::Nodegate, "Size", Unit::Bytes, 25_usize << 20);
        for rate in [20.0, 10.0, 30.0] {
            table.add(Contender::Nodegate, "Rate", Unit::PerSecond, rate);
        }
        let text = table.markdown(Targets::Shown);
        assert!(text.contains("| Rate | 20 (10 to 30) |"), "{text}");
        assert!(
            text.contains("| Time | 250 ms (61.0 µs to 1.50 s) | over 30 s | over 120 times better |\n"),
            "{text}"
        );
        assert!(text.contains("| Size | 25.0 MiB | not measured |  |\n"), "{text}");
        assert_eq!(
            serde_json::from_value::<Table>(serde_json::json!(table)).unwrap().markdown(Targets::Shown),
            text
        );
    }

    fn table_with_a_limit() -> Table {
        let mut table = Table::new("Title".into(), &[Contender::Nodegate]);
        table.add(Contender::Nodegate, "Time", Unit::Seconds, 1.5);
        table.set_target("Time", Target::AtMost(10.0));
        table
    }

    #[test]
    fn a_column_that_holds_only_targets_is_hidden_with_them() {
        let text = table_with_a_limit().markdown(Targets::Hidden);
        assert_eq!(text, "### Title\n\n| | nodegate |\n|---|---|\n| Time | 1.50 s |\n");
    }

    #[test]
    fn a_row_is_stored_with_its_target_in_format_1() {
        let row = serde_json::json!({
            "measure": "Time",
            "unit": "seconds",
            "readings": {"nodegate": [{"value": 1.5, "is_cut_off": false}]},
            "target": {"at_most": 10.0},
            "verdict": {"text": "target (at most 10.0 s) met", "is_met": true},
        });
        assert_eq!(serde_json::json!(table_with_a_limit().row("Time")), row);
    }
}
