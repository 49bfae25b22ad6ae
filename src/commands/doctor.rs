//! `nodegate doctor`.

use std::process::ExitCode;

use super::{finish_report, print};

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
    finish_report(audit(program, arguments))
}

fn audit(program: &str, Arguments { output, options }: &Arguments) -> anyhow::Result<u8> {
    let report = doctor::audit(options, program)?;
    if *output == Format::Json {
        print(&report.to_json())?;
    } else {
        report.to_page(*output == Format::Wide).print()?;
    }
    Ok(report.has_problems().into())
}
