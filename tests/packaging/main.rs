//! The image, the release archive and the shell completions, each checked with the program that consumes it.

mod completions;
mod image;
mod notices;
mod release;

use std::path::Path;
use std::process::Command;

const NODEGATE: &str = env!("CARGO_BIN_EXE_nodegate");
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A command that runs `scripts/NAME` in `folder`.
fn script(name: &str, folder: &Path) -> Command {
    let mut command = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts").join(name));
    command.current_dir(folder).env_remove("SOURCE_DATE_EPOCH");
    command
}

/// Runs a shell script in `folder`. It must succeed.
#[track_caller]
fn shell(folder: &Path, script: &str) -> String {
    succeed(Command::new("bash").args(["-euo", "pipefail", "-c", script]).current_dir(folder))
}

/// Runs a command that must succeed, and returns its standard output.
#[track_caller]
fn succeed(command: &mut Command) -> String {
    let output = command.output().expect("scripts/prerequisites installs every program");
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
}

#[track_caller]
fn assert_refused(command: &mut Command, status: i32, message: &str) {
    let output = command.output().expect("start a script");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{command:?}: {errors}");
    assert!(errors.contains(message) && output.stdout.is_empty(), "{command:?}: {errors}");
}
