//! `host-network-role`: pods that name a role, but bypass the IAM agent because they are on the host's network.

use crate::prelude::*;
use crate::shared::role_annotations::{patch_template, role_keys};

const IMPACT: &str = "Their requests bypass the IAM agent, so they get the node's own role instead.";
const ADVICE: &str = "Take it off the host's network, if it does not need that. Otherwise give it a token for \
                      nodegate's --container-credentials, or drop the annotation and use a web identity.";

pub fn check(cluster: &Cluster, out: &mut Findings) {
    let serves_tokens = cluster.daemons.iter().any(|it| it.is_on("container-credentials"));
    let bypasses_agent = |it: &&WorkloadSummary| {
        it.is_on_host_network && it.program != Program::Kiam && !(serves_tokens && it.has_pod_token)
    };
    for key in role_keys(cluster) {
        for workload in cluster.workloads.iter().filter(bypasses_agent) {
            let Some(role) = workload.pod_annotations.get(&key) else { continue };
            let found = format!("Its pods ask for the role {role}, but are on the host's network.");
            let fix = patch_template(cluster, workload, ADVICE, json!({"spec": {"hostNetwork": false}}));
            out.about(&workload.target).add(Warning, found, IMPACT, fix);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{check, daemon_set, deployment};

    const ID: &str = "host-network-role";
    const ROLE: &str = "annotations: {iam.amazonaws.com/role: dns}";

    #[test]
    fn a_role_on_the_hosts_network_is_a_warning() {
        let ingress = deployment("ingress", &format!("metadata: {{{ROLE}}}, spec: {{hostNetwork: true}}"));
        check(ID, &[&ingress]).assert_finds(Warning, "the role dns");
    }

    #[test]
    fn a_pod_with_a_token_passes_if_the_agent_takes_tokens() {
        let spec = "spec: {hostNetwork: true, volumes: [{name: eks-pod-identity-token}]}";
        let ingress = deployment("ingress", &format!("metadata: {{{ROLE}}}, {spec}"));
        check(ID, &[&ingress]).assert_finds(Warning, "the role dns");
        let agent = daemon_set("agent", "command: [nodegate, iam, --container-credentials]", "");
        check(ID, &[&ingress, &agent]).assert_passes();
    }

    #[test]
    fn a_role_on_the_pod_network_passes() {
        check(ID, &[&deployment("ingress", &format!("metadata: {{{ROLE}}}"))]).assert_passes();
    }

    #[test]
    fn a_pod_is_reported_only_if_its_owner_is_not_in_the_input() {
        let metadata =
            format!("name: a, namespace: shop, {ROLE}, ownerReferences: [{{kind: Job, name: once}}]");
        let pod = format!("{{kind: Pod, metadata: {{{metadata}}}, spec: {{hostNetwork: true}}}}");
        check(ID, &[&pod]).assert_finds(Warning, "the role dns");
        check(ID, &[&pod, "{kind: Job, metadata: {name: once, namespace: shop}}"]).assert_passes();
    }
}
