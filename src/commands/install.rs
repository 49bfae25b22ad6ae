//! `nodegate install` and `nodegate uninstall`.

use std::process::ExitCode;

use terminal::{Page, Style};

/// An error may quote a pod's log, so it goes through a page, which escapes it.
pub fn finish(outcome: Result<(), install::Error>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    Page::of(|page| page.labelled_lines(0, Style::Bad, "error:", error)).eprint();
    ExitCode::FAILURE
}
