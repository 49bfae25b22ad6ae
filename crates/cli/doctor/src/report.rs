//! Findings, and what could not be checked.

use std::fmt::Display;

use ops::daemons::Program;

use crate::mend::Mend;

/// The kinds of finding. Their names are stable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Id {
    BorrowedIdentity,
    MissingPermission,
    ExcessPrivilege,
    SingleApiServer,
    BootstrapLoop,
    UncoveredNode,
    RivalProxy,
    RivalAgent,
    WillBeReinstalled,
    ConfigProblem,
    NodeRoleAsDefault,
    LooseRoleRestriction,
    RoleNotAllowed,
    OpenAtBoot,
    HostNetworkRole,
    MisplacedRole,
    StaleNode,
    KernelFeature,
    ForwardingOff,
    BridgeNetfilter,
    ForwardDrop,
    ConntrackHeadroom,
    ProxyLeftovers,
}

impl Id {
    pub fn name(self) -> &'static str {
        match self {
            Self::BorrowedIdentity => "borrowed-identity",
            Self::MissingPermission => "missing-permission",
            Self::ExcessPrivilege => "excess-privilege",
            Self::SingleApiServer => "single-api-server",
            Self::BootstrapLoop => "bootstrap-loop",
            Self::UncoveredNode => "uncovered-node",
            Self::RivalProxy => "rival-proxy",
            Self::RivalAgent => "rival-agent",
            Self::WillBeReinstalled => "will-be-reinstalled",
            Self::ConfigProblem => "config-problem",
            Self::NodeRoleAsDefault => "node-role-as-default",
            Self::LooseRoleRestriction => "loose-role-restriction",
            Self::RoleNotAllowed => "role-not-allowed",
            Self::OpenAtBoot => "open-at-boot",
            Self::HostNetworkRole => "host-network-role",
            Self::MisplacedRole => "misplaced-role",
            Self::StaleNode => "stale-node",
            Self::KernelFeature => "kernel-feature",
            Self::ForwardingOff => "forwarding-off",
            Self::BridgeNetfilter => "bridge-netfilter",
            Self::ForwardDrop => "forward-drop",
            Self::ConntrackHeadroom => "conntrack-headroom",
            Self::ProxyLeftovers => "proxy-leftovers",
        }
    }
}

/// From worst to mildest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Severity {
    Critical,
    Warning,
    Note,
}

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Critical => "critical",
            Self::Warning => "warning",
            Self::Note => "note",
        }
    }
}

/// What a finding is about.
#[derive(Clone, Debug)]
pub(crate) struct Label {
    /// Such as `DaemonSet kube-system/kube-proxy`.
    pub object: String,
    /// `FILE:LINE`, if it came from a file.
    pub place: Option<String>,
}

impl Label {
    pub fn new(kind: &str, namespace: &str, name: &str) -> Self {
        let slash = if namespace.is_empty() { "" } else { "/" };
        Self { object: format!("{kind} {namespace}{slash}{name}").trim_end().to_owned(), place: None }
    }

    /// Starts a finding with its evidence, in whole sentences.
    pub fn finding(&self, id: Id, severity: Severity, evidence: impl Display) -> Finding {
        Finding {
            id,
            severity,
            label: self.clone(),
            evidence: evidence.to_string(),
            consequence: String::new(),
            mend: Mend::advice(""),
            affected: ("", Vec::new()),
        }
    }
}

pub(crate) struct Finding {
    pub id: Id,
    pub severity: Severity,
    pub label: Label,
    pub evidence: String,
    pub consequence: String,
    pub mend: Mend,
    /// What they are, in the plural, and all their names.
    pub affected: (&'static str, Vec<String>),
}

impl Finding {
    pub fn so(self, consequence: impl Display, mend: Mend) -> Self {
        Self { consequence: consequence.to_string(), mend, ..self }
    }

    pub fn affecting(self, what: &'static str, names: impl IntoIterator<Item = impl ToString>) -> Self {
        Self { affected: (what, names.into_iter().map(|name| name.to_string()).collect()), ..self }
    }
}

/// A check that could not be made, or not in full.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Gap {
    pub reason: String,
    pub id: Id,
    pub object: String,
}

/// The outcome of an audit.
pub struct Report {
    pub(crate) title: String,
    pub(crate) is_offline: bool,
    pub(crate) is_local: bool,
    pub(crate) daemons: Vec<(Program, String)>,
    pub(crate) findings: Vec<Finding>,
    pub(crate) gaps: Vec<Gap>,
}

impl Report {
    pub(crate) fn new(title: String) -> Self {
        let (daemons, findings, gaps) = Default::default();
        Self { title, is_offline: false, is_local: false, daemons, findings, gaps }
    }

    /// Whether any finding is more than a note.
    pub fn has_problems(&self) -> bool {
        self.findings.iter().any(|finding| finding.severity != Severity::Note)
    }

    pub(crate) fn add(&mut self, finding: Finding) {
        self.findings.push(finding);
    }

    pub(crate) fn skip(&mut self, ids: &[Id], label: &Label, reason: impl Display) {
        let gap = |id: &Id| Gap { reason: reason.to_string(), id: *id, object: label.object.clone() };
        self.gaps.extend(ids.iter().map(gap));
    }

    /// The value; or else nothing, and a gap.
    pub(crate) fn need<T>(
        &mut self,
        ids: &[Id],
        label: &Label,
        outcome: Result<T, impl Display>,
    ) -> Option<T> {
        outcome.map_err(|reason| self.skip(ids, label, reason)).ok()
    }

    pub(crate) fn sort(&mut self) {
        self.findings.sort_by_key(|it| (it.severity, it.id, std::cmp::Reverse(it.affected.1.len())));
        self.gaps.sort();
        self.gaps.dedup();
    }
}
