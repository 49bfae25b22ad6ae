//! Why a file could not be read.

use std::path::Path;
use std::{fmt, io};

use granit_parser::ErrorKind;

use crate::MAX_DEPTH;
use crate::text::NO_BREAK_SPACE;

/// A file that could not be read. Displays as `FILE:LINE: cause; mend`.
#[derive(Debug)]
pub struct Error {
    name: String,
    line: Option<usize>,
    cause: Cause,
}

impl Error {
    pub(crate) fn new(name: &str, line: Option<usize>, cause: Cause) -> Self {
        Self { name: name.to_owned(), line, cause }
    }

    /// The line at fault, counted from 1, unless the whole file is.
    pub fn line(&self) -> Option<usize> {
        self.line
    }

    /// What went wrong.
    pub fn cause(&self) -> &Cause {
        &self.cause
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}:{line}: {}", self.name, self.cause),
            None => write!(f, "{}: {}", self.name, self.cause),
        }
    }
}

impl std::error::Error for Error {}

/// What is wrong with a file, and how to mend it.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Cause {
    #[error("no such file; check the path and, in a pod, that its volume is mounted")]
    Missing,
    #[error("is a symbolic link to a file that does not exist; mount or restore its target")]
    BrokenLink,
    #[error(
        "is a directory, not a file; name the file inside it (a hostPath mount of a missing file \
         leaves an empty directory in its place)"
    )]
    Directory,
    #[error("permission denied; make the file and its directories readable by this user")]
    Denied,
    #[error("cannot be read: {0}")]
    Io(io::Error),
    #[error(transparent)]
    Field(crate::FieldError),
    #[error("is larger than the limit of {} MiB; check that this is the right file", .0 >> 20)]
    TooLarge(usize),
    #[error("is not a text file; expected YAML or JSON")]
    Binary,
    #[error("a value is not valid Unicode; save the file as UTF-8")]
    Encoding,
    #[error("is nested deeper than the limit of {MAX_DEPTH} levels; check that this is the right file")]
    TooDeep,
    #[error(
        "holds more than the limit of {values} values or {} MiB once aliases are expanded; \
         remove what is not needed",
        .bytes >> 20
    )]
    TooManyValues { values: usize, bytes: usize },
    #[error("is not valid YAML or JSON: {0}")]
    Syntax(String),
}

impl Cause {
    pub(crate) fn from_io(error: io::Error, path: &Path) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound if path.is_symlink() => Self::BrokenLink,
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Self::Missing,
            io::ErrorKind::IsADirectory => Self::Directory,
            io::ErrorKind::PermissionDenied => Self::Denied,
            _ => Self::Io(error),
        }
    }

    pub(crate) fn syntax(problem: &str) -> Self {
        Self::Syntax(problem.to_owned())
    }

    /// A mistake of copying and pasting, which the parser describes badly and often a line or two late.
    pub(crate) fn pasted(line: &str) -> Option<Self> {
        let line = line.trim_start();
        let problem = if line.starts_with("```") {
            "a Markdown code fence was copied with the text; remove it"
        } else if line.starts_with("//") || line.starts_with("/*") {
            "neither has // or /* comments; remove the line or start it with #"
        } else if line.split_once(':').is_some_and(|(_, value)| value.starts_with(NO_BREAK_SPACE)) {
            "a no-break space follows the colon; replace it with a plain space"
        } else {
            return None;
        };
        Some(Self::syntax(problem))
    }

    pub(crate) fn from_parser(kind: &ErrorKind) -> Self {
        match kind {
            ErrorKind::RecursionLimitExceeded => Self::TooDeep,
            ErrorKind::TabNotAllowed
            | ErrorKind::TabInBlockIndentation
            | ErrorKind::TabInIndentation
            | ErrorKind::TabInPlainScalar
            | ErrorKind::TabAtBlockScalarStart => Self::syntax("a tab is used to indent; use spaces"),
            // The parser's own message would quote the character.
            ErrorKind::UnexpectedCharacter { .. } => {
                Self::syntax("a character is not allowed here; remove it or put the value in quotes")
            }
            other => Self::Syntax(format!("{other}; check the indentation, quotes and brackets")),
        }
    }
}
