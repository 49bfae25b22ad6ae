//! `nodegate install` and `nodegate uninstall`.

use std::process::ExitCode;

use ops::terminal::{Page, Style};

/// An error may quote a pod's log, so it goes through a page, which escapes it.
pub fn conclude(outcome: Result<(), install::Error>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let mut output = std::io::stderr().lock();
    let mut page = Page::for_terminal(&mut output);
    page.labelled_lines(0, Style::Bad, "error:", error);
    // There is nowhere left to report a failure.
    let _ = page.finish();
    ExitCode::FAILURE
}
