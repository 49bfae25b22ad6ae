//! `nodegate explain`, on files, on a real API server and against a real kernel.
//!
//! That its paths are what packets do is checked throughout `tests/services`.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

/// Makes one test of each `name: expression;`.
macro_rules! cases {
    ($($name:ident: $check:expr;)+) => {$(
        #[test]
        fn $name() {
            $check;
        }
    )+};
}

mod all;
mod dumps;
mod grouping;
mod kernel;
mod live;
mod offline;
mod problems;
mod roles;
mod targets;
mod terminal;

use std::io::Write;
use std::process::{Command, Output, Stdio};

use explain::Question;
use model::Source;
use serde_json::{Value, json};

const NODEGATE: &str = env!("CARGO_BIN_EXE_nodegate");
const SHOP: &str = include_str!("shop.yaml");

/// What the command gave.
struct Answer {
    code: i32,
    /// Its output, then its errors.
    text: String,
}

impl Answer {
    fn of(Output { status, stdout, stderr }: Output) -> Self {
        Self { code: status.code().unwrap(), text: String::from_utf8([stdout, stderr].concat()).unwrap() }
    }

    /// Checks the exit code, and that each phrase is there however it was wrapped.
    #[track_caller]
    fn is(self, code: i32, phrases: &[&str]) -> Self {
        let words: Vec<_> = self.text.split_whitespace().filter(|word| *word != "│").collect();
        for phrase in phrases {
            assert!(words.join(" ").contains(phrase), "{phrase:?} is not in:\n{}", self.text);
        }
        assert_eq!(self.code, code, "{}", self.text);
        self
    }

    #[track_caller]
    fn lacks(self, phrase: &str) -> Self {
        assert!(!self.text.contains(phrase), "{phrase:?} is in:\n{}", self.text);
        self
    }

    #[track_caller]
    fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("no JSON: {}", self.text))
    }
}

/// Runs the command on `file`, with `arguments` split at spaces.
fn explain(file: &str, arguments: &str) -> Answer {
    let mut command = Command::new(NODEGATE);
    command.arg("explain").args(arguments.split(' ')).args(["-f", "-"]).env_clear();
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // With bad arguments it reads nothing.
    let _ = child.stdin.take().unwrap().write_all(file.as_bytes());
    Answer::of(child.wait_with_output().unwrap())
}

/// The shop, with one piece of text replaced.
#[track_caller]
fn shop_with(old: &str, new: &str) -> String {
    assert!(SHOP.contains(old), "{old}");
    SHOP.replace(old, new)
}

/// For calling the library in this process.
fn source_of(objects: impl IntoIterator<Item = Value>) -> Source {
    let text = json!(Vec::from_iter(objects)).to_string();
    explain::source_from_files(files::parse(text.as_bytes(), "input").unwrap(), "default").unwrap()
}

fn about_web(node: Option<&str>) -> Question {
    let (target, node) = ("web".parse().unwrap(), node.map(str::to_owned));
    Question { target, namespace: None, node, from: None, asks_all_nodes: false, details_all_groups: true }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}
