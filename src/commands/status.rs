//! `nodegate status`.

use std::process::ExitCode;

use doctor::status::Health;
use terminal::Page;

use super::{Format, finish_report, print_json};

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 0 if every node is healthy, with 1 if something is wrong, and with 2 if it could not tell."
)]
pub struct Arguments {
    /// The form of the output
    #[arg(short, long, value_enum, default_value_t = Format::Text)]
    output: Format,
    #[command(flatten)]
    options: doctor::status::Options,
}

pub fn run(program: &str, Arguments { output, options }: &Arguments) -> ExitCode {
    finish_report(doctor::status::read(options, program).and_then(|status| {
        match output {
            Format::Json => print_json(&status)?,
            Format::Text => Page::of(|page| status.write(page)).print()?,
        }
        Ok(match status.health() {
            Health::Healthy => 0,
            Health::Unhealthy => 1,
            Health::Unknown => 2,
        })
    }))
}
