//! All the tables of a run, with the machine and the versions that they were measured on.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::comparison::Targets;
use crate::options::{Options, Part};
use crate::table::Table;
use crate::usage::field;
use crate::{chart, files, growth};

/// The version of results.json.
const FORMAT: u32 = 1;

#[derive(Deserialize, Serialize)]
pub struct Report {
    format: u32,
    command: String,
    machine: String,
    /// The load average over the minute before the run. The figures are unreliable unless it is near zero.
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
    pub fn new(options: &Options) -> Result<Self> {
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
            versions: programs.into_iter().map(version).collect::<Result<_>>()?,
            sections: Vec::new(),
        };
        // Create the output folder now, so that a bad path fails before the long run.
        let folder = &options.output;
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        Ok(report)
    }

    pub fn load(file: &Path) -> Result<Self> {
        let refusal = format!("{} is not a results.json of this benchmark", file.display());
        let report: Self = serde_json::from_str(files::read(file)?.trim_start_matches('\u{feff}'))
            .context(refusal.clone())?;
        ensure!(report.format == FORMAT, "{refusal}: its format is {}, not {FORMAT}", report.format);
        Ok(report)
    }

    pub fn add(&mut self, part: Part, table: Table) {
        match self.sections.iter_mut().find(|section| section.part == part) {
            Some(section) => section.tables.push(table),
            None => self.sections.push(Section { part, tables: vec![table] }),
        }
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        let json = serde_json::to_string_pretty(self).expect("every key is text") + "\n";
        let results =
            [("results.json".to_owned(), json), ("results.md".to_owned(), self.markdown(Targets::Shown))];
        let charts = self.sections.iter().filter_map(Section::chart);
        results
            .into_iter()
            .chain(charts)
            .try_for_each(|(name, content)| files::write(&folder.join(name), &content))
    }

    /// A line that names the command, the machine and the versions behind the figures.
    pub fn origin(&self) -> String {
        let Self { command, machine, versions, .. } = self;
        format!("`{command}` on {machine}; {}.\n", versions.join(", "))
    }

    pub fn markdown(&self, targets: Targets) -> String {
        let sections = self.sections.iter().map(|section| section.markdown(targets));
        Vec::from_iter([self.origin()].into_iter().chain(sections)).join("\n")
    }
}

impl Section {
    pub fn markdown(&self, targets: Targets) -> String {
        let mut blocks = Vec::from_iter(
            self.chart().map(|(name, _)| format!("![Bar chart of the figures below]({name})\n")),
        );
        if self.part == Part::Growth {
            blocks.extend(growth::summary::markdown(&self.tables, targets));
        } else {
            blocks.extend(self.tables.iter().map(|table| table.markdown(targets)));
        }
        blocks.join("\n")
    }

    /// The file name and the SVG text of this part's chart, if the part has one.
    pub fn chart(&self) -> Option<(String, String)> {
        let (title, panels) = match self.part {
            Part::Scale => self.tables.last().map(|table| (table.title.as_str(), table.panels()))?,
            Part::Growth => ("nodegate as the cluster grows", growth::summary::panels(&self.tables)),
            _ => return None,
        };
        (!panels.is_empty()).then(|| (format!("performance-{}.svg", self.part), chart::svg(title, &panels)))
    }
}

fn version(program: &OsStr) -> Result<String> {
    let output = Command::new(program).arg("--version").output();
    let output = output.with_context(|| format!("cannot run {program:?}, which scripts/bench provides"))?;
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
