//! Output and questions for the operator. Any thread may write.

use std::fmt::Display;
use std::io::{BufRead, Read, Write};

use terminal::{Page, Style, printable};

use crate::error::{Error, Result};

pub fn write(draw: impl FnOnce(&mut Page)) {
    // A closed output must not stop a rollout half-way.
    let _ = Page::of(draw).print();
}

pub fn say(style: Style, text: impl Display) {
    write(|page| page.styled(0, style, text));
}

pub fn warn(text: impl Display) {
    write(|page| page.labelled_lines(2, Style::Warning, "warning:", text));
}

pub fn confirm(question: &str) -> Result<()> {
    let mut output = std::io::stdout();
    let _ = write!(output, "{} [y/N] ", printable(question)).and_then(|()| output.flush());
    let mut answer = String::new();
    let _ = std::io::stdin().lock().take(100).read_line(&mut answer);
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ if answer.is_empty() => {
            write(Page::blank);
            Err(Error::stopped(
                "there was no answer, so nothing was changed; pass --yes to go on without asking",
            ))
        }
        _ => Err(Error::stopped("the answer was not yes, so nothing was changed")),
    }
}
