//! Decodes a file and runs the parser on it.

use std::borrow::Cow;
use std::ops::Range;

use serde::de::{DeserializeSeed, IgnoredAny};

use crate::error::{Cause, Error};
use crate::limits::{MAX_BYTES, MAX_NODES, parser_options};
use crate::parsed::Parsed;
use crate::tree::Node;

/// The text of a file or of a part of one, with the name and the line numbers that errors give for it.
pub struct Source<'a> {
    text: Cow<'a, str>,
    name: &'a str,
    first_line: usize,
    /// Whether all of `text` is on `first_line` of the file, as a quoted string with `\n` escapes is.
    is_one_line: bool,
    /// Whether the decoder met invalid bytes. It marks each such place in `text` with U+FFFD.
    has_invalid_bytes: bool,
}

impl<'a> Source<'a> {
    /// Decodes UTF-8, or UTF-16 with a byte-order mark. Invalid bytes are reported by the methods that parse.
    pub fn new(bytes: &'a [u8], name: &'a str) -> Self {
        let (text, _, has_invalid_bytes) = encoding_rs::UTF_8.decode(bytes);
        Self { text: escape_json_controls(text), name, first_line: 1, is_one_line: false, has_invalid_bytes }
    }

    /// The decoded text.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The bytes `range` of [`Self::text`], which start on line `first_line` of the file.
    pub fn part(&self, range: Range<usize>, first_line: usize) -> Source<'_> {
        Source {
            text: escape_json_controls(self.text.get(range).unwrap_or_default().into()),
            first_line,
            ..*self
        }
    }

    /// The file inside a string of this one, such as a ConfigMap's value. Lines remain those of this file.
    pub fn embedded<'b>(&'b self, string: &'b Node) -> Source<'b> {
        // A `|` block starts at its first text, and its lines are the ends of this file's lines.
        let text = string.as_str().unwrap_or_default().trim_start_matches('\n');
        let outer_lines = self.text.lines().skip(string.line.saturating_sub(self.first_line));
        let is_one_line = !outer_lines.zip(text.lines()).all(|(outer, inner)| outer.ends_with(inner));
        Source { text: text.into(), first_line: string.line, is_one_line, ..*self }
    }

    /// Parses a text of up to [`MAX_BYTES`] and [`MAX_NODES`]. Empty documents are left out.
    pub fn documents(&self) -> Result<Vec<Node>, Error> {
        self.check_encoding()?;
        if self.text.len() > MAX_BYTES {
            return Err(Error::new(self.name, None, Cause::TooLarge(MAX_BYTES)));
        }
        let options = parser_options(self.text.len(), MAX_NODES);
        let documents = serde_saphyr::from_multiple_with_options(&self.text, options);
        documents.map_err(|error| self.explain(&error))?.into_iter().map(|it| self.resolve(it)).collect()
    }

    /// Gives one document of any size to `seed`, which can read it a [`Parsed`] value at a time.
    pub fn stream<'de, S: DeserializeSeed<'de>>(&'de self, seed: S) -> Result<S::Value, Error> {
        self.check_encoding()?;
        let options = parser_options(self.text.len(), usize::MAX);
        serde_saphyr::with_deserializer_from_str_with_options(&self.text, options, |it| seed.deserialize(it))
            .map_err(|error| self.explain(&error))
    }

    /// Turns a value that was parsed from this text into a tree.
    pub fn resolve(&self, parsed: Parsed) -> Result<Node, Error> {
        parsed
            .resolve(&self.text, &|line| self.in_file(line))
            .map_err(|(line, it)| Error::new(self.name, Some(line), it))
    }

    /// Converts a line of `text` to a line of the file.
    fn in_file(&self, line: usize) -> usize {
        self.first_line + if self.is_one_line { 0 } else { line.saturating_sub(1) }
    }

    fn check_encoding(&self) -> Result<(), Error> {
        if self.text.contains('\0') {
            return Err(Error::new(self.name, None, Cause::Binary));
        }
        if self.has_invalid_bytes
            && let Some((before, _)) = self.text.split_once(char::REPLACEMENT_CHARACTER)
        {
            return Err(Error::new(
                self.name,
                Some(self.first_line + before.matches('\n').count()),
                Cause::Encoding,
            ));
        }
        Ok(())
    }

    fn explain(&self, error: &serde_saphyr::Error) -> Error {
        let line = error.location().map(|location| location.line() as usize).filter(|&line| line > 0);
        let (line, cause) = match (line, Cause::from_library(error)) {
            // The parser notices a mistake of pasting up to two lines late, and describes it badly.
            (Some(last), cause @ Cause::Syntax(_)) => {
                let mut suspects = (1..=last).zip(self.text.lines()).skip(last.saturating_sub(3));
                suspects
                    .find_map(|(line, text)| Some((Some(line), Cause::pasted(text)?)))
                    .unwrap_or((line, cause))
            }
            other => other,
        };
        Error::new(self.name, line.map(|line| self.in_file(line)), cause)
    }
}

/// JSON strings may hold some control characters that the YAML parser refuses, and `kubectl get -o json`
/// writes them unescaped. In valid JSON they are given escapes, which changes no value.
fn escape_json_controls(text: Cow<'_, str>) -> Cow<'_, str> {
    let is_refused = |c| matches!(c, '\u{7f}'..='\u{9f}' | '\u{fffe}' | '\u{ffff}');
    if !text.trim_ascii_start().starts_with(['{', '['])
        || !text.contains(is_refused)
        || serde_json::from_str::<IgnoredAny>(&text).is_err()
    {
        return text;
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_refused(c) { escaped += &format!("\\u{:04x}", u32::from(c)) } else { escaped.push(c) }
    }
    escaped.into()
}
