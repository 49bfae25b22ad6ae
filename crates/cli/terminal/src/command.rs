//! Commands for a user to paste into a shell.

use std::fmt::{self, Display};

use crate::text::is_printable;

/// A shell command in which every argument is quoted as needed. Displays as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Command(String);

impl Command {
    /// Starts a command. `words` is fixed text, such as `kubectl get`, and is split at spaces.
    pub fn new(words: &str) -> Self {
        Self(String::new()).args(words)
    }

    /// Adds fixed text, which is split at spaces.
    pub fn args(self, words: &str) -> Self {
        words.split_whitespace().fold(self, Self::arg)
    }

    /// Adds one argument, which may hold any text.
    pub fn arg(self, word: impl Display) -> Self {
        let space = if self.0.is_empty() { "" } else { " " };
        Self(format!("{self}{space}{}", shell_word(&word.to_string())))
    }

    /// Sends this command's output to `next`.
    pub fn pipe(self, next: Self) -> Self {
        Self(format!("{self} | {next}"))
    }
}

impl Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// `text` as one word of a shell command, quoted only if it must be.
///
/// Control characters are written as `$'\x1b'`, which bash, zsh and POSIX.1-2024 shells read. Quoting libraries
/// leave them as they are, which is unsafe to print.
pub fn shell_word(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./:,=@%+".contains(c);
    // zsh expands a leading equals sign.
    if !text.is_empty() && !text.starts_with('=') && text.chars().all(is_plain) {
        return text.to_owned();
    }
    if text.chars().all(is_printable) {
        return format!("'{}'", text.replace('\'', r"'\''"));
    }
    let escape = |byte: u8| match char::from(byte) {
        c if is_plain(c) => c.to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    format!("$'{}'", text.bytes().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_word_is_not_quoted() {
        assert_eq!(
            Command::new("kubectl get").arg("kube-system/a=b").to_string(),
            "kubectl get kube-system/a=b"
        );
    }

    #[test]
    fn a_shell_reads_every_argument_back_from_one_printable_line() {
        let words = ["", "a b", "it's", "=x", "$(echo no) `echo no` * ~ \\ \"", "a\nb\u{1b}1'\u{202e}é"];
        let command = words.iter().fold(Command::new("printf <%s>"), Command::arg).pipe(Command::new("cat"));
        let line = command.to_string();
        assert_eq!(crate::printable(&line), line);
        let output = std::process::Command::new("bash").args(["-c", &line]).output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), words.map(|word| format!("<{word}>")).concat());
    }
}
