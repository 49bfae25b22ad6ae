//! `node-role-as-default`: an IAM agent that gives the node's own role to every pod that names none.

use crate::prelude::*;

const FLAG: &str = "auto-discover-default-role";
const IMPACT: &str = "Such a pod can assume every role that the node can, and its permissions change with the node \
                      that it lands on.";

pub fn check(cluster: &Cluster, daemon: &NodeDaemon, out: &mut Findings) {
    if !daemon.program.is_iam_agent() || !daemon.is_on(FLAG) {
        return;
    }
    let key = RoleRules::of(daemon).role_key;
    let mut workloads = Vec::from_iter(&cluster.workloads);
    workloads.retain(|it| !it.pod_annotations.contains_key(&key) && !it.is_on_host_network);
    workloads.sort_by_key(|it| !it.may_use_aws);
    let all = counted(workloads.len(), "workload");
    let extent = match workloads.iter().filter(|it| it.may_use_aws).count() {
        _ if workloads.is_empty() => "No workload that can be seen relies on that yet.".to_owned(),
        0 => format!("That applies to {all}, though none shows a sign of using AWS."),
        some => format!("That applies to {all}, of which the first {some} may use AWS."),
    };
    let found = format!("With --{FLAG}, a pod that names no role gets the node's. {extent}");
    // The flag also discovers the base ARN of short role names, which must keep working.
    let base = (!daemon.is_on("auto-discover-base-arn")).then(|| "--auto-discover-base-arn".to_owned());
    let advice = format!("Give each workload that uses AWS its own role, in {key}. Then drop the flag.");
    let fix = daemon.fix(advice, [daemon.patch_flags(&[FLAG, "base-role-arn"], base.as_slice())]);
    out.add(Warning, found, IMPACT, fix).affecting("Workloads", workloads.iter().map(|it| it.path()));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{check, daemon_set, deployment};

    const ID: &str = "node-role-as-default";

    #[test]
    fn workloads_that_may_use_aws_are_listed_first() {
        let agent = daemon_set("agent", &format!("command: [kube2iam, --{FLAG}]"), "hostNetwork: true");
        let dns = deployment("dns", "spec: {containers: [{image: external-dns}]}");
        let outcome = check(ID, &[&agent, &deployment("blog", ""), &dns]);
        assert_eq!(
            outcome.assert_finds(Warning, "the first 1").affected,
            ["shop/deployment/dns", "shop/deployment/blog"]
        );
    }

    #[test]
    fn an_agent_without_the_flag_passes() {
        check(ID, &[&daemon_set("agent", "command: [kube2iam]", ""), &deployment("blog", "")])
            .assert_passes();
    }
}
