//! `role-not-allowed`: pods that name a role which nodegate refuses in their namespace.

use crate::prelude::*;
use crate::shared::restrictions::{annotate, migration, role_uses};

const IMPACT: &str = "They get no credentials, and one that ran before the agent did halts its rollout.";
const ADVICE: &str = "Allow the roles that they should have, and no others. Where a namespace has an annotation, \
                      edit it; a refused pod's Events say what is wrong.";

pub fn check(cluster: &Cluster, daemon: &NodeDaemon, out: &mut Findings) {
    let mut pods = daemon.pods.iter().flatten().flatten();
    let reported = pods.find_map(|pod| pod.state.as_ref().ok()?.roles.base());
    let rules = RoleRules::of(daemon).with_base(reported);
    if daemon.program != Program::NodegateIam || rules.enforcement == Enforcement::None {
        return;
    }
    check_accounts(cluster, daemon, &rules, out);
    let (mut uses, status) = (role_uses(cluster, &rules), &daemon.workload.daemon_set_status);
    // What halts a rollout may be a pod that got its role from a webhook, and so is not in `uses`.
    let is_halted = status.number_unavailable > Some(0);
    if uses.is_empty() && !is_halted || out.require(cluster.namespaces.as_ref()).is_none() {
        return;
    }
    let allows_all = |it: &Migration| it.annotations.is_empty() && it.losses.is_empty();
    // Listing every pod is slow in a large cluster, so it is only done if something is wrong.
    if let Some(api) = cluster.source.api()
        && (is_halted || !allows_all(&migration(cluster, &rules, &uses)))
    {
        uses = out.require(RoleUse::list(api, &rules)).unwrap_or(uses);
    }
    let migration = migration(cluster, &rules, &uses);
    if allows_all(&migration) {
        return;
    }
    let mut refused = Vec::new();
    for (namespace, roles) in migration.in_use.iter().filter(|it| migration.annotations.contains_key(it.0)) {
        refused.push(format!("{namespace} ({})", Vec::from_iter(roles.iter().cloned()).join(", ")));
    }
    refused.extend(migration.losses.iter().map(ToString::to_string));
    // Once the restrictions are in force a refusal may be right, and a pasted command would grant a tenant any role.
    let is_in_force = !is_halted && status.number_ready > 0;
    let mut commands = if is_in_force { Vec::new() } else { annotate(cluster, &rules, &migration) };
    if is_in_force || !migration.losses.is_empty() {
        commands.push(cluster.commands.kubectl("", "get namespaces -o yaml"));
    }
    let found = "Pods name roles that their namespaces do not allow.";
    out.add(Warning, found, IMPACT, Fix::new(ADVICE, commands)).affecting("Refused", refused);
}

/// No command is offered: no earlier agent gave these roles, so only the operator can say which are right.
fn check_accounts(cluster: &Cluster, daemon: &NodeDaemon, rules: &RoleRules, out: &mut Findings) {
    let Some(api) = cluster.source.api().filter(|_| model::iam::wants_account_roles(daemon)) else {
        return;
    };
    let Some((uses, namespaces)) =
        out.require(RoleUse::list_of_accounts(api, rules)).zip(cluster.namespaces.as_ref().ok())
    else {
        return;
    };
    let refused = rules.refused(namespaces, &uses);
    if !refused.is_empty() {
        let found = "Pods' ServiceAccounts name roles that their namespaces do not allow.";
        out.add(Warning, found, "They get no credentials, and no default role either.", Fix::advice(ADVICE))
            .affecting("Refused", refused.iter().map(ToString::to_string));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Outcome, check, daemon_set, deployment};

    fn check_role(role: &str) -> Outcome {
        let agent = daemon_set("agent", "command: [nodegate, iam, --namespace-restrictions]", "");
        let shop = r#"{kind: Namespace, metadata: {name: shop, annotations: {iam.amazonaws.com/allowed-roles: '["web"]'}}}"#;
        let web =
            deployment("web", &format!("metadata: {{annotations: {{iam.amazonaws.com/role: {role}}}}}"));
        check("role-not-allowed", &[&agent, shop, &web])
    }

    #[test]
    fn an_unlisted_role_is_a_warning() {
        assert_eq!(
            check_role("admin").assert_finds(Warning, "do not allow").affected,
            ["shop/deployment/web (admin)"]
        );
    }

    #[test]
    fn a_listed_role_passes() {
        check_role("web").assert_passes();
    }
}
