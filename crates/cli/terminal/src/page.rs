//! Lines of output, wrapped to 80 columns and coloured.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::ops::ControlFlow;

use anstyle::AnsiColor;
use textwrap::core::display_width;

use crate::text::printable;

/// The width to which text is wrapped. A command, or one long word such as a URL, may exceed it.
pub const WIDTH: usize = 80;
/// Stands for a space at which a line must not break. [`printable`] escapes it, so no input contains one.
const NO_BREAK_SPACE: &str = "\u{a0}";

/// What a piece of text means, shown as a colour on a terminal that has colours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// Ordinary text.
    Plain,
    /// A title.
    Strong,
    /// Success.
    Good,
    /// A warning.
    Warning,
    /// A failure.
    Bad,
    /// A side note.
    Faint,
}

impl Style {
    fn apply(self, text: &str) -> String {
        let style = match self {
            Self::Plain => anstyle::Style::new(),
            Self::Strong => anstyle::Style::new().bold(),
            Self::Faint => anstyle::Style::new().dimmed(),
            Self::Good => AnsiColor::Green.on_default(),
            Self::Warning => AnsiColor::Yellow.on_default(),
            Self::Bad => AnsiColor::Red.on_default(),
        };
        format!("{style}{text}{style:#}")
    }
}

/// Output that is being put together. Text between backquotes is a command, and stays on one line.
#[derive(Default)]
pub struct Page(String);

impl Page {
    /// Adds an empty line.
    pub fn blank(&mut self) {
        self.0.push('\n');
    }

    /// Adds one line that is never wrapped, such as a command to paste or a line of a diff.
    pub fn verbatim(&mut self, indent: usize, line: impl Display) {
        self.0 += &format!("{:indent$}{}\n", "", printable(&line.to_string()));
    }

    /// Adds a row of a table, which is never wrapped.
    pub fn row(&mut self, style: Style, row: &str) {
        self.0 += &format!("{}\n", style.apply(&printable(row)));
    }

    /// Adds `text` after `indent` spaces. Lines after the first are indented by two more.
    pub fn line(&mut self, indent: usize, text: impl Display) {
        self.styled(indent, Style::Plain, text);
    }

    /// Like [`Self::line`], in a style.
    pub fn styled(&mut self, indent: usize, style: Style, text: impl Display) {
        self.hanging([&" ".repeat(indent), &" ".repeat(indent + 2)], style, text);
    }

    /// Adds `text` with every line indented alike.
    pub fn paragraph(&mut self, indent: usize, text: impl Display) {
        self.hanging([&" ".repeat(indent); 2], Style::Plain, text);
    }

    /// Adds `label` in `style`, and `text` in a column beside it. Pad labels to align their columns.
    pub fn labelled(&mut self, indent: usize, style: Style, label: &str, text: impl Display) {
        let first = format!("{:indent$}{} ", "", style.apply(&printable(label)));
        self.hanging([&first, &" ".repeat(display_width(&first))], Style::Plain, text);
    }

    /// Like [`Self::labelled`], but a line break in `text` starts a new line instead of being escaped.
    pub fn labelled_lines(&mut self, indent: usize, style: Style, label: &str, text: impl Display) {
        let text = text.to_string();
        let (first, rest) = text.split_once('\n').unwrap_or((&text, ""));
        self.labelled(indent, style, label, first);
        rest.lines().for_each(|line| self.line(indent + display_width(label) + 1, line));
    }

    /// Adds `text` with one margin before its first line and another before the rest, as in a tree. The margins are
    /// not escaped.
    pub fn hanging(&mut self, [first, rest]: [&str; 2], style: Style, text: impl Display) {
        let text = printable(&text.to_string());
        let (mut pieces, mut joined) = (text.split('`').peekable(), String::new());
        while let Some(prose) = pieces.next() {
            joined += prose;
            match (pieces.next(), pieces.peek()) {
                (Some(command), Some(_)) => joined += &format!("`{}`", command.replace(' ', NO_BREAK_SPACE)),
                (Some(unclosed), None) => joined += &format!("`{unclosed}"),
                (None, _) => {}
            }
        }
        let options = textwrap::Options::new(WIDTH)
            .initial_indent(first)
            .subsequent_indent(rest)
            .word_splitter(textwrap::WordSplitter::NoHyphenation)
            .break_words(false);
        for (index, line) in textwrap::wrap(&joined, options).iter().enumerate() {
            let margin = if index == 0 { first } else { rest };
            // textwrap leaves the margin off an empty line.
            let line = line.strip_prefix(margin).unwrap_or(line);
            self.0 += &format!("{margin}{}\n", style.apply(&line.replace(NO_BREAK_SPACE, " ")));
        }
    }

    /// Adds `text` between empty lines.
    pub fn heading(&mut self, text: impl Display) {
        self.blank();
        self.styled(0, Style::Strong, text);
        self.blank();
    }

    /// The text without colours.
    pub fn to_plain(&self) -> String {
        anstream::adapter::strip_str(&self.0).to_string()
    }

    /// A page with what `draw` writes on it.
    pub fn of(draw: impl FnOnce(&mut Self)) -> Self {
        let mut page = Self::default();
        draw(&mut page);
        page
    }

    /// Writes to standard output. It is no error if the reader, such as `head`, has stopped reading.
    pub fn print(&self) -> io::Result<()> {
        self.print_more().map(drop)
    }

    /// The same for a command that goes on. It breaks once the reader has stopped.
    pub fn print_more(&self) -> io::Result<ControlFlow<()>> {
        match anstream::stdout().lock().write_all(self.0.as_bytes()) {
            Ok(()) => Ok(ControlFlow::Continue(())),
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(ControlFlow::Break(())),
            Err(error) => Err(io::Error::other(format!("cannot write the output: {error}"))),
        }
    }

    /// Writes to standard error. A failure is ignored, since there is nowhere left to report it.
    pub fn eprint(&self) {
        let _ = anstream::stderr().lock().write_all(self.0.as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(write: impl FnOnce(&mut Page)) -> String {
        let mut page = Page::default();
        write(&mut page);
        page.to_plain()
    }

    #[test]
    fn labelled_text_wraps_within_its_column() {
        let text = "wörd ".repeat(40);
        let page = written(|page| page.labelled(4, Style::Bad, "why:", &text));
        assert!(page.lines().all(|line| line.chars().count() <= WIDTH), "{page}");
        assert!(page.lines().skip(1).all(|line| line.starts_with("         w")), "{page}");
        assert_eq!(page.replace([' ', '\n'], ""), format!("why:{}", text.replace(' ', "")));
    }

    #[test]
    fn a_command_in_a_sentence_stays_on_one_line() {
        let command = format!("`kubectl{}`", " --flag".repeat(20));
        let page = written(|page| page.line(0, format_args!("Run {command} and wait for a ` mark")));
        assert_eq!(page, format!("Run\n  {command}\n  and wait for a ` mark\n"));
    }

    #[test]
    fn an_indent_beyond_the_width_loses_no_text() {
        assert_eq!(written(|page| page.line(500, "a b c")).replace([' ', '\n'], ""), "abc");
    }

    #[test]
    fn empty_text_gives_an_empty_line() {
        assert_eq!(written(|page| page.line(2, "")).trim(), "");
    }

    #[test]
    fn escape_sequences_in_the_text_are_shown_and_not_obeyed() {
        assert_eq!(written(|page| page.styled(0, Style::Bad, "\x1b[2J")), "\\u{1b}[2J\n");
    }
}
