//! From bytes, however an editor or shell saved them, to text with `\n` line ends.

use crate::Cause;

const BYTE_ORDER_MARK: char = '\u{feff}';
pub(crate) const NO_BREAK_SPACE: char = '\u{a0}';
/// DOS tools end a file with Ctrl-Z.
const END_OF_FILE: char = '\u{1a}';

pub(crate) struct Text {
    pub(crate) content: String,
    /// Some bytes were replaced by U+FFFD. That is harmless in a comment, and only there.
    pub(crate) lossy: bool,
}

pub(crate) fn decode(bytes: &[u8]) -> Result<Text, Cause> {
    // A document starts with ASCII, so without a mark the zero bytes give the encoding away.
    let decoded = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [1..=0x7f, 0, 0, 0, ..] => utf32(bytes, u32::from_le_bytes),
        [0, 0, 0xfe, 0xff, ..] | [0, 0, 0, 1..=0x7f, ..] => utf32(bytes, u32::from_be_bytes),
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes),
        _ => Text {
            content: String::from_utf8_lossy(bytes).into_owned(),
            lossy: str::from_utf8(bytes).is_err(),
        },
    };
    let content = decoded.content.trim_end_matches(['\0', END_OF_FILE]);
    if content.contains('\0') {
        return Err(Cause::Binary);
    }
    Ok(Text { content: tidy_lines(content), lossy: decoded.lossy })
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Text {
    collect(char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit)).map(Result::ok))
}

fn utf32(bytes: &[u8], unit: fn([u8; 4]) -> u32) -> Text {
    collect(bytes.as_chunks().0.iter().copied().map(unit).map(char::from_u32))
}

fn collect(characters: impl Iterator<Item = Option<char>>) -> Text {
    let mut lossy = false;
    let content = characters
        .inspect(|character| lossy |= character.is_none())
        .map(|character| character.unwrap_or(char::REPLACEMENT_CHARACTER))
        .collect();
    Text { content, lossy }
}

fn tidy_lines(content: &str) -> String {
    // Converting a file to CRLF twice doubles the carriage return.
    let content = content.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
    let is_json = content.trim_start_matches(BYTE_ORDER_MARK).trim_start().starts_with(['{', '[']);
    // Text pasted from a web page is indented with no-break spaces, which YAML takes as part of the key.
    let indents = |c| c == ' ' || c == NO_BREAK_SPACE || (is_json && c == '\t');
    let mut tidy = String::with_capacity(content.len());
    for line in content.split_inclusive('\n') {
        // Each part of a concatenated file brings its own mark.
        let line = line.trim_start_matches(BYTE_ORDER_MARK);
        tidy.extend(line.chars().take_while(|&c| indents(c)).map(|_| ' '));
        tidy.push_str(line.trim_start_matches(indents));
    }
    tidy
}
