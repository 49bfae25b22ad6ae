//! The answer. Its JSON is version 1, which docs/reference/explain.md describes: a field may be added, but not changed.

use std::net::{IpAddr, SocketAddr};

use serde::Serialize;

use crate::{Origin, Target};

/// Where connections go and why. Serialize it for JSON, or [`write`](Self::write) it for a person.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    version: u32,
    pub(crate) target: String,
    pub(crate) groups: Vec<Group>,
    pub(crate) problems: Vec<Problem>,
    pub(crate) kernels: Vec<Kernel>,
    pub(crate) assumed: Vec<String>,
    pub(crate) not_checked: Vec<String>,
    /// Whether something could not be read without which no path is known.
    #[serde(skip)]
    pub(crate) is_incomplete: bool,
}

/// A report in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Every connection shown reaches an endpoint, and nothing above a note was found.
    Fine,
    /// One does not, or there is a problem, or a kernel differs.
    Trouble,
    /// The endpoints could not be read.
    Unknown,
}

/// Nodes that behave alike.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Group {
    pub nodes: Vec<String>,
    /// The node whose own endpoints are shown, if the others have theirs in the same place.
    pub shown_for: Option<String>,
    pub proxy: Proxy,
    pub frontends: Vec<Frontend>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Proxy {
    pub program: Option<&'static str>,
    pub mode: &'static str,
    pub object: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Frontend {
    pub kind: FrontendKind,
    /// Absent for a NodePort that was not asked for by address.
    pub address: Option<IpAddr>,
    pub family: &'static str,
    pub port: u16,
    pub protocol: String,
    pub service: Option<String>,
    pub port_name: Option<String>,
    /// Which of the node's addresses a NodePort answers on.
    pub answers_on: Option<String>,
    pub paths: Vec<Path>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum FrontendKind {
    #[serde(rename = "ClusterIP")]
    ClusterIp,
    NodePort,
    LoadBalancer,
    #[serde(rename = "ExternalIP")]
    ExternalIp,
    /// No Service has the address and port.
    None,
}

/// What becomes of one client's connection to one frontend.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Path {
    pub from: Origin,
    pub verdict: Verdict,
    pub reason: String,
    /// The field that decides.
    pub field: Option<&'static str>,
    /// If present, a client outside these networks is dropped instead.
    pub only_from: Option<Vec<String>>,
    pub source: Option<Source>,
    pub affinity_seconds: Option<u32>,
    pub endpoints: Vec<Endpoint>,
    pub left_out: Vec<LeftOut>,
    /// Whether a similar node would have other endpoints here: its own.
    #[serde(skip)]
    pub is_node_relative: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Forward,
    Reject,
    Drop,
    /// The proxy lets the packet go on to where it was addressed.
    Untouched,
}

/// Whether endpoints see the client's address.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Source {
    pub kept: bool,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Endpoint {
    pub address: SocketAddr,
    pub pod: Option<String>,
    pub node: Option<String>,
    /// As the path's, unless the endpoint is the client or on the node's own network.
    pub source_kept: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LeftOut {
    pub address: String,
    pub pod: Option<String>,
    pub node: Option<String>,
    pub id: &'static str,
    pub reason: String,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Problem {
    pub id: &'static str,
    pub severity: Severity,
    pub object: String,
    pub message: String,
    pub fix: Option<String>,
    /// A command that shows more.
    pub command: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Critical,
    Warning,
    Note,
}

/// One node's kernel against the intended routes.
#[derive(Debug, Serialize)]
pub struct Kernel {
    pub node: String,
    pub state: KernelState,
    pub details: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum KernelState {
    Agrees,
    Differs,
    /// It differed each time, but the routes kept changing too.
    Changing,
    NotChecked,
}

impl Report {
    pub(crate) fn new(target: &Target) -> Self {
        Self { version: 1, target: target.to_string(), ..Self::default() }
    }

    /// The report in one word.
    pub fn outcome(&self) -> Outcome {
        let mut paths = self.groups.iter().flat_map(|group| &group.frontends).flat_map(|it| &it.paths);
        let has_trouble = paths.any(|path| path.verdict != Verdict::Forward)
            || self.problems.iter().any(|problem| problem.severity != Severity::Note)
            || self.kernels.iter().any(|kernel| kernel.state == KernelState::Differs);
        match (self.is_incomplete, has_trouble) {
            (true, _) => Outcome::Unknown,
            (_, true) => Outcome::Trouble,
            _ => Outcome::Fine,
        }
    }

    /// Adds a problem, unless it is there already. The gravest come first.
    pub(crate) fn add(&mut self, problem: Problem) {
        if !self.problems.contains(&problem) {
            self.problems
                .insert(self.problems.partition_point(|it| it.severity <= problem.severity), problem);
        }
    }

    /// What a look-up found. If it failed, `subject` is noted as not checked.
    pub(crate) fn checking<T>(&mut self, subject: &str, outcome: Result<T, String>) -> Option<T> {
        outcome.map_err(|cause| self.not_checked.push(format!("{subject}: {cause}"))).ok()
    }
}

impl Problem {
    pub fn new(id: &'static str, severity: Severity, object: impl ToString, message: impl ToString) -> Self {
        Self {
            id,
            severity,
            object: object.to_string(),
            message: message.to_string(),
            fix: None,
            command: None,
        }
    }

    pub fn fix(self, fix: impl ToString) -> Self {
        Self { fix: Some(fix.to_string()), ..self }
    }

    pub fn command(self, command: String) -> Self {
        Self { command: Some(command), ..self }
    }
}
