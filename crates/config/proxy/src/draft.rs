//! Settings on their way to a [`Config`](crate::Config): their values, where each came from, and what
//! has been found wrong so far.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use serde_json::Value as Json;

use crate::fields::{Field, Fields};
use crate::invocation::Argument;
use crate::report::{excerpt, quoted};
use crate::{Error, Loaded, Warning, WarningKind};

/// More than there are flags, yet few enough that a runaway file cannot flood the log.
const MAX_WARNINGS_OF_A_KIND: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Origin {
    Line(usize),
    Flag(&'static str),
    Default,
}

#[derive(Default)]
pub(crate) struct Draft {
    pub(crate) fields: Fields,
    pub(crate) file: Option<String>,
    pub(crate) origins: BTreeMap<Field, Origin>,
    /// Where each item of a file's list or mapping is, by field and by its text or key.
    pub(crate) item_lines: BTreeMap<(Field, String), usize>,
    /// These still hold their defaults, about which there is nothing to say.
    pub(crate) unreadable: BTreeSet<Field>,
    warnings: Vec<(Origin, Warning)>,
    problems: Vec<(Origin, String)>,
}

impl Draft {
    pub(crate) fn finish(mut self, arguments: &[Argument]) -> Result<Loaded, Error> {
        self.apply_flags(arguments);
        self.complete(arguments);
        self.warn_about_gates();
        self.warn_about_unhonoured();
        match self.validate() {
            Some(config) if self.problems.is_empty() => {
                Ok(Loaded { config, warnings: in_order(self.warnings) })
            }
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
        let (origin, message) = match earlier {
            ..MAX_WARNINGS_OF_A_KIND => (origin, self.sentence(origin, path, predicate)),
            MAX_WARNINGS_OF_A_KIND => (
                Origin::Default,
                format!(
                    "further warnings like this are left out: {}",
                    self.sentence(origin, path, predicate)
                ),
            ),
            _ => return,
        };
        let flag = if let Origin::Flag(name) = origin { Some(name.to_owned()) } else { None };
        self.warnings.push((origin, Warning { kind, message, flag }));
    }

    pub(crate) fn fail(&mut self, origin: Origin, path: &str, predicate: impl Display) {
        self.problems.push((origin, self.sentence(origin, path, predicate)));
    }

    /// Records that the field's value is not what it must be.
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
    // A repeated flag deserves one message.
    findings.dedup();
    findings.into_iter().map(|(_, finding)| finding).collect()
}
