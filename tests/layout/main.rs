//! The workspace's layout: which crates may depend on which, and that no files import each other in a cycle.
//!
//! These tests read `cargo metadata` and the source files, so they need no root.

mod dependencies;
mod imports;

use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

/// The output of `cargo metadata` for this workspace and this machine's platform.
static METADATA: LazyLock<Value> = LazyLock::new(|| {
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--format-version=1", "--locked", "--filter-platform=host-tuple"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .expect("start cargo");
    assert!(output.status.success(), "cargo metadata failed: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).expect("cargo prints JSON")
});

#[track_caller]
fn list<'a>(object: &'a Value, key: &str) -> &'a [Value] {
    object[key].as_array().unwrap_or_else(|| panic!("cargo metadata has no list {key}"))
}

#[track_caller]
fn text<'a>(object: &'a Value, key: &str) -> &'a str {
    object[key].as_str().unwrap_or_else(|| panic!("cargo metadata has no string {key}"))
}

/// The shortest path from `start` to a node for which `is_goal` holds. It has at least one edge, so the goal may
/// be `start` itself.
fn shortest_path<'a, I: IntoIterator<Item = &'a str>>(
    start: &'a str,
    successors: impl Fn(&str) -> I,
    is_goal: impl Fn(&str) -> bool,
) -> Option<Vec<&'a str>> {
    let mut seen = std::collections::BTreeSet::new();
    let mut paths = std::collections::VecDeque::from([vec![start]]);
    while let Some(path) = paths.pop_front() {
        for next in successors(path[path.len() - 1]).into_iter().filter(|next| seen.insert(*next)) {
            let longer = [&path[..], &[next]].concat();
            if is_goal(next) {
                return Some(longer);
            }
            paths.push_back(longer);
        }
    }
    None
}
