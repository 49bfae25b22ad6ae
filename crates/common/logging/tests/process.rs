//! The logger is global and writes to the real standard error, so each test runs itself again as a child.
#![allow(clippy::unwrap_used)]

use std::process::{Command, Output, Stdio};

use logging::{Format, Settings};

const CHILD: &str = "NODEGATE_LOGGING_CHILD";

/// In the parent, returns the child's output. In the child, logs and returns nothing.
fn run_child(test: &str, stderr: Stdio) -> Option<Output> {
    if std::env::var_os(CHILD).is_none() {
        let mut child = Command::new(std::env::current_exe().unwrap());
        return Some(child.args(["--exact", test]).env(CHILD, "1").stderr(stderr).output().unwrap());
    }
    let error = std::io::Error::other("no route");
    for settings in
        [Settings::default(), Settings { format: Format::Json, verbosity: 2, ..Settings::default() }]
    {
        logging::init(&settings);
        tracing::debug!(ratio = f64::NAN, "Detail");
        tracing::error!(err = &error as &dyn std::error::Error, name = %"a\nb", tries = 2, "Gave up");
    }
    None
}

#[test]
fn format_and_verbosity_change_after_start() {
    let Some(output) = run_child("format_and_verbosity_change_after_start", Stdio::piped()) else { return };
    let log = String::from_utf8(output.stderr).unwrap();
    let [text, debug, error] = log.lines().collect::<Vec<_>>()[..] else { panic!("{log}") };
    assert!(text.starts_with('E'), "{text}");
    assert!(text.ends_with(r#"] "Gave up" err="no route" name="a\nb" tries=2"#), "{text}");
    let [debug, error] = [debug, error].map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    assert_eq!((&debug["v"], &debug["ratio"]), (&2.into(), &"NaN".into()));
    assert_eq!((&error["name"], error.get("v")), (&"a\nb".into(), None));
}

#[test]
fn a_closed_standard_error_is_survived() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let Some(output) = run_child("a_closed_standard_error_is_survived", writer.into()) else { return };
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}
