//! The readings of one part: a row for each measure, a column for each contender.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::chart::{Bar, Panel};
use crate::contender::Contender;
use crate::progress;
use crate::reading::{Reading, percentile};
use crate::verdict::{Target, Verdict};

pub const NOT_MEASURED: &str = "not measured";

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Seconds,
    Bytes,
    Count,
    /// The one unit of which less is worse.
    PerSecond,
}

#[derive(Deserialize, Serialize)]
pub struct Table {
    pub title: String,
    /// Services plus endpoints, if it is one of a series of shapes.
    pub size: Option<u32>,
    pub contenders: Vec<String>,
    rows: Vec<Row>,
}

#[derive(Deserialize, Serialize)]
pub struct Row {
    measure: String,
    pub unit: Unit,
    /// One for each repeat.
    readings: BTreeMap<String, Vec<Reading>>,
    target: Target,
    /// On the medians.
    pub verdict: Verdict,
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
            let (readings, target, verdict) = Default::default();
            self.rows.push(Row { measure: measure.to_owned(), unit, readings, target, verdict });
            self.rows.len() - 1
        });
        self.rows[index].readings.entry(contender.title().to_owned()).or_default().push(reading);
        self.rows[index].judge();
    }

    /// Gives a target to a row, if there are readings for it.
    pub fn set_target(&mut self, measure: &str, target: Target) {
        if let Some(row) = self.rows.iter_mut().find(|row| row.measure == measure) {
            row.target = target;
            row.judge();
        }
    }

    pub fn row(&self, measure: &str) -> Option<&Row> {
        self.rows.iter().find(|row| row.measure == measure)
    }

    /// Whether waiting for this again would only use up the cut-off once more.
    pub fn was_cut_off(&self, contender: Contender, measure: &str) -> bool {
        let readings = self.row(measure).and_then(|row| row.readings.get(contender.title()));
        contender != Contender::Nodegate && readings.is_some_and(|all| all.iter().all(|it| it.is_cut_off))
    }

    pub fn markdown(&self) -> String {
        let is_judged = self.rows.iter().any(|row| !row.verdict.text.is_empty());
        let contenders = self.contenders.iter().map(String::as_str);
        let headings =
            Vec::from_iter(contenders.chain(is_judged.then_some("nodegate against the best peer")));
        let line = |row: &Row| {
            let cells = self.contenders.iter().map(|contender| row.cell(contender));
            [row.measure.clone()]
                .into_iter()
                .chain(cells)
                .chain(is_judged.then(|| row.verdict.text.clone()))
                .collect()
        };
        grid(&self.title, &headings, self.rows.iter().map(line))
    }

    /// One for each row whose target is set against the peers.
    pub fn panels(&self) -> Vec<Panel<'_>> {
        let rows = self
            .rows
            .iter()
            .filter(|it| matches!(it.target, Target::TimesBetter(_) | Target::WithinPercent(_)));
        rows.map(|row| row.panel(&self.contenders)).collect()
    }
}

/// A Markdown table whose lines each start with a label.
pub fn grid(title: &str, headings: &[&str], lines: impl Iterator<Item = Vec<String>>) -> String {
    let head =
        format!("### {title}\n\n| | {} |\n|---|{}\n", headings.join(" | "), "---|".repeat(headings.len()));
    lines.fold(head, |text, cells| format!("{text}| {} |\n", cells.join(" | ")))
}

impl Row {
    pub fn median(&self, contender: &str) -> Option<Reading> {
        self.readings.get(contender).filter(|all| !all.is_empty()).map(|all| percentile(all, 50))
    }

    fn judge(&mut self) {
        let own = Contender::Nodegate.title();
        let peers =
            Vec::from_iter(self.readings.keys().filter(|it| *it != own).filter_map(|it| self.median(it)));
        self.verdict =
            self.median(own).map(|it| Verdict::new(it, &peers, self.unit, self.target)).unwrap_or_default();
    }

    pub fn cell(&self, contender: &str) -> String {
        let Some(median) = self.median(contender) else { return NOT_MEASURED.to_owned() };
        let readings = &self.readings[contender];
        let worst = percentile(readings, if self.unit == Unit::PerSecond { 1 } else { 100 });
        let [median, worst] = [median, worst].map(|reading| self.unit.text(reading));
        if readings.len() == 1 { median } else { format!("{median} (worst of {}: {worst})", readings.len()) }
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

impl Unit {
    pub fn text(self, Reading { value, is_cut_off }: Reading) -> String {
        let (value, suffix) = match self {
            Self::Count | Self::PerSecond => (value, ""),
            Self::Bytes => (value / f64::from(1 << 20), " MiB"),
            Self::Seconds if value >= 1.0 => (value, " s"),
            Self::Seconds if value >= 1e-3 => (value * 1e3, " ms"),
            Self::Seconds => (value * 1e6, " µs"),
        };
        let is_whole = is_cut_off && value.fract() == 0.0 || matches!(self, Self::Count | Self::PerSecond);
        let decimals =
            if is_whole { 0 } else { [100.0, 10.0].iter().filter(|limit| value < **limit).count() };
        format!("{}{value:.decimals$}{suffix}", if is_cut_off { "over " } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_give_the_median_the_worst_and_the_cut_off() {
        let mut table = Table::new("Title".into(), &[Contender::Nodegate, Contender::Nftables]);
        for seconds in [1.5, 0.000_061, 0.25] {
            table.add(Contender::Nodegate, "Time", Unit::Seconds, seconds);
        }
        table.add(Contender::Nftables, "Time", Unit::Seconds, Reading { value: 30.0, is_cut_off: true });
        table.add(Contender::Nodegate, "Size", Unit::Bytes, 25_usize << 20);
        for rate in [20.0, 10.0, 30.0] {
            table.add(Contender::Nodegate, "Rate", Unit::PerSecond, rate);
        }
        let text = table.markdown();
        assert!(text.contains("| Rate | 20 (worst of 3: 10) |"), "{text}");
        assert!(
            text.contains("| Time | 250 ms (worst of 3: 1.50 s) | over 30 s | over 120 times better |\n"),
            "{text}"
        );
        assert!(text.contains("| Size | 25.0 MiB | not measured |  |\n"), "{text}");
        assert_eq!(serde_json::from_value::<Table>(serde_json::json!(table)).unwrap().markdown(), text);
    }
}
