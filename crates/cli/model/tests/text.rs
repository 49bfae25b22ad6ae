//! What the operator's commands write to terminals.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::process::Command;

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
