//! Talks to the operator. Any thread may, and a closed output never stops a rollout.

use std::fmt::Display;
use std::io::{BufRead, Read, Write};

use ops::terminal::{Page, Style, printable};

use crate::{Error, Result};

pub fn write(draw: impl FnOnce(&mut Page<'_>)) {
    let mut output = std::io::stdout().lock();
    let mut page = Page::for_terminal(&mut output);
    draw(&mut page);
    let _ = page.finish();
}

pub fn say(indent: usize, style: Style, text: impl Display) {
    write(|page| page.styled(indent, style, text));
}

pub fn warn(text: impl Display) {
    write(|page| page.labelled_lines(2, Style::Warning, "warning:", text));
}

pub fn blank() {
    write(|page| page.blank());
}

pub fn confirm(question: &str) -> Result<()> {
    let mut output = std::io::stdout();
    let _ = write!(output, "{} [y/N] ", printable(question)).and_then(|()| output.flush());
    let mut answer = String::new();
    let _ = std::io::stdin().lock().take(100).read_line(&mut answer);
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ if answer.is_empty() => {
            blank();
            Err(Error::Stopped(
                "there was no answer, so nothing was changed; pass --yes to go on unasked".into(),
            ))
        }
        _ => Err(Error::Stopped("the answer was not yes, so nothing was changed".into())),
    }
}
