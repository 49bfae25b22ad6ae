//! `misplaced-role`: a role annotation on a workload itself, instead of on its pod template.

use crate::prelude::*;
use crate::shared::role_annotations::{patch_template, role_keys};

pub fn check(cluster: &Cluster, out: &mut Findings) {
    for key in &role_keys(cluster) {
        for workload in cluster.workloads.iter().filter(|it| !it.pod_annotations.contains_key(key)) {
            let Some(role) = workload.annotations.get(key) else { continue };
            let kind = &workload.reference.kind;
            let found = format!("The annotation {key} is on the {kind} itself, not on its pods.");
            let impact = format!("They get the default role or none, instead of {role}.");
            let patch = json!({"metadata": {"annotations": {key: role}}});
            let fix = patch_template(cluster, workload, "Put it in the pod template.", patch);
            out.about(&workload.target).add(Warning, found, &impact, fix);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{check, deployment};

    const ID: &str = "misplaced-role";

    #[test]
    fn a_role_on_a_cron_job_itself_is_a_warning() {
        let outcome =
            check(ID, &["{kind: CronJob, metadata: {name: a, annotations: {iam.amazonaws.com/role: b}}}"]);
        let fix = &outcome.assert_finds(Warning, "on the CronJob itself").fix;
        assert!(
            fix.commands[0].to_string().contains(r#"{"spec":{"jobTemplate":{"spec":{"template":{"metadata""#)
        );
    }

    #[test]
    fn a_role_on_the_pod_template_passes() {
        check(ID, &[&deployment("a", "metadata: {annotations: {iam.amazonaws.com/role: b}}")])
            .assert_passes();
    }
}
