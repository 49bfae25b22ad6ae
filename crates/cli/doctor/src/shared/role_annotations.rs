//! Helpers for the checks of a workload's role annotation.

use std::collections::BTreeSet;

use crate::prelude::*;

/// The annotations from which the cluster's IAM agents take a pod's role. With no agent, it is the default one.
pub fn role_keys(cluster: &Cluster) -> BTreeSet<String> {
    let agents = cluster.daemons.iter().filter(|daemon| daemon.program.is_iam_agent());
    let keys = BTreeSet::from_iter(agents.map(|agent| RoleRules::of(agent).role_key));
    if keys.is_empty() { [iam_config::DEFAULT_ROLE_KEY.to_owned()].into() } else { keys }
}

/// A fix that merges `patch` into the workload's pod template, where that is possible and safe.
pub fn patch_template(cluster: &Cluster, workload: &WorkloadSummary, advice: &str, patch: Value) -> Fix {
    let kubectl = |verb| cluster.commands.on(verb, &workload.reference);
    let spec = json!({"spec": {"template": patch}});
    let merge = |patch: Value| kubectl("patch").arg("-p").arg(patch);
    match &*workload.reference.kind {
        // Their specs cannot be changed.
        "Pod" | "Job" => Fix::advice(format!("{advice} Then create it again.")),
        // A daemon may depend on the host's network, and every node on the daemon.
        "DaemonSet" => Fix::new(advice, [kubectl("get").args("-o yaml")]),
        "CronJob" => Fix::new(advice, [merge(json!({"spec": {"jobTemplate": spec}}))]),
        _ => Fix::new(advice, [merge(spec)]),
    }
}
