//! `rival-agent`: two IAM agents on one node.

use crate::prelude::*;
use crate::shared::overlap;

pub fn check(cluster: &Cluster, out: &mut Findings) {
    let impact = "Whichever agent's redirect comes first decides a pod's role, by its own restrictions.";
    overlap::report(cluster, Component::Iam, impact, out);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Outcome, check, daemon_set};

    fn check_beside_kiam_in(pool: &str) -> Outcome {
        let kiam = daemon_set("kiam", "command: [kiam, agent]", &format!("nodeSelector: {{pool: {pool}}}"));
        let node = "{kind: Node, metadata: {name: one, labels: {pool: a}}}";
        check("rival-agent", &[&daemon_set("agent", "command: [kube2iam]", ""), &kiam, node])
    }

    #[test]
    fn two_agents_on_a_node_are_critical() {
        check_beside_kiam_in("a")
            .assert_finds(Critical, "shares 1 node with the DaemonSet kube-system/agent");
    }

    #[test]
    fn agents_on_different_nodes_pass() {
        check_beside_kiam_in("b").assert_passes();
    }
}
