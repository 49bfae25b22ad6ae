//! Cuts a file into documents, since no one parser reads all that kubectl writes.

use std::ops::Range;

use serde::de::IgnoredAny;

/// `kubectl cluster-info dump` prints each container's log between these two, each followed by a title.
const LOG_START: &str = "==== START logs for ";
const LOG_END: &str = "==== END logs for ";

/// Each document's bytes in `text`, and its first line. Containers' logs are left out.
pub(crate) fn documents(text: &str) -> impl Iterator<Item = (Range<usize>, usize)> {
    let (mut start, mut line) = (0, 1);
    std::iter::from_fn(move || {
        while start < text.len() {
            let rest = &text[start..];
            let log_length = log_length(rest);
            let length = log_length.or_else(|| json_length(rest)).unwrap_or_else(|| yaml_length(rest));
            let document = (start..start + length, line);
            start += length;
            // As in the YAML parser, a carriage return without a newline ends a line too.
            let returns =
                rest[..length].match_indices('\r').filter(|&(at, _)| !rest[at..].starts_with("\r\n"));
            line += rest[..length].matches('\n').count() + returns.count();
            if log_length.is_none() {
                return Some(document);
            }
        }
        None
    })
}

/// The length of the log that `text` starts with, if it starts with one.
fn log_length(text: &str) -> Option<usize> {
    let title = text.strip_prefix(LOG_START)?.lines().next()?;
    // A log need not end with a newline, and a dump that was interrupted has no end marker.
    let end = format!("{LOG_END}{title}");
    Some(text.find(&end).map_or(text.len(), |position| position + end.len()))
}

/// The length of the JSON value that `text` starts with, if another one follows it.
fn json_length(text: &str) -> Option<usize> {
    let is_json =
        |text: &str| text.trim_start_matches(['\u{feff}', ' ', '\t', '\r', '\n']).starts_with(['{', '[']);
    // Each part of a concatenated file may bring its own byte-order mark.
    let unmarked = text.trim_start_matches('\u{feff}');
    let mut values = serde_json::Deserializer::from_str(unmarked).into_iter::<IgnoredAny>();
    is_json(text).then(|| values.next())??.ok()?;
    let rest = unmarked[values.byte_offset()..].trim_ascii_start();
    is_json(rest).then_some(text.len() - rest.len())
}

/// The length of `text` up to the next YAML document or log.
fn yaml_length(text: &str) -> usize {
    let is_marker = |line: &str, marker| {
        line.strip_prefix(marker).is_some_and(|it: &str| it.chars().next().is_none_or(char::is_whitespace))
    };
    let (mut length, mut has_content) = (0, false);
    for line in text.split_inclusive(['\n', '\r']) {
        let unmarked = line.trim_start_matches('\u{feff}');
        if (has_content && is_marker(unmarked, "---")) || (length > 0 && line.starts_with(LOG_START)) {
            break;
        }
        length += line.len();
        if is_marker(line, "...") {
            break;
        }
        // A directive such as `%YAML 1.1` belongs with the `---` that follows it.
        has_content = has_content || !unmarked.trim_start().chars().next().is_none_or(|c| "%#".contains(c));
    }
    length
}
