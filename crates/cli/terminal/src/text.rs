//! Helpers for messages: escaping, plurals and shortened lists.

use std::fmt::Display;

/// Escapes every character that could control a terminal, is invisible, or reorders text.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_printable(c) { escaped.push(c) } else { escaped.extend(c.escape_debug()) }
    }
    escaped
}

/// The same for a JSON text, which stays JSON. Its own escaping leaves some of those characters in.
pub fn printable_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if c == '\n' || is_printable(c) {
            escaped.push(c);
        } else {
            escaped.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        }
    }
    escaped
}

pub(crate) fn is_printable(c: char) -> bool {
    "\"'\\".contains(c) || c.escape_debug().len() == 1
}

/// "1 pod", "2 pods".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// "a", "a and b", "a, b, c and 40 more". A fourth name is shown rather than "1 more".
pub fn short_list(names: impl IntoIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 3;
    let mut names = names.into_iter();
    let mut shown: Vec<_> = names.by_ref().take(SHOWN + 1).map(|name| name.to_string()).collect();
    if let more @ 1.. = names.count() {
        shown[SHOWN] = format!("{} more", more + 1);
    }
    match shown.split_last() {
        Some((last, others @ [_, ..])) => format!("{} and {last}", others.join(", ")),
        _ => shown.concat(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_controls_a_terminal_is_escaped() {
        assert_eq!(printable("\u{1b}[2J\n\u{9b}\u{202e}\"é\""), "\\u{1b}[2J\\n\\u{9b}\\u{202e}\"é\"");
    }

    #[test]
    fn a_long_list_is_cut_short() {
        let lists = [0, 1, 2, 4, 5, 43].map(|length| short_list(1..=length));
        assert_eq!(lists, ["", "1", "1 and 2", "1, 2, 3 and 4", "1, 2, 3 and 2 more", "1, 2, 3 and 40 more"]);
    }

    #[test]
    fn json_is_escaped_as_json() {
        assert_eq!(printable_json("[\n\"é\u{9b}\u{202e}\"]"), "[\n\"é\\u009b\\u202e\"]");
    }
}
