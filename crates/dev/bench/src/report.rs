//! All the tables of a run, with what they were measured on.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use serde::{Deserialize, Serialize};

use crate::options::{Options, Part};
use crate::table::Table;
use crate::usage::field;
use crate::{chart, growth, page};

/// The version of results.json.
const FORMAT: u32 = 1;

#[derive(Deserialize, Serialize)]
pub struct Report {
    format: u32,
    command: String,
    machine: String,
    /// Over the minute before the run. Figures are worth little unless it is near zero.
    load_average: String,
    versions: Vec<String>,
    pub sections: Vec<Section>,
}

/// The results of one part.
#[derive(Deserialize, Serialize)]
pub struct Section {
    pub part: Part,
    tables: Vec<Table>,
}

impl Report {
    pub fn new(options: &Options) -> Result<Self, String> {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let machine = format!(
            "{} cores of {}, Linux {}",
            thread::available_parallelism().map_or(1, usize::from),
            field(&read("/proc/cpuinfo"), "model name").unwrap_or(env::consts::ARCH),
            read("/proc/sys/kernel/osrelease").trim()
        );
        let programs = [options.nodegate.as_os_str(), "kube-proxy".as_ref(), "nft".as_ref(), "etcd".as_ref()];
        let report = Self {
            format: FORMAT,
            command: command(env::args().skip(1)),
            machine,
            load_average: read("/proc/loadavg").split(' ').next().unwrap_or_default().to_owned(),
            versions: programs.into_iter().map(version).collect::<Result<_, _>>()?,
            sections: Vec::new(),
        };
        // Better to fail now than after the run.
        let folder = &options.output;
        fs::create_dir_all(folder).map_err(|error| format!("cannot create {}: {error}", folder.display()))?;
        Ok(report)
    }

    pub fn load(file: &Path) -> Result<Self, String> {
        let refusal = |cause| format!("{} is no results.json of this benchmark: {cause}", file.display());
        let report: Self = serde_json::from_str(page::read(file)?.trim_start_matches('\u{feff}'))
            .map_err(|error| refusal(error.to_string()))?;
        if report.format != FORMAT {
            return Err(refusal(format!("its format is {}, not {FORMAT}", report.format)));
        }
        Ok(report)
    }

    pub fn add(&mut self, part: Part, table: Table) {
        match self.sections.iter_mut().find(|section| section.part == part) {
            Some(section) => section.tables.push(table),
            None => self.sections.push(Section { part, tables: vec![table] }),
        }
    }

    pub fn save(&self, folder: &Path) -> Result<(), String> {
        let json = serde_json::to_string_pretty(self).expect("every key is text") + "\n";
        let files = [("results.json".to_owned(), json), ("results.md".to_owned(), self.markdown())];
        let charts = self.sections.iter().filter_map(Section::chart);
        files
            .into_iter()
            .chain(charts)
            .try_for_each(|(name, content)| page::write(&folder.join(name), &content))
    }

    pub fn origin(&self) -> String {
        let Self { command, machine, versions, .. } = self;
        format!("`{command}` on {machine}; {}.\n", versions.join(", "))
    }

    pub fn markdown(&self) -> String {
        let sections = self.sections.iter().map(Section::markdown);
        Vec::from_iter([self.origin()].into_iter().chain(sections)).join("\n")
    }
}

impl Section {
    pub fn markdown(&self) -> String {
        let mut blocks = Vec::from_iter(
            self.chart().map(|(name, _)| format!("![Bar chart of the figures below]({name})\n")),
        );
        if self.part == Part::Growth {
            blocks.extend(growth::summary::markdown(&self.tables));
        } else {
            blocks.extend(self.tables.iter().map(Table::markdown));
        }
        blocks.join("\n")
    }

    /// The name and content of its chart's file.
    pub fn chart(&self) -> Option<(String, String)> {
        let (title, panels) = match self.part {
            Part::Scale => self.tables.last().map(|table| (table.title.as_str(), table.panels()))?,
            Part::Growth => ("nodegate as the cluster grows", growth::summary::panels(&self.tables)),
            _ => return None,
        };
        (!panels.is_empty()).then(|| (format!("performance-{}.svg", self.part), chart::svg(title, &panels)))
    }
}

fn version(program: &OsStr) -> Result<String, String> {
    let output = Command::new(program).arg("--version").output();
    let output =
        output.map_err(|error| format!("cannot run {program:?}: {error}; scripts/bench provides it"))?;
    Ok(String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().to_owned())
}

/// The command that repeats the run, without the options that only say where the results go.
fn command(mut arguments: impl Iterator<Item = String>) -> String {
    let mut command = "scripts/bench".to_owned();
    while let Some(argument) = arguments.next() {
        if argument == "--output" {
            arguments.next();
        } else if !argument.starts_with("--output=") && !argument.starts_with("--publish") {
            command = format!("{command} {argument}");
        }
    }
    command
}
