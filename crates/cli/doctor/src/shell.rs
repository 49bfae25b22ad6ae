//! Commands that can be pasted into a shell, whatever their words hold, and that fit a terminal.

use std::fmt;

use ops::terminal::{WIDTH, shell_word};
use serde_json::Value;

/// The columns that a line's words may use, leaving room for a space and a backslash.
const ROOM: usize = WIDTH - 2;

#[derive(Clone, Debug)]
enum Word {
    Text(String),
    /// May have line breaks between its tokens.
    Json(String),
    Pipe,
}

#[derive(Clone, Debug)]
pub struct Command(Vec<Word>);

impl Command {
    /// `fixed` is our own text, and is split at spaces.
    pub fn new(fixed: &str) -> Self {
        Self(Vec::new()).then(fixed)
    }

    pub fn then(self, fixed: &str) -> Self {
        fixed.split_whitespace().fold(self, Self::word)
    }

    /// Adds one word, which may come from anywhere.
    pub fn word(mut self, word: impl ToString) -> Self {
        self.0.push(Word::Text(word.to_string()));
        self
    }

    pub fn json(mut self, value: &Value) -> Self {
        self.0.push(Word::Json(value.to_string()));
        self
    }

    pub fn pipe(mut self, next: Self) -> Self {
        self.0.push(Word::Pipe);
        self.0.extend(next.0);
        self
    }

    /// The command on as many lines as it needs.
    pub fn lines(&self, indent: usize) -> Vec<String> {
        let margin = " ".repeat(indent + 2);
        let (mut lines, mut line) = (Vec::new(), " ".repeat(indent));
        for (index, word) in self.0.iter().enumerate() {
            let quoted = word.quoted();
            if index > 0 && width(&line) + 1 + width(&quoted) > ROOM {
                lines.push(std::mem::replace(&mut line, margin.clone()) + " \\");
            } else if index > 0 {
                line.push(' ');
            }
            let room = ROOM - margin.len() - 1;
            match word {
                Word::Text(text) | Word::Json(text) if width(&line) + width(&quoted) > ROOM => {
                    let json = matches!(word, Word::Json(_)).then(|| json_lines(&quoted, room)).flatten();
                    // Anywhere but in JSON, an indent would end the word.
                    let (pieces, end, start) = match json {
                        Some(pieces) => (pieces, "", format!("{margin} ")),
                        None => (quoted_pieces(text, room), "\\", String::new()),
                    };
                    line += &pieces[0];
                    for piece in &pieces[1..] {
                        lines.push(std::mem::replace(&mut line, format!("{start}{piece}")) + end);
                    }
                }
                _ => line += &quoted,
            }
        }
        lines.push(line);
        lines
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(Word::quoted)).join(" "))
    }
}

impl Word {
    fn quoted(&self) -> String {
        match self {
            Self::Text(text) | Self::Json(text) => shell_word(text),
            Self::Pipe => "|".to_owned(),
        }
    }
}

fn width(text: &str) -> usize {
    text.chars().count()
}

/// Cuts JSON in plain single quotes after commas and colons, if that is enough.
fn json_lines(quoted: &str, room: usize) -> Option<Vec<String>> {
    if quoted.matches('\'').count() != 2 || !quoted.starts_with('\'') {
        return None;
    }
    let (mut is_in_string, mut is_escaped) = (false, false);
    let members = quoted.split_inclusive(|character| {
        is_in_string ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        !is_in_string && ",{".contains(character)
    });
    let mut lines = vec![String::new()];
    for member in members {
        let parts = match member.split_once("\":\"").filter(|_| width(member) > room) {
            Some((key, _)) if !key.contains('\\') => <[&str; 2]>::from(member.split_at(key.len() + 2)),
            _ => [member, ""],
        };
        for part in parts {
            match lines.last_mut() {
                Some(line) if width(line) + width(part) <= room => *line += part,
                _ if width(part) <= room => lines.push(part.to_owned()),
                _ => return None,
            }
        }
    }
    Some(lines)
}

/// Cuts a word into parts that are each quoted, for the shell to join.
fn quoted_pieces(text: &str, room: usize) -> Vec<String> {
    let (mut pieces, mut piece) = (Vec::new(), String::new());
    for character in text.chars() {
        if width(&shell_word(&format!("{piece}{character}"))) > room {
            pieces.push(shell_word(&std::mem::take(&mut piece)));
        }
        piece.push(character);
    }
    pieces.push(shell_word(&piece));
    pieces
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_shell_reads_back_every_word_from_lines_that_fit() {
        let long = "a $(b) `c` \\ \"d\":\"e, ".repeat(9);
        let words = ["plain", "", "it's", "\x1b[2J\n\u{202e}", &long, &"'\u{9b}".repeat(60)];
        let documents = [
            json!(vec![json!({"op": "test", "path": "/a, \"b\\", "value": "x".repeat(66)}); 3]),
            json!({"long": long, "quote": "it's"}),
        ];
        let command = words.iter().fold(Command::new("printf").word("%s\\0"), Command::word);
        let command = documents.iter().fold(command, Command::json).pipe(Command::new("cat"));
        let lines = command.lines(4);
        assert!(
            lines.iter().all(|line| width(line) <= WIDTH && !line.contains(char::is_control)),
            "{lines:#?}"
        );
        for script in [lines.join("\n"), command.to_string()] {
            let output = std::process::Command::new("bash").args(["-c", &script]).output().unwrap().stdout;
            let output = String::from_utf8(output).unwrap();
            let heard: Vec<_> = output.split_terminator('\0').collect();
            assert_eq!(heard[..words.len()], words);
            let parsed = heard[words.len()..].iter().map(|text| serde_json::from_str::<Value>(text).unwrap());
            assert_eq!(Vec::from_iter(parsed), documents);
        }
    }
}
