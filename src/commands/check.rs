//! `nodegate check`.

use std::process::ExitCode;

use check::Verdict;
use terminal::Page;

use super::{Format, finish_report, print_json};

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 0 if every path that was tried works, with 1 if one fails, and with 2 if it could not run."
)]
pub struct Arguments {
    /// The form of the output
    #[arg(short, long, value_enum, default_value_t = Format::Text)]
    output: Format,
    #[command(flatten)]
    options: check::Options,
}

pub fn run(Arguments { output, options }: &Arguments) -> ExitCode {
    finish_report(check::run(options).and_then(|report| {
        match output {
            Format::Json => print_json(&report)?,
            Format::Text => Page::of(|page| report.write(page)).print()?,
        }
        Ok(match report.verdict() {
            Verdict::Passed => 0,
            Verdict::Failed => 1,
            Verdict::Incomplete => 2,
        })
    }))
}
