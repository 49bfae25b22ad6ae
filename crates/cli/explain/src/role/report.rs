//! What `explain --pod` has found, as JSON and as text.

use std::collections::BTreeMap;

use iam_config::RoleSource;
use serde::Serialize;
use serde_json::Value;
use terminal::{Page, Style};

use crate::Outcome;

/// Which role a pod gets, or why it gets none.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RoleReport {
    pub(super) version: u64,
    /// `NAMESPACE/NAME`.
    pub(super) pod: String,
    pub(super) node: Option<String>,
    pub(super) service_account: String,
    pub(super) agent: String,
    pub(super) role: Option<Role>,
    /// Why the pod gets no role, or cannot use the one that it is given.
    pub(super) problems: Vec<String>,
    pub(super) notes: Vec<String>,
    pub(super) not_checked: Vec<String>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Role {
    pub arn: String,
    pub source: RoleSource,
    /// The annotation or the flag that names it.
    pub named_by: String,
    pub session_name: String,
    pub external_id: Option<String>,
    pub source_identity: Option<String>,
    pub tags: BTreeMap<String, String>,
    pub trust_policy: Value,
}

impl RoleReport {
    /// Whether the pod gets its role.
    pub fn outcome(&self) -> Outcome {
        if self.problems.is_empty() { Outcome::Fine } else { Outcome::Trouble }
    }

    /// Writes the report for a person.
    pub fn write(&self, page: &mut Page) {
        let node = self.node.as_ref().map(|node| format!(", on {node}")).unwrap_or_default();
        page.styled(0, Style::Strong, format_args!("Pod {}{node}", self.pod));
        page.line(2, format_args!("Served by the {}.", self.agent));
        if let Some(role) = &self.role {
            page.labelled(2, Style::Good, "role:", &role.arn);
            page.labelled(2, Style::Plain, "named by:", &role.named_by);
            page.labelled(2, Style::Plain, "session:", &role.session_name);
            role.external_id.iter().for_each(|id| page.labelled(2, Style::Plain, "external ID:", id));
            role.source_identity.iter().for_each(|it| page.labelled(2, Style::Plain, "source identity:", it));
            role.tags.iter().for_each(|(key, value)| {
                page.labelled(2, Style::Plain, "tag:", format_args!("{key}={value}"))
            });
        }
        let label = if self.role.is_some() { "problem:" } else { "no role:" };
        self.problems.iter().for_each(|problem| page.labelled(2, Style::Bad, label, problem));
        self.notes.iter().for_each(|note| page.labelled(2, Style::Warning, "note:", note));
        if let Some(role) = &self.role {
            page.heading("The trust policy that the role needs");
            format!("{:#}", role.trust_policy).lines().for_each(|line| page.verbatim(2, line));
        }
        if !self.not_checked.is_empty() {
            page.heading("Not checked");
            self.not_checked.iter().for_each(|gap| page.line(2, gap));
        }
    }
}
