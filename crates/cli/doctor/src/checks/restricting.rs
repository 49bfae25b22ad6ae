//! The roles in use that namespace restrictions cut off, or would, and the annotations that allow them.

use ops::roles::{Enforcement, Migration, RoleRules, RoleUse};

use crate::inventory::Kind;
use crate::mend::Mend;
use crate::report::{Id, Severity};
use crate::shell::Command;
use crate::subject::Subject;
use crate::workloads::Workload;
use crate::{Report, Scene};

const ADVICE: &str = "Make sure that each namespace's annotation lists the roles that it should have, since any other is refused.";

/// Turns the restrictions on, if every role in use is then sure to be allowed. Also returns the uses that are not.
pub fn mend(scene: &Scene<'_>, subject: &Subject<'_>, workloads: &[Workload<'_>]) -> (Mend, Vec<RoleUse>) {
    let (mender, rules) = (&scene.mender, RoleRules::of(&subject.daemon));
    let listed = scene.inventory.api.as_ref().and_then(|api| RoleUse::list(api, &rules).ok());
    let is_all_in_sight = listed.is_some();
    let namespaces = scene.inventory.list(Kind::NAMESPACE).unwrap_or_default();
    let migration = migration(&rules, &namespaces, &listed.unwrap_or_else(|| uses(workloads, &rules)));
    let annotations = commands(scene, &rules, &migration);
    let next = if !migration.losses.is_empty() {
        "Some roles in use may not be listed, so allow those first, and then turn the restrictions on."
    } else if !is_all_in_sight {
        "Not every workload is in sight, so audit the whole cluster before you turn the restrictions on."
    } else {
        let flag =
            mender.flags(subject, &["namespace-restrictions"], &["--namespace-restrictions".to_owned()]);
        let advice = format!("{ADVICE} Then turn the restrictions on.");
        return (mender.change(subject, advice, annotations.into_iter().chain([flag])), Vec::new());
    };
    let show = mender.kubectl("", "get namespaces -o yaml");
    (Mend::new(format!("{ADVICE} {next}"), annotations.into_iter().chain([show])), migration.losses)
}

/// `role-not-allowed`: the roles that nodegate's restrictions refuse.
pub fn check(scene: &Scene<'_>, subject: &Subject<'_>, workloads: &[Workload<'_>], report: &mut Report) {
    let (rules, label) = (RoleRules::of(&subject.daemon), &subject.label);
    let mut uses = uses(workloads, &rules);
    // A pod may have got its role from a webhook, and be what halts a rollout.
    let is_halted = subject.daemon.object["status"]["numberUnavailable"].as_u64() > Some(0);
    if uses.is_empty() && !is_halted {
        return;
    }
    let Some(namespaces) = report.need(&[Id::RoleNotAllowed], label, scene.inventory.list(Kind::NAMESPACE))
    else {
        return;
    };
    let is_clean = |it: &Migration| it.annotations.is_empty() && it.losses.is_empty();
    // Listing every pod is slow in a large cluster.
    if let Some(api) = scene
        .inventory
        .api
        .as_ref()
        .filter(|_| is_halted || !is_clean(&migration(&rules, &namespaces, &uses)))
    {
        uses = report.need(&[Id::RoleNotAllowed], label, RoleUse::list(api, &rules)).unwrap_or(uses);
    }
    let migration = migration(&rules, &namespaces, &uses);
    if is_clean(&migration) {
        return;
    }
    let unannotated = migration.in_use.iter().filter(|(name, _)| migration.annotations.contains_key(*name));
    let unannotated = unannotated
        .map(|(name, roles)| format!("{name} ({})", Vec::from_iter(roles.iter().cloned()).join(", ")));
    let finding = label.finding(
        Id::RoleNotAllowed,
        Severity::Warning,
        "Pods name roles that their namespaces do not allow.",
    );
    let finding =
        finding.affecting("Refused", unannotated.chain(migration.losses.iter().map(ToString::to_string)));
    // Once the restrictions are in force, a refusal may be right, and a pasted command would grant what a tenant asked for.
    let is_in_force = !is_halted && subject.daemon.object["status"]["numberReady"].as_u64() > Some(0);
    let grants = if is_in_force { Vec::new() } else { commands(scene, &rules, &migration) };
    let show = (is_in_force || !migration.losses.is_empty())
        .then(|| scene.mender.kubectl("", "get namespaces -o yaml"));
    let advice = "Allow those that they should have, and no others. Where a namespace has an annotation, edit it; a refused pod's Events say what is wrong.";
    report.add(finding.so(
        "They get no credentials, and one that ran before the agent did halts its rollout.",
        Mend::new(advice, grants.into_iter().chain(show)),
    ));
}

fn uses(workloads: &[Workload<'_>], rules: &RoleRules) -> Vec<RoleUse> {
    workloads.iter().filter_map(|it| RoleUse::of(&it.entry.value, it.pod, rules)).collect()
}

fn migration(rules: &RoleRules, namespaces: &[serde_json::Value], uses: &[RoleUse]) -> Migration {
    rules.enforced(Enforcement::Strict).migration_from(&rules.enforced(Enforcement::None), namespaces, uses)
}

fn commands(scene: &Scene<'_>, rules: &RoleRules, migration: &Migration) -> Vec<Command> {
    let annotate = |(name, patterns): (&String, _)| {
        scene.mender.on("annotate", "namespace", "", name).word(format!("{}={patterns}", rules.namespace_key))
    };
    migration.annotations.iter().map(annotate).collect()
}
