//! Keeps running pods their roles when the IAM agent becomes stricter.

use ops::Api;
use ops::daemons::Daemon;
use ops::roles::{Enforcement, RoleRules, RoleUse};
use ops::terminal::{counted, shell_word};
use serde_json::Value;

use super::Plan;
use super::difference::Difference;
use crate::{Error, Result, objects};

/// An annotation that a namespace is to get.
pub struct Grant {
    pub namespace: Value,
    key: String,
    patterns: String,
}

impl Grant {
    /// An annotation that someone has written since the plan was made stays.
    pub fn apply_to(&self, namespace: &mut Value) {
        let annotation = &mut namespace["metadata"]["annotations"][&self.key];
        if annotation.is_null() {
            *annotation = self.patterns.as_str().into();
        }
    }
}

impl Plan {
    /// `serving` is the DaemonSet whose agent gives pods their roles today.
    pub(super) fn note_roles(&mut self, api: &Api, serving: &Value) -> Result<()> {
        let Some(after) = self.goal.daemon_set().map(|it| RoleRules::of(&Daemon::any(it))) else {
            return Ok(());
        };
        let before = RoleRules::of(&Daemon::any(serving));
        if after.enforcement == Enforcement::None || after == before {
            return Ok(());
        }
        let migration =
            after.migration_from(&before, &api.list("/api/v1/namespaces")?, &RoleUse::list(api, &after)?);
        self.notes.push("A pod gets only the roles that its namespace allows.".to_owned());
        for (namespace, roles) in migration.in_use {
            self.notes.push(format!("Roles in use in {namespace}: {}.", Vec::from_iter(roles).join(", ")));
        }
        for (name, patterns) in migration.annotations {
            let grant = Grant {
                namespace: objects::reference("v1", "Namespace", "", &name),
                key: after.namespace_key.clone(),
                patterns,
            };
            self.differences.extend(Difference::of_editing(api, &grant.namespace, |it| grant.apply_to(it))?);
            self.grants.push(grant);
        }
        let (running, later): (Vec<_>, Vec<_>) = migration.losses.iter().partition(|it| it.is_running);
        self.warnings.extend(later.iter().map(|it| format!("new pods of {it} will be refused that role")));
        if !running.is_empty() {
            let pods: String = running.iter().map(|it| format!("\n  {it}")).collect();
            self.obstacle = Some(Error::Stopped(format!(
                "{} would be refused a role that is in use, so nothing was changed:{pods}\nAllow each role in its \
                 namespace's annotation {}, and in {} where that is set; or delete the pod; or pass `-- \
                 --namespace-restrictions=false`",
                counted(running.len(), "running pod"),
                shell_word(&after.namespace_key),
                iam::PERMITTED_KEY
            )));
        }
        Ok(())
    }
}
