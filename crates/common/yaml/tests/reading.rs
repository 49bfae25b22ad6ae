//! Files as people save them, and files that must be refused.
#![allow(clippy::unwrap_used)]

use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};
use yaml::tree::{Duplicate, Node};
use yaml::{Cause, MAX_DEPTH, Source};

fn parse(bytes: &[u8], name: &str) -> Result<Vec<Node>, yaml::Error> {
    Source::new(bytes, name).documents()
}

fn first(text: impl AsRef<[u8]>) -> Node {
    parse(text.as_ref(), "file").unwrap().remove(0)
}

fn as_json(text: impl AsRef<[u8]>) -> Value {
    first(text).deserialize().unwrap()
}

fn refusal(text: impl AsRef<[u8]>) -> yaml::Error {
    parse(text.as_ref(), "file").unwrap_err()
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn utf8_and_marked_utf16_give_the_same_tree_and_lines_with_any_line_end() {
    let yaml = "# café\nname: nœud\nlist:\n  - 1\n";
    let json = "{\n\t\"name\":\t\"n\\u0153ud\",\n\t\"list\": [\n\t\t1]\n}\n";
    for source in [yaml, json] {
        for line_end in ["\n", "\r\n", "\r"] {
            let text = source.replace('\n', line_end);
            let marked = format!("\u{feff}{text}");
            let wide = [u16::to_le_bytes, u16::to_be_bytes].map(|order| utf16(&marked, order));
            for bytes in wide.into_iter().chain([text.clone().into(), marked.into()]) {
                assert_eq!(as_json(&bytes), json!({"name": "nœud", "list": [1]}), "{text:?}");
                assert_eq!(first(&bytes).get("list").unwrap().items()[0].line, 4, "{text:?}");
            }
        }
    }
}

#[test]
fn utf16_without_a_mark_and_utf32_are_refused_by_name() {
    let utf32 = "\u{feff}a: 1".chars().map(u32::from).flat_map(u32::to_le_bytes).collect();
    for bytes in [utf16("a: é", u16::to_le_bytes), utf16("a: 1", u16::to_be_bytes), utf32] {
        assert!(refusal(bytes).to_string().contains("UTF-32, or UTF-16 without a byte-order mark"));
    }
}

#[test]
fn a_legacy_code_page_is_refused_with_its_line() {
    for bytes in [b"a: 1\nb: caf\xe9".as_slice(), b"a: 1\n# caf\xe9"] {
        let error = refusal(bytes);
        assert!(matches!((error.line(), error.cause()), (Some(2), Cause::Encoding)), "{error}");
    }
}

#[test]
fn text_that_only_looks_like_another_type_keeps_its_spelling() {
    assert_eq!(as_json("é: [1234e567, yEs, 'yes', YES]"), json!({"é": ["1234e567", "yEs", "yes", true]}));
}

#[test]
fn json_may_hold_the_control_characters_that_kubectl_leaves_unescaped() {
    assert_eq!(as_json("[\"a\u{7f}\u{85}\u{9b}b\"]"), json!(["a\u{7f}\u{85}\u{9b}b"]));
}

#[test]
fn empty_documents_are_left_out() {
    let documents = parse("---\n# none\n---\na: 1\n...\n\u{feff}---\nb: 2\n---\n".as_bytes(), "file");
    assert_eq!(documents.unwrap().iter().map(|node| node.line).collect::<Vec<_>>(), [4, 7]);
    assert!(parse(b"", "file").unwrap().is_empty());
}

#[test]
fn scalars_get_the_types_that_kubernetes_gives_them() {
    assert_eq!(
        as_json(
            "[on, No, 'on', tRue, ~, 010, 0x1F, -0b11, 1_000, 1e3, 5.0, .5, 09, 1:30, 1.2.3, -inf, 0x-1]"
        ),
        json!([
            true, false, "on", "tRue", null, 8, 31, -3, 1000, 1000, 5, 0.5, 9, "1:30", "1.2.3", "-inf",
            "0x-1"
        ])
    );
    assert_eq!(
        as_json("[!!str 1, !!int '1', !!binary aGk=, 2020-01-01]"),
        json!(["1", 1, "hi", "2020-01-01"])
    );
}

#[test]
fn merges_apply_in_order_and_are_not_duplicates() {
    let root = first("a: &a {p: 1, q: 1}\nb: &b {q: 2, r: 2}\nc: {r: 0, <<: [*a, *b], p: 3}");
    let merged = root.get("c").unwrap();
    assert_eq!(merged.deserialize::<Value>().unwrap(), json!({"p": 3, "q": 1, "r": 2}));
    assert_eq!(merged.duplicates(), []);
}

#[test]
fn the_last_duplicate_wins_and_both_lines_are_kept() {
    let root = first("a: one\nb: 2\na: three");
    assert_eq!(root.get("a").unwrap().as_str(), Some("three"));
    assert_eq!(root.duplicates(), [Duplicate { key: "a".into(), dropped_line: 1, line: 3 }]);
}

#[test]
fn an_embedded_file_keeps_the_outer_line_numbers() {
    let text = "block: |\n\n  a: 1\n  b: 2\nquoted: \"a: 1\\nb: 2\"\ntight: |-\n  a: 1\n  b: 2";
    let (source, root) = (Source::new(text.as_bytes(), "file"), first(text));
    let line_of_b =
        |key| source.embedded(root.get(key).unwrap()).documents().unwrap()[0].get("b").unwrap().line;
    assert_eq!(["block", "quoted", "tight"].map(line_of_b), [4, 5, 8]);
}

fn alias_chain(copies: usize, levels: usize) -> String {
    let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(copies));
    format!("a0: &a0 x\n{}", (1..levels).map(level).collect::<String>())
}

