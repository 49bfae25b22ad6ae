//! `nodegate doctor`.

use std::process::ExitCode;

use terminal::printable;

use super::{print, print_to_stderr};

/// The exit status if there is no report. It is that of a usage error, so that 1 always means findings.
const COULD_NOT_RUN: u8 = 2;

#[derive(clap::Args)]
pub struct Arguments {
    /// The form of the output
    #[arg(short, long, value_enum, default_value_t = Format::Text)]
    output: Format,
    #[command(flatten)]
    options: doctor::Options,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// For a terminal, with long lists cut short
    Text,
    /// For a terminal, in full
    Wide,
    /// For programs
    Json,
}

pub fn run(program: &str, arguments: &Arguments) -> ExitCode {
    audit(program, arguments).unwrap_or_else(|error| {
        print_to_stderr(printable(&format!("error: {error}")));
        ExitCode::from(COULD_NOT_RUN)
    })
}

fn audit(program: &str, Arguments { output, options }: &Arguments) -> anyhow::Result<ExitCode> {
    let report = doctor::audit(options, program)?;
    if *output == Format::Json {
        print(&report.to_json())?;
    } else {
        report.to_page(*output == Format::Wide).print()?;
    }
    Ok(ExitCode::from(u8::from(report.has_problems())))
}
