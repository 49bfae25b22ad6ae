//! `no-node-restriction`: credentials servers in a cluster whose kubelets may label their own nodes as they like.

use crate::prelude::*;

const LABEL: &str = "node-restriction.kubernetes.io/nodegate-doctor";
const IMPACT: &str =
    "Whoever breaks into a worker can make it a server's node, or make up pods with any role.";
const ADVICE: &str = "Add NodeRestriction to --enable-admission-plugins of every API server.";

pub fn check(cluster: &Cluster, daemon: &NodeDaemon, out: &mut Findings) {
    if model::iam::server_of(daemon).is_none() {
        return;
    }
    let Some((api, node)) = cluster.source.api().zip(cluster.nodes.iter().flatten().next()) else {
        return out.skip("only an API server can tell");
    };
    match api.try_label_as_kubelet(&node.name, LABEL) {
        Ok(()) => {
            let found =
                format!("The API server would let the kubelet of {} set the label {LABEL}.", node.name);
            out.add(Critical, found, IMPACT, Fix::advice(ADVICE));
        }
        // This is how the admission plugin refuses, unlike the authorizer.
        Err(refusal) if refusal.to_string().contains(LABEL) => {}
        Err(other) => out.skip(format_args!("a kubelet could not be impersonated: {other}")),
    }
}