#[test]
fn nesting_past_the_limit_is_refused() {
    let test = || {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert_eq!(first(nested(MAX_DEPTH)).items().len(), 1);
        for text in [nested(MAX_DEPTH + 1), nested(100_000), "- ".repeat(100_000), alias_chain(1, 100)] {
            assert!(matches!(refusal(text).cause(), Cause::TooDeep));
        }
    };
    // Unoptimised, the parser takes 40 KiB of stack for each level. So this needs a main thread's stack.
    std::thread::Builder::new().stack_size(8 << 20).spawn(test).unwrap().join().unwrap();
}

#[test]
fn files_past_a_limit_of_size_are_refused() {
    let long_copies = format!("a: &a {}\nb: [{}]", "x".repeat(10_000), "*a,".repeat(1000));
    for text in [alias_chain(9, 12), long_copies] {
        assert!(matches!(refusal(text).cause(), Cause::TooManyValues | Cause::TooManyAliases));
    }
    assert!(matches!(refusal("&a [*a]").cause(), Cause::Syntax(_)));
    assert!(matches!(refusal(b"\x7fELF\x02\0\0\x01").cause(), Cause::Binary));
    assert!(matches!(yaml::read_file(Path::new("/dev/zero")).unwrap_err().cause(), Cause::TooLarge(_)));
}

#[test]
fn an_unreadable_path_is_named_with_its_cause() {
    let directory = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("gone", directory.path().join("link")).unwrap();
    for (name, cause) in [("absent", "no such file"), ("link", "is a symbolic link"), ("", "is a directory")]
    {
        let path = directory.path().join(name);
        let message = yaml::read_file(&path).unwrap_err().to_string();
        assert!(message.starts_with(&format!("{}: {cause}", path.display())), "{message}");
    }
}

#[test]
fn syntax_errors_give_the_line_and_never_the_text() {
    for line in
        ["b: \"hunter2", "b: *hunter2", "b: hunter2: x", "b: @hunter2", "b: {{ hunter2 }}", "\tb: hunter2"]
    {
        let message = refusal(format!("a:\n{line}")).to_string();
        assert!(message.starts_with("file:2: ") && !message.contains("hunter2"), "{message}");
    }
    assert!(!format!("{:?}", first("token: hunter2")).contains("hunter2"));
}

#[test]
fn mistakes_of_pasting_are_named() {
    for (text, line, cause) in [
        ("```yaml\na: 1\n```", 1, "Markdown code fence"),
        ("a:\u{a0}1\nb: 2", 1, "no-break space"),
        ("a:\n\u{a0}\u{a0}b: 1", 2, "no-break space"),
        ("a:\n  b: 1\n\u{a0}\u{a0}- c", 3, "no-break space"),
        ("{\n“a”: 1}", 2, "typographic quotes"),
        ("a: “b: c”", 1, "typographic quotes"),
        ("a:\n\tb: 1", 2, "a tab"),
        ("// note\n{\n\"a\": 1}", 1, "comments"),
    ] {
        let error = refusal(text);
        assert!(error.line() == Some(line) && error.to_string().contains(cause), "{text:?}: {error}");
    }
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct User {
    name: String,
    admin: bool,
    shell: Option<Shell>,
    friends: Vec<User>,
}

#[derive(Debug, Deserialize, PartialEq)]
enum Shell {
    Bash,
}

#[test]
fn null_counts_as_absent() {
    let root = first("name:\nfriends: null\nshell: Bash");
    assert_eq!(root.deserialize(), Ok(User { shell: Some(Shell::Bash), ..User::default() }));
    assert!(root.get("name").is_none());
}

#[test]
fn field_errors_give_line_path_and_expectation_without_the_value() {
    for (field, expected) in [
        ("admin: hunter2", "admin: expected a boolean without quotes, found a string"),
        ("name: 1234", "name: expected a string, found a number; put it in quotes"),
        ("shell: hunter2", "shell: expected one of Bash"),
        ("friends: [[hunter2]]", "friends[0]: expected a mapping, found a list"),
    ] {
        let error = first(format!("friends:\n- {field}")).deserialize::<User>().unwrap_err();
        assert_eq!(error.to_string(), format!("line 2: friends[0].{expected}"));
    }
}

#[test]
fn damaged_files_are_read_or_refused_with_a_line_inside_the_file() {
    let seed = b"a: &x {b: [1, 0x2, 'c']}\nd:\n  <<: *x\n  e: |\n    f: !!binary aGk=\n---\n- \"\\u00e9\"\n";
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let mut bytes = seed.to_vec();
        for _ in 0..random.usize(1..5) {
            let byte = if random.bool() { random.u8(..) } else { seed[random.usize(..seed.len())] };
            bytes[random.usize(..seed.len())] = byte;
        }
        let lines = 1..=2 + bytes.iter().filter(|byte| b"\r\n".contains(byte)).count();
        match parse(&bytes, "file") {
            Ok(documents) => assert!(documents.iter().all(|node| lines.contains(&node.line))),
            Err(error) => assert!(error.line().is_none_or(|line| lines.contains(&line)), "{error}"),
        }
    }
}
