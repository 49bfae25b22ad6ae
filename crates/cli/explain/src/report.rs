//! The answer. Its JSON is version 1, which docs/reference/explain.md describes: a field may be added, but not changed.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};

use routing::traffic::Counts;
use serde::Serialize;
use service_model::Service;
use terminal::Command;

use crate::question::{Origin, Target};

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
    /// Whether the question could not be answered, as when the endpoints are unknown.
    #[serde(skip)]
    pub(crate) is_incomplete: bool,
    /// How many endpoints went through the router. Tests check that this grows in step with the cluster.
    #[serde(skip)]
    pub(crate) routed_endpoints: usize,
}

/// The summary of a report, which decides the exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Every connection shown reaches an endpoint, and nothing above a note was found.
    Fine,
    /// A connection reaches no endpoint, or there is a problem, or a kernel differs.
    Trouble,
    /// The question could not be answered.
    Unknown,
}

/// Nodes that behave alike.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Group {
    pub nodes: Vec<String>,
    /// The node whose endpoints are shown, if each node of the group has its own.
    pub shown_for: Option<String>,
    pub proxy: Proxy,
    /// The nodes whose connections the frontends' counts sum.
    pub counted_on: Vec<String>,
    pub frontends: Vec<Frontend>,
}

#[derive(Debug, Serialize)]
pub struct Proxy {
    pub program: Option<&'static str>,
    pub mode: &'static str,
    pub object: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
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
    /// Absent unless some node of the group gave its counts.
    pub connections: Option<Connections>,
}

/// The connections to a frontend, from all clients.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Connections {
    pub total: Counts,
    /// In about the last 10 s.
    pub recent: Counts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub enum FrontendKind {
    #[serde(rename = "ClusterIP")]
    ClusterIp,
    NodePort,
    LoadBalancer,
    #[serde(rename = "ExternalIP")]
    ExternalIp,
    /// No Service has the address and port.
    #[default]
    None,
}

/// What becomes of one client's connection to one frontend.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Path {
    pub from: Origin,
    pub verdict: Verdict,
    pub reason: String,
    /// The API field or setting that decides the verdict.
    pub field: Option<&'static str>,
    /// If present, a client outside these networks is dropped instead.
    pub only_from: Option<Vec<String>>,
    pub source: Option<Source>,
    pub affinity_seconds: Option<u32>,
    /// How one of the endpoints is chosen. Absent if IPVS chooses.
    pub scheduler: Option<&'static str>,
    pub endpoints: Vec<Endpoint>,
    pub left_out: Vec<LeftOut>,
    /// Whether each node uses endpoints of its own, as under a Local policy.
    #[serde(skip)]
    pub is_node_relative: bool,
    /// Whether `source_kept` of some endpoint differs from `source`.
    #[serde(skip)]
    pub has_source_exception: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Forward,
    Reject,
    Drop,
    /// The proxy lets the packet go on to where it was addressed.
    #[default]
    Untouched,
}

/// Whether endpoints see the client's address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Source {
    pub kept: bool,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Endpoint {
    pub address: SocketAddr,
    pub pod: Option<String>,
    pub node: Option<String>,
    /// The same as in the path's `source`, unless the endpoint is the client itself or has the node's address.
    pub source_kept: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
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

/// The result of comparing one node's installed routes with the intended ones.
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
    /// The kernel differed at each attempt, but the intended routes changed meanwhile too.
    Changing,
    NotChecked,
}

impl Report {
    pub(crate) fn new(target: &Target) -> Self {
        Self { version: 1, target: target.to_string(), ..Self::default() }
    }

    /// Summarises the report.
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

    /// Adds a problem, unless it is there already. Problems are kept in order of severity.
    pub(crate) fn add(&mut self, problem: Problem) {
        if !self.problems.contains(&problem) {
            let position = self.problems.partition_point(|it| it.severity <= problem.severity);
            self.problems.insert(position, problem);
        }
    }

    /// The result of a look-up. If it failed, `what` is listed under "Not checked" with the cause, on one line.
    pub(crate) fn check<T>(&mut self, what: &str, outcome: Result<T, impl Display>) -> Option<T> {
        outcome.map_err(|cause| self.not_checked.push(format!("{what}: {cause}").replace('\n', " "))).ok()
    }
}

impl Path {
    /// A path without endpoints. The caller sets `from`.
    pub fn new(verdict: Verdict, reason: impl ToString, field: impl Into<Option<&'static str>>) -> Self {
        Self { verdict, reason: reason.to_string(), field: field.into(), ..Self::default() }
    }

    /// Keeps only what is the same for all nodes of a group, and for any sample of the endpoints.
    pub fn clear_endpoints(&mut self) {
        (self.endpoints, self.left_out, self.affinity_seconds) = Default::default();
    }
}

impl Problem {
    pub fn new(id: &'static str, severity: Severity, object: String, message: impl ToString) -> Self {
        Self { id, severity, object, message: message.to_string(), fix: None, command: None }
    }

    pub fn of(service: &Service, id: &'static str, severity: Severity, message: String) -> Self {
        Self::new(id, severity, format!("Service {}", service.name), message)
    }

    pub fn fix(self, fix: impl ToString) -> Self {
        Self { fix: Some(fix.to_string()), ..self }
    }

    pub fn command(self, command: Command) -> Self {
        Self { command: Some(command.to_string()), ..self }
    }
}
