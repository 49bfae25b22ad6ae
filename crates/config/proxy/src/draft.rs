//! The settings while they are being loaded: their values, where each came from, and the warnings and
//! problems found so far.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use serde_json::Value as Json;

use crate::fields::{Field, Fields};
use crate::own_flags::OwnFlags;
use crate::report::{Error, Problem, Warning, WarningKind, excerpt, quoted};

/// Enough for a warning about every flag, yet few enough that a huge file cannot flood the log.
const MAX_WARNINGS_OF_A_KIND: usize = 100;

/// Where a value came from. Messages are sorted in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Origin {
    Line(usize),
    Flag(&'static str),
    Default,
}

impl Origin {
    fn flag(self) -> Option<String> {
        if let Self::Flag(name) = self { Some(name.to_owned()) } else { None }
    }
}

#[derive(Default)]
pub(crate) struct Draft {
    pub(crate) fields: Fields,
    pub(crate) own_flags: OwnFlags,
    /// The file's name, if there is a file.
    pub(crate) file: Option<String>,
    pub(crate) origins: BTreeMap<Field, Origin>,
    /// The line of each item of a list or mapping in the file, by field and by the item's text or key.
    pub(crate) item_lines: BTreeMap<(Field, String), usize>,
    /// The fields whose value had the wrong type. They hold their defaults, and get no second message.
    pub(crate) unreadable: BTreeSet<Field>,
    warnings: Vec<(Origin, Warning)>,
    problems: Vec<(Origin, Problem)>,
}

impl Draft {
    /// `valid` with the warnings, unless a problem was found.
    pub(crate) fn into_result<T>(self, valid: Option<T>) -> Result<(T, Vec<Warning>), Error> {
        match valid {
            Some(valid) if self.problems.is_empty() => Ok((valid, in_order(self.warnings))),
            _ => Err(Error::Invalid(in_order(self.problems))),
        }
    }

    pub(crate) fn origin(&self, field: Field) -> Origin {
        self.origins.get(&field).copied().unwrap_or(Origin::Default)
    }

    pub(crate) fn origin_of_item(&self, field: Field, item: &str) -> Origin {
        self.item_lines.get(&(field, item.to_owned())).map_or(self.origin(field), |&line| Origin::Line(line))
    }

    /// The field's value, as messages show it.
    pub(crate) fn shown(&self, field: Field) -> String {
        match self.fields.get(field).to_json() {
            Json::String(text) => quoted(&text),
            other => excerpt(&other.to_string().replace('"', "")),
        }
    }

    /// `predicate` completes a sentence about the setting at `path`, or about its flag.
    pub(crate) fn warn(&mut self, kind: WarningKind, origin: Origin, path: &str, predicate: impl Display) {
        let earlier = self.warnings.iter().filter(|(_, warning)| warning.kind == kind).count();
        let sentence = self.sentence(origin, path, predicate);
        let (origin, message) = match earlier {
            ..MAX_WARNINGS_OF_A_KIND => (origin, sentence),
            MAX_WARNINGS_OF_A_KIND => {
                (Origin::Default, format!("further warnings like this are left out: {sentence}"))
            }
            _ => return,
        };
        self.warnings.push((origin, Warning { kind, message, flag: origin.flag() }));
    }

    /// Like [`Self::warn`], at the place where `field` was set.
    pub(crate) fn warn_about(&mut self, kind: WarningKind, field: Field, predicate: impl Display) {
        self.warn(kind, self.origin(field), field.path(), predicate);
    }

    /// Like [`Self::warn`], for a problem that stops the proxy.
    pub(crate) fn fail(&mut self, origin: Origin, path: &str, predicate: impl Display) {
        let message = self.sentence(origin, path, predicate);
        self.problems.push((origin, Problem { message, flag: origin.flag() }));
    }

    /// Records that the field's value is not what it must be, and returns `None`.
    pub(crate) fn reject<T>(&mut self, field: Field, expectation: impl Display) -> Option<T> {
        if !self.unreadable.contains(&field) {
            let predicate = format!("is {}, but must be {expectation}", self.shown(field));
            self.fail(self.origin(field), field.path(), predicate);
        }
        None
    }

    fn sentence(&self, origin: Origin, path: &str, predicate: impl Display) -> String {
        match (origin, &self.file) {
            (Origin::Flag(name), _) => format!("--{name} {predicate}"),
            (Origin::Line(line), Some(file)) => format!("{file}:{line}: {path} {predicate}"),
            (_, Some(file)) => format!("{file}: {path} {predicate}"),
            (_, None) => format!("{path} {predicate}"),
        }
    }
}

fn in_order<T: PartialEq>(mut findings: Vec<(Origin, T)>) -> Vec<T> {
    findings.sort_by_key(|(origin, _)| *origin);
    // A flag that was given twice gets only one message.
    findings.dedup();
    findings.into_iter().map(|(_, finding)| finding).collect()
}
