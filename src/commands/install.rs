//! `nodegate install`, `rollback`, `uninstall` and `to-helm`.

use std::process::ExitCode;

use terminal::{Page, Style};

pub fn to_helm(options: &install::HelmOptions) -> ExitCode {
    match install::to_helm(options) {
        Ok(values) => super::finish(super::print(&values)),
        Err(error) => finish(Err(error)),
    }
}

/// An error may quote a pod's log, so it goes through a page, which escapes it.
pub fn finish(outcome: Result<(), install::Error>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    Page::of(|page| page.labelled_lines(0, Style::Bad, "error:", &error)).eprint();
    ExitCode::from(if matches!(error, install::Error::Usage(_)) { 2 } else { 1 })
}
