//! `node-fault`: nodes on which the proxy reports that its rules cannot carry traffic.

use crate::prelude::*;

pub fn check(cluster: &Cluster, daemon: &NodeDaemon, out: &mut Findings) {
    // `stale-node` says which pods gave no state.
    let mut by_fault = BTreeMap::<_, Vec<_>>::new();
    for pod in daemon.pods.iter().flatten().flatten() {
        let faults = pod.state.iter().flat_map(|state| &state.faults);
        faults.for_each(|fault| by_fault.entry(fault).or_default().push(&pod.node));
    }
    for (fault, nodes) in by_fault {
        let found = format!("On {}, {fault}.", counted(nodes.len(), "node"));
        let confirm = cluster.commands.in_cluster("check").arg(format!("--node={}", nodes[0]));
        let fix = Fix::new("Correct that setting. This then shows whether traffic flows:", [confirm]);
        out.add(Critical, found, "Those connections fail, although the pod is ready.", fix)
            .affecting("Nodes", nodes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::check_state;

    #[test]
    fn a_fault_is_critical() {
        check_state("node-fault", json!({"faults": ["net.ipv4.ip_forward is off"]}))
            .assert_finds(Critical, "ip_forward");
    }

    #[test]
    fn a_proxy_without_faults_passes() {
        check_state("node-fault", json!({})).assert_passes();
    }
}
