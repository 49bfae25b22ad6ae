//! What the operator's commands read from files and write to terminals.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::fs;
use std::path::Path;
use std::process::Command;

use ops::files;
use ops::terminal::{Page, Style, WIDTH, printable, shell_word, short_list};

fn written(write: impl FnOnce(&mut Page<'_>)) -> String {
    let mut output = Vec::new();
    write(&mut Page::new(&mut output));
    String::from_utf8(output).unwrap()
}

#[test]
fn wrapping_loses_nothing_and_fits_even_one_long_word() {
    let text = format!("{} {}", "é".repeat(200), "word ".repeat(40));
    let page = written(|page| page.labelled(4, Style::Bad, "why:", &text));
    assert!(page.lines().all(|line| line.chars().count() <= WIDTH), "{page}");
    assert!(page.lines().skip(1).all(|line| line.starts_with(&" ".repeat(9))), "{page}");
    assert_eq!(page.replace([' ', '\n'], ""), format!("why:{}", text.replace(' ', "")));
    assert_eq!(written(|page| page.line(500, &text)).replace([' ', '\n'], ""), text.replace(' ', ""));
    assert_eq!(written(|page| page.command(2, &text)), format!("  {text}\n"));
}

#[test]
fn only_what_steers_a_terminal_is_escaped() {
    assert_eq!(printable("\u{1b}[2J\n\u{9b}\u{202e}\"é\""), "\\u{1b}[2J\\n\\u{9b}\\u{202e}\"é\"");
}

#[test]
fn a_long_list_is_cut_short() {
    let lists = [0, 1, 2, 4, 5, 43].map(|length| short_list(1..=length));
    assert_eq!(lists, ["", "1", "1 and 2", "1, 2, 3 and 4", "1, 2, 3 and 2 more", "1, 2, 3 and 40 more"]);
}

#[test]
fn a_shell_reads_a_quoted_word_back() {
    assert_eq!(shell_word("kube-system/a=b"), "kube-system/a=b");
    for text in ["", "a b", "it's", "$(echo no) `echo no` * ~ \\ \"", "a\nb\u{1b}1'\u{202e}é"] {
        let word = shell_word(text);
        assert_eq!(printable(&word), word);
        let output = Command::new("bash").args(["-c", &format!("printf '<%s>' {word}")]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), format!("<{text}>"));
    }
}

fn read(folder: &Path, content: &str) -> Result<Vec<files::Object>, files::Error> {
    fs::write(folder.join("a.yaml"), content).unwrap();
    files::read(&[folder.join("a.yaml")])
}

#[test]
fn folders_documents_and_lists_are_flattened() {
    let folder = tempfile::tempdir().unwrap();
    let list = "kind: Pod\n---\nkind: List\nitems:\n- kind: Node\n- {kind: ServiceList, apiVersion: v1, items: [{a: 1}]}";
    for (name, content) in [
        ("b.YML", list),
        ("a/c.json", r#"[{"kind": "ConfigMap"}]"#),
        ("none.yaml", "kind: List\nitems: null"),
        ("values.yaml", "replicas: 2"),
        (".git/d.yaml", "kind: ["),
        ("README.md", "kind: ["),
    ] {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    std::os::unix::fs::symlink(folder.path(), folder.path().join("loop")).unwrap();
    let objects = files::read(&[folder.path().to_owned()]).unwrap();
    let root = folder.path().to_str().unwrap();
    let found = Vec::from_iter(objects.iter().map(|it| it.place().replace(root, it.kind())));
    assert_eq!(found, ["ConfigMap/a/c.json:1", "Pod/b.YML:1", "Node/b.YML:5", "Service/b.YML:6"]);
    assert_eq!(objects[3].value["apiVersion"], "v1");
}

#[test]
fn a_large_list_is_read_but_aliases_do_not_get_the_room() {
    let folder = tempfile::tempdir().unwrap();
    let item = format!("- {{kind: Node, a: [{}], b: {}}}\n", "10, ".repeat(100), "x".repeat(2000));
    let list = format!("kind: List\nitems:\n{}", item.repeat(2100));
    assert!(list.len() > yaml::MAX_BYTES);
    assert_eq!(read(folder.path(), &list).unwrap().len(), 2100);

    let levels =
        (1..7).map(|level| format!("a{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(10)));
    let error =
        read(folder.path(), &format!("kind: Pod\na0: &a0 x\n{}", String::from_iter(levels))).unwrap_err();
    assert!(error.to_string().contains("limit of 200000 values"), "{error}");
}

#[test]
fn a_bad_file_is_told_with_its_name_and_mend() {
    let folder = tempfile::tempdir().unwrap();
    for (content, phrase) in [
        ("# nothing", "a.yaml: holds no Kubernetes object"),
        ("NAME READY", "a.yaml: line 1: this is not a Kubernetes object"),
        ("kind: PodList\nitems: [7]", "line 2: this is not a Kubernetes object"),
        ("kind: daemonset", "write DaemonSet"),
        ("kind: Pod\n\"\\e\": 1\n\"\\e\": 2", "line 3: \\u{1b} comes twice"),
    ] {
        let error = read(folder.path(), content).unwrap_err().to_string();
        assert!(error.contains(phrase), "{error}");
    }
}
