//! One module for each subcommand.

pub mod check;
pub mod completions;
pub mod config;
pub mod demo;
pub mod doctor;
pub mod explain;
pub mod iam;
pub mod install;
pub mod manifests;
pub mod on_node;
pub mod proxy;
pub mod relay;
pub mod status;
pub mod top;
pub mod trace;

use std::io::{ErrorKind, Write};
use std::ops::ControlFlow;
use std::process::ExitCode;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

/// Writes to standard output. A reader that has had enough, such as `head`, is no error.
fn print(text: &str) -> anyhow::Result<()> {
    print_more(text).map(drop)
}

/// The same for a command that goes on. It breaks once the reader has stopped.
fn print_more(text: &str) -> anyhow::Result<ControlFlow<()>> {
    match writeln!(std::io::stdout(), "{}", text.trim_end()) {
        Ok(()) => Ok(ControlFlow::Continue(())),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(ControlFlow::Break(())),
        Err(error) => anyhow::bail!("cannot write the output: {error}"),
    }
}

fn print_json_line(item: &impl serde::Serialize) -> anyhow::Result<ControlFlow<()>> {
    print_more(&terminal::printable_json(&serde_json::to_string(item)?))
}

fn print_json(report: &impl serde::Serialize) -> anyhow::Result<()> {
    print(&terminal::printable_json(&serde_json::to_string_pretty(report)?))
}

/// Ends a command that gives a report, with the exit status that the report calls for. Without a report the status is
/// 2, that of a usage error, so that 1 always means that something was found.
fn finish_report(status: anyhow::Result<u8>) -> ExitCode {
    ExitCode::from(status.unwrap_or_else(|error| {
        let text = error.to_string();
        print_to_stderr(format_args!(
            "error: {}",
            Vec::from_iter(text.lines().map(terminal::printable)).join(" ")
        ));
        2
    }))
}

fn print_to_stderr(text: impl std::fmt::Display) {
    // There is nowhere left to report a failure.
    let _ = writeln!(std::io::stderr(), "{text}");
}

/// Ends a command that a person runs: an error is plain text.
fn finish(outcome: anyhow::Result<()>) -> ExitCode {
    outcome
        .map_err(|error| print_to_stderr(format_args!("error: {error}")))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Ends a daemon: an error is the last entry of its log.
fn finish_logged(outcome: Result<(), impl std::fmt::Display>) -> ExitCode {
    let outcome = outcome.map_err(|error| tracing::error!("Exiting: {error}"));
    logging::flush();
    outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
