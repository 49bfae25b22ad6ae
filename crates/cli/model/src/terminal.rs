//! Text for a terminal of 80 columns. Whatever a [`Page`] is given is escaped, so it may come from a cluster.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};

/// The columns that a wrapped line may use.
pub const WIDTH: usize = 80;
/// The columns left for text however deep the indent, so that wrapping always advances.
const NARROWEST: usize = 20;

/// What a piece of text means, shown as a colour where there are any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// Ordinary text.
    Plain,
    /// A title.
    Strong,
    /// All is well.
    Good,
    /// Worth a look.
    Warning,
    /// Broken.
    Bad,
    /// An aside.
    Faint,
}

/// Where a command writes. The first failure ends the output, and [`Self::finish`] reports it.
pub struct Page<'a> {
    output: &'a mut dyn Write,
    has_colour: bool,
    outcome: io::Result<()>,
}

impl<'a> Page<'a> {
    /// A page without colour.
    pub fn new(output: &'a mut dyn Write) -> Self {
        Self { output, has_colour: false, outcome: Ok(()) }
    }

    /// A page with colour if `output` is a terminal, `NO_COLOR` is unset or empty, and `TERM` is not `dumb`.
    pub fn for_terminal(output: &'a mut (impl Write + IsTerminal)) -> Self {
        let is_refused = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        Self { has_colour: output.is_terminal() && !is_refused, ..Self::new(output) }
    }

    /// Writes one line, however long.
    pub fn verbatim(&mut self, line: &str) {
        self.write(&printable(line));
    }

    /// Writes an empty line.
    pub fn blank(&mut self) {
        self.write("");
    }

    /// Writes a command to paste, which is never wrapped. Quote its arguments with [`shell_word`].
    pub fn command(&mut self, indent: usize, command: impl Display) {
        self.verbatim(&format!("{:indent$}{command}", ""));
    }

    /// Writes `text` after `indent` spaces, and whatever does not fit two further in.
    pub fn line(&mut self, indent: usize, text: impl Display) {
        self.styled(indent, Style::Plain, text);
    }

    /// Like [`Self::line`], in a style.
    pub fn styled(&mut self, indent: usize, style: Style, text: impl Display) {
        self.hanging([&" ".repeat(indent), &" ".repeat(indent + 2)], style, text);
    }

    /// Like [`Self::line`], but it breaks before a brace if it can: an nftables element reads best in one piece.
    pub fn statement(&mut self, indent: usize, text: impl Display) {
        let text = printable(&text.to_string());
        for (index, line) in wrap(&text, [indent, indent + 2], " { ").into_iter().enumerate() {
            self.command(if index == 0 { indent } else { indent + 2 }, line);
        }
    }

    /// Writes every line of `text` after `indent` spaces.
    pub fn paragraph(&mut self, indent: usize, text: impl Display) {
        self.hanging([&" ".repeat(indent); 2], Style::Plain, text);
    }

    /// Writes `label` in `style`, a space, and `text` in a column of its own. Pad labels to align them.
    pub fn labelled(&mut self, indent: usize, style: Style, label: &str, text: impl Display) {
        let label = printable(label);
        let column = indent + label.chars().count() + 1;
        let first = format!("{:indent$}{} ", "", self.paint(style, &label));
        self.wrapped([&first, &" ".repeat(column)], [column; 2], Style::Plain, text);
    }

    /// Like [`Self::labelled`], for a text of several lines.
    pub fn labelled_lines(&mut self, indent: usize, style: Style, label: &str, text: impl Display) {
        let text = text.to_string();
        let (first, rest) = text.split_once('\n').unwrap_or((&text, ""));
        self.labelled(indent, style, label, first);
        rest.lines().for_each(|line| self.line(indent + label.chars().count() + 1, line));
    }

    /// Writes the first line of `text` after one margin and the rest after the other, as a tree needs.
    pub fn hanging(&mut self, margins: [&str; 2], style: Style, text: impl Display) {
        let [first, rest] = margins.map(printable);
        self.wrapped([&first, &rest], [first.chars().count(), rest.chars().count()], style, text);
    }

    /// Writes `text` between empty lines.
    pub fn heading(&mut self, text: impl Display) {
        self.blank();
        self.styled(0, Style::Strong, text);
        self.blank();
    }

    /// Flushes the output. A reader that has had enough, such as `head`, is no error.
    pub fn finish(self) -> io::Result<()> {
        let outcome = self.outcome.and_then(|()| self.output.flush());
        outcome.or_else(|error| if error.kind() == ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
    }

    fn wrapped(&mut self, margins: [&str; 2], columns: [usize; 2], style: Style, text: impl Display) {
        let text = printable(&text.to_string());
        for (index, line) in wrap(&text, columns, " ").into_iter().enumerate() {
            self.write(&format!("{}{}", margins[index.min(1)], self.paint(style, line)));
        }
    }

    fn paint<'t>(&self, style: Style, text: &'t str) -> Cow<'t, str> {
        let code = match style {
            _ if !self.has_colour => return text.into(),
            Style::Plain => return text.into(),
            Style::Strong => 1,
            Style::Faint => 2,
            Style::Bad => 31,
            Style::Good => 32,
            Style::Warning => 33,
        };
        format!("\x1b[{code}m{text}\x1b[0m").into()
    }

    fn write(&mut self, line: &str) {
        if self.outcome.is_ok() {
            self.outcome = writeln!(self.output, "{line}");
        }
    }
}

/// Cuts `text` to fit after the margin of its first line and that of the others, before `best_break` if it can.
fn wrap<'t>(text: &'t str, margins: [usize; 2], best_break: &str) -> Vec<&'t str> {
    let room = |line: usize| WIDTH.saturating_sub(margins[line.min(1)]).max(NARROWEST);
    let (mut lines, mut rest) = (Vec::new(), text);
    while let Some((overflow, _)) = rest.char_indices().nth(room(lines.len())) {
        let fitting = &rest[..overflow];
        let end = fitting.rfind(best_break).or_else(|| fitting.rfind(' ')).unwrap_or(overflow);
        lines.push(rest[..end].trim_end());
        rest = rest[end..].trim_start();
    }
    lines.push(rest);
    lines
}

/// Escapes whatever could steer a terminal: control characters, and those that are invisible or reorder text.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_harmless(c) { escaped.push(c) } else { escaped.extend(c.escape_debug()) }
    }
    escaped
}

fn is_harmless(c: char) -> bool {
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

/// `text` as one word of a shell command, quoted only if it must be.
///
/// What [`printable`] would escape is written as `$'\x1b'`, which bash, zsh and POSIX.1-2024 shells read.
pub fn shell_word(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./:,=@%+".contains(c);
    // zsh expands a leading equals sign.
    if !text.is_empty() && !text.starts_with('=') && text.chars().all(is_plain) {
        return text.to_owned();
    }
    if text.chars().all(is_harmless) {
        return format!("'{}'", text.replace('\'', r"'\''"));
    }
    let escape = |byte: u8| match char::from(byte) {
        c if is_plain(c) => c.to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    format!("$'{}'", text.bytes().map(escape).collect::<String>())
}
