//! Why a file could not be read.

use std::io;
use std::path::Path;

use serde_saphyr::ExternalMessageSource;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::granit_parser::ErrorKind;

use crate::deserialize::FieldError;
use crate::limits::{MAX_BYTES, MAX_DEPTH, MAX_NODES};

pub(crate) const NO_BREAK_SPACE: char = '\u{a0}';
pub(crate) const TYPOGRAPHIC_QUOTES: [char; 5] = ['\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}', '\u{201e}'];

/// A file that could not be read. Displays as `FILE:LINE: cause; fix`.
#[derive(Debug, thiserror::Error)]
#[error("{name}{}: {cause}", .line.map(|line| format!(":{line}")).unwrap_or_default())]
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

/// What is wrong with a file, and how to fix it.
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
    Field(FieldError),
    #[error("is larger than the limit of {} MiB; check that this is the right file", .0 >> 20)]
    TooLarge(usize),
    #[error(
        "has zero bytes, so it is not text, or is UTF-32, or UTF-16 without a byte-order mark; save it as UTF-8"
    )]
    Binary,
    #[error("is not valid UTF-8, nor UTF-16 with a byte-order mark; save the file as UTF-8")]
    Encoding,
    #[error("has a no-break space as indentation or after a colon; replace it with a plain space")]
    NoBreakSpace,
    #[error(
        "has typographic quotes, which YAML and JSON do not take for quotes; replace them with plain ones"
    )]
    TypographicQuotes,
    #[error("is nested deeper than the limit of {MAX_DEPTH} levels; check that this is the right file")]
    TooDeep,
    #[error(
        "holds more than the limit of {MAX_NODES} keys and values, with aliases expanded; check that this is the right file"
    )]
    TooManyValues,
    #[error(
        "has an object with more than the limit of {MAX_NODES} keys and values, with aliases expanded; check that this is the right file"
    )]
    ObjectTooLarge,
    #[error("has anchors and aliases that expand to more than {MAX_NODES} values or {} MiB; write the values out", MAX_BYTES >> 20)]
    TooManyAliases,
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

    /// The mistake of copying and pasting in a line near a syntax error, if there is one.
    pub(crate) fn pasted(line: &str) -> Option<Self> {
        let line = line.trim_start_matches([' ', '\t']);
        let value = line.split_once(':').map_or("", |(_, value)| value);
        let starts_with = |characters: &[char]| {
            [line, value].iter().any(|it| it.trim_start_matches(' ').starts_with(characters))
        };
        if line.starts_with("```") {
            Some(Self::syntax("a Markdown code fence was copied with the text; remove it"))
        } else if line.starts_with("//") || line.starts_with("/*") {
            Some(Self::syntax("neither has // or /* comments; remove the line or start it with #"))
        } else if starts_with(&[NO_BREAK_SPACE]) {
            Some(Self::NoBreakSpace)
        } else {
            starts_with(&TYPOGRAPHIC_QUOTES).then_some(Self::TypographicQuotes)
        }
    }

    /// The library's own messages may quote the input, so only those that are known not to are passed on.
    pub(crate) fn from_library(error: &serde_saphyr::Error) -> Self {
        use serde_saphyr::Error::*;
        match error {
            AliasError { error, .. } => Self::from_library(error),
            Budget { breach: BudgetBreach::Depth { .. }, .. } | AliasReplayStackDepthExceeded { .. } => {
                Self::TooDeep
            }
            Budget { breach: BudgetBreach::Nodes { .. }, .. } => Self::TooManyValues,
            Budget { .. } | AliasReplayLimitExceeded { .. } => Self::TooManyAliases,
            SerdeInvalidLength { .. } => Self::ObjectTooLarge,
            UnknownAnchor { .. } | RecursiveReferencesRequireWeakTypes { .. } => Self::syntax(
                "an alias has no complete anchor before it; put a value that starts with * in quotes",
            ),
            InvalidBinaryBase64 { .. } | BinaryNotUtf8 { .. } => {
                Self::syntax("a !!binary value is not text in base64; write it as a plain string")
            }
            ExternalMessage { source, .. } if let ExternalMessageSource::Parser(error) = &**source => {
                Self::from_parser(error.kind())
            }
            _ => Self::syntax("a value cannot be read; check its !!tag, indentation, quotes and brackets"),
        }
    }

    fn from_parser(kind: &ErrorKind) -> Self {
        use ErrorKind::*;
        match kind {
            RecursionLimitExceeded => Self::TooDeep,
            TabNotAllowed
            | TabInBlockIndentation
            | TabInIndentation
            | TabInPlainScalar
            | TabAtBlockScalarStart => Self::syntax("a tab is used to indent; use spaces"),
            BomInsideDocument => Self::syntax(
                "a byte-order mark is inside the file, as after joining two; remove it, and keep a line of --- between them",
            ),
            // The parser's message would quote the character.
            UnexpectedCharacter { character } if character.is_control() => {
                Self::syntax("a control character is not allowed here; remove it")
            }
            UnexpectedCharacter { .. } => {
                Self::syntax("a character is not allowed here; remove it or put the value in quotes")
            }
            other => Self::Syntax(format!("{other}; check the indentation, quotes and brackets")),
        }
    }
}
