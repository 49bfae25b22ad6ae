//! Lets running pods keep their roles when the IAM agent becomes stricter.

use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::api::rbac::v1::ClusterRole;
use model::daemon::Program;
use model::roles::{Enforcement, RoleRules, RoleUse};
use model::{Object, ObjectRef, iam};
use terminal::{counted, shell_word, short_list};

use super::state::{Change, NamespaceAnnotation, Plan, RoleChange};
use crate::daemon_set::DaemonSet;
use crate::error::Error;
use crate::kiam;

impl Plan {
    /// `serving` is the DaemonSet that gives pods their roles today.
    pub(super) fn compare_role_rules(&mut self, serving: &DaemonSet, wanted: &DaemonSet) {
        let [mut before, after] = [serving, wanted].map(|it| RoleRules::of(&it.daemon));
        if let Some(server) = self.record.kiam_server().filter(|_| serving.daemon.program == Program::Kiam) {
            before = kiam::role_rules(&server, &after);
        }
        if after.enforcement != Enforcement::None && after != before {
            self.role_change = Some(RoleChange { before, after });
        }
    }

    /// `serving_objects` are those of an earlier nodegate, whose ClusterRole shows whether it reads ServiceAccounts.
    pub(super) fn compare_account_roles(
        &mut self,
        serving: &DaemonSet,
        serving_objects: &[Object],
        wanted: &DaemonSet,
    ) {
        let reads = |it: &DaemonSet| iam::wants_account_roles(&it.daemon);
        let mut rules = serving_objects.iter().filter_map(|it| it.cast::<ClusterRole>()?.rules).flatten();
        let may_read = rules.any(|rule| rule.resources.iter().flatten().any(|it| it == "serviceaccounts"));
        if iam::has_default_role(&serving.daemon) && reads(wanted) && !(may_read && reads(serving)) {
            self.first_account_roles = Some(RoleRules::of(&wanted.daemon));
        }
    }

    /// `uses` are the pods whose ServiceAccounts name a role.
    pub fn warn_of_account_roles(&mut self, uses: &[RoleUse]) {
        self.warnings.extend((!uses.is_empty()).then(|| {
            format!(
                "the default role will give way to the ServiceAccount's, or to none if the namespace does not allow \
                 that, for {}: {}. To keep the default role, pass --set service-account-roles=false",
                counted(uses.len(), "pod"),
                short_list(uses.iter().map(ToString::to_string))
            )
        }));
    }

    /// Adds the annotations that keep the roles in use allowed. Blocks the plan if a running pod would still lose its role.
    pub fn keep_roles(
        &mut self,
        RoleChange { before, after }: &RoleChange,
        namespaces: &[Namespace],
        uses: &[RoleUse],
    ) {
        let migration = after.migration_from(before, namespaces, uses);
        self.notes.push("A pod gets only the roles that its namespace allows.".to_owned());
        for (namespace, roles) in migration.in_use {
            self.notes.push(format!("Roles in use in {namespace}: {}.", Vec::from_iter(roles).join(", ")));
        }
        for (name, value) in migration.annotations {
            let (namespace, key) = (ObjectRef::of::<Namespace>("", &name), after.namespace_key.clone());
            self.changes.push(Change::Annotate(NamespaceAnnotation { namespace, key, value }));
        }
        let (running, later): (Vec<_>, Vec<_>) = migration.losses.iter().partition(|it| it.is_running);
        self.warnings.extend(later.iter().map(|it| format!("new pods of {it} will be refused that role")));
        if !running.is_empty() {
            let pods: String = running.iter().map(|it| format!("\n  {it}")).collect();
            self.blocker = Some(Error::stopped(format_args!(
                "{} would be refused a role that is in use, so nothing was changed:{pods}\nAllow each role in its \
                 namespace's annotation {}, and in {} where that is set; or delete the pod; or pass `-- \
                 --namespace-restrictions=false`",
                counted(running.len(), "running pod"),
                shell_word(&after.namespace_key),
                iam_config::PERMITTED_KEY
            )));
        }
    }
}
