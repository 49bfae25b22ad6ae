//! Whatever is written reads back the same, here and in kubectl.
#![allow(clippy::unwrap_used)]

use std::process::Command;

use fastrand::Rng;
use serde_json::{Value, json};

#[rustfmt::skip]
const PIECES: &[&str] = &[
    "\n", "\n", "\n", "\n\n", "\r", "\r\n", "\t", " ", "  ", "a", "word", "é", "“", "😀", "\0", "\u{1a}", "\u{1b}", "\u{7f}",
    "\u{85}", "\u{a0}", "\u{2028}", "\u{2029}", "\u{feff}", "\u{fffd}", "\u{ffff}", "#", " #", ":", ": ", "-", "- ",
    "---", "...", "?", "|", ">", "'", "\"", "\\", "&a", "*a", "!!", "%", "@", "`", "{", "}", "[", "]", ",", "<<", "=",
    "~", "null", "y", "No", "on", "true", "0", "1", "08", "0x", "0b", "0o", "FFFFFFFFFFFFFFFF", "_", ".", "e", "e9",
    ".inf", "+", "2001-12-14", "T21:59:43Z", "/",
];

fn text(random: &mut Rng) -> String {
    let text: String = (0..random.usize(..6)).map(|_| PIECES[random.usize(..PIECES.len())]).collect();
    if random.u8(..100) == 0 { text.repeat(600) } else { text }
}

/// Null is left out of mappings, where Kubernetes takes it for an absent key.
fn value(random: &mut Rng, depth: u8) -> Value {
    match random.u8(..if depth == 0 { 6 } else { 10 }) {
        0 => json!([random.i32(..), random.bool(), null, 0.25]),
        1..6 => text(random).into(),
        6..8 => (0..random.usize(..4)).map(|_| value(random, depth - 1)).collect(),
        _ => (0..random.usize(..4)).map(|_| (text(random), value(random, depth - 1))).collect(),
    }
}

#[test]
fn any_value_reads_back() {
    let mut random = Rng::with_seed(1);
    for _ in 0..5000 {
        let value = value(&mut random, 3);
        let yaml = yaml::to_yaml(&value);
        let read = yaml::documents::<Value>(yaml.as_bytes(), "").map(|mut all| all.remove(0));
        assert_eq!(read.map_err(|error| error.to_string()), Ok(value), "{yaml}");
    }
}

#[test]
fn kubectl_reads_the_same_values() {
    let mut random = Rng::with_seed(2);
    let pairs =
        PIECES.iter().flat_map(|first| PIECES.iter().map(move |second| json!([*first, *second].concat())));
    let odd = ["0b-1", "0_x1", "1:20.5", "1e999", "18446744073709551615"].map(Value::from);
    let values: Vec<_> = pairs.chain(odd).chain((0..2000).map(|_| value(&mut random, 3))).collect();
    let object =
        json!({"apiVersion": "example.com/v1", "kind": "Any", "metadata": {"name": "a"}, "spec": values});
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, yaml::to_yaml(&object)).unwrap();

    let mut kubectl = Command::new("kubectl");
    kubectl
        .args(["label", "--local", "--kubeconfig=/dev/null", "--output=json", "a=b", "-f"])
        .arg(file.path());
    let output = kubectl.output().expect("kubectl is on PATH; see scripts/prerequisites");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let read: Value = serde_json::from_slice(&output.stdout).unwrap();
    for (index, value) in values.iter().enumerate() {
        assert_eq!(&read["spec"][index], value, "{}", yaml::to_yaml(value));
    }
}
