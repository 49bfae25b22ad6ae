//! What a check reports: findings, and whatever it could not check.

use std::collections::BTreeSet;
use std::fmt::Display;

use files::Place;
use terminal::Command;

/// How bad a finding is, from worst to mildest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// The input proves an outage or a leak. If it only suggests one, see [`Finding::unless`].
    Critical,
    Warning,
    /// Does not change the exit status.
    Note,
}

impl Severity {
    /// As in the output, such as `critical`.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// What a finding is about.
#[derive(Clone, Debug, Default)]
pub struct Target {
    /// Such as `DaemonSet kube-system/kube-proxy`.
    pub object: String,
    /// The file and line, if the object came from a file.
    pub place: Option<Place>,
}

impl Target {
    pub fn new(object: impl Display, place: Option<&Place>) -> Self {
        Self { object: object.to_string().trim_end().to_owned(), place: place.cloned() }
    }

    pub fn in_file(object: &files::Object) -> Self {
        Self::new(reference_to(object), Some(&object.place))
    }
}

pub fn reference_to(object: &files::Object) -> model::ObjectRef {
    model::ObjectRef::new(&object.api_version, &object.kind, &object.namespace, &object.name)
}

/// What to do, in sentences, and the commands that do it. Doctor only prints them.
#[derive(Clone, Debug)]
pub struct Fix {
    pub advice: String,
    pub commands: Vec<Command>,
}

impl Fix {
    pub fn new(advice: impl Display, commands: impl IntoIterator<Item = Command>) -> Self {
        Self { advice: advice.to_string(), commands: commands.into_iter().collect() }
    }

    /// A fix that no command can carry out.
    pub fn advice(advice: impl Display) -> Self {
        Self::new(advice, [])
    }
}

#[derive(Debug)]
pub struct Finding {
    pub id: &'static str,
    pub severity: Severity,
    pub target: Target,
    /// The evidence, in whole sentences.
    pub found: String,
    /// What goes wrong because of it.
    pub impact: String,
    pub fix: Fix,
    /// What `affected` lists, such as `Nodes`.
    pub affected_heading: &'static str,
    pub affected: Vec<String>,
}

impl Finding {
    /// Lists the nodes, namespaces or workloads that the finding concerns.
    pub fn affecting(&mut self, heading: &'static str, names: impl IntoIterator<Item = impl Display>) {
        self.affected_heading = heading;
        self.affected = names.into_iter().map(|name| name.to_string()).collect();
    }

    /// Names something that the input cannot show, and that would make the finding wrong. If there is such a
    /// caveat, the finding says so and is at most a warning.
    pub fn unless(&mut self, caveat: Option<&str>) -> &mut Self {
        if let Some(caveat) = caveat {
            self.severity = self.severity.max(Severity::Warning);
            self.found += &format!(" This is not certain, since {caveat}.");
        }
        self
    }
}

/// A check that could not be made, or not in full.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NotChecked {
    pub reason: String,
    pub id: &'static str,
    pub object: String,
}

/// Collects the results of the checks.
#[derive(Debug, Default)]
pub struct Findings {
    pub all: Vec<Finding>,
    pub not_checked: BTreeSet<NotChecked>,
    /// The id of the check that is running.
    pub id: &'static str,
    pub target: Target,
}

impl Findings {
    /// Sets what the following calls are about. A check of one daemon, or of the host, starts with that set.
    pub fn about(&mut self, target: &Target) -> &mut Self {
        self.target = target.clone();
        self
    }

    pub fn add(&mut self, severity: Severity, found: impl Display, impact: &str, fix: Fix) -> &mut Finding {
        let (id, target, found, impact) = (self.id, self.target.clone(), found.to_string(), impact.into());
        let (affected_heading, affected) = Default::default();
        self.all.push_mut(Finding { id, severity, target, found, impact, fix, affected_heading, affected })
    }

    /// Lists the check under "Not checked".
    pub fn skip(&mut self, reason: impl Display) {
        let object = self.target.object.clone();
        self.not_checked.insert(NotChecked { reason: reason.to_string(), id: self.id, object });
    }

    /// Returns the value. An error becomes the reason for [`skip`](Self::skip).
    pub fn require<T>(&mut self, outcome: Result<T, impl Display>) -> Option<T> {
        outcome.map_err(|reason| self.skip(reason)).ok()
    }
}
