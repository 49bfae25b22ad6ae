//! What namespace restrictions do, or would do, to the roles that are in use.

use k8s_openapi::api::core::v1::Namespace;

use crate::prelude::*;

/// The roles that the workloads name. In a live cluster, `RoleUse::list` also finds those that a webhook gave to a
/// pod, but it has to list every pod.
pub fn role_uses(cluster: &Cluster, rules: &RoleRules) -> Vec<RoleUse> {
    cluster.workloads.iter().filter_map(|workload| workload.role_use(rules)).collect()
}

/// What must change for `uses` to be allowed under nodegate's restrictions.
pub fn migration(cluster: &Cluster, rules: &RoleRules, uses: &[RoleUse]) -> Migration {
    let namespaces = cluster.namespaces.as_deref().unwrap_or_default();
    rules.enforced(Enforcement::Strict).migration_from(&rules.enforced(Enforcement::None), namespaces, uses)
}

/// The commands that allow the roles in use, in the namespaces that have no annotation yet.
pub fn annotate(cluster: &Cluster, rules: &RoleRules, migration: &Migration) -> Vec<Command> {
    let annotate = |(name, patterns): (&String, _)| {
        let command = cluster.commands.on("annotate", &ObjectRef::of::<Namespace>("", name));
        command.arg(format!("{}={patterns}", rules.namespace_key))
    };
    migration.annotations.iter().map(annotate).collect()
}
