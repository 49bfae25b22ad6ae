//! `iam-server-down`: IAM agents whose credentials servers are missing, or not all ready.

use model::{Error, Workload};

use crate::prelude::*;

const OUTAGE: &str = "New pods get no credentials, and running ones lose theirs within an hour.";

pub fn check(cluster: &Cluster, daemon: &NodeDaemon, out: &mut Findings) {
    let Some(reference) = model::iam::server_of(daemon) else { return };
    let server = match cluster.source.require::<Workload>(&reference) {
        Err(Error::NotInCluster(_)) => {
            let fix = Fix::new(
                "Set the servers up.",
                [cluster.commands.nodegate("install --component iam --iam-server")],
            );
            out.add(
                Critical,
                format!("It gets credentials from the {reference}, which does not exist."),
                OUTAGE,
                fix,
            );
            return;
        }
        found => found,
    };
    let Some(server) = out.require(server) else { return };
    let status = &server.daemon_set_status;
    if status.observed_generation.is_none() {
        return out.skip("only a running DaemonSet can tell");
    }
    let (ready, wanted) = (status.number_ready, status.desired_number_scheduled);
    let logs = cluster
        .commands
        .kubectl(reference.namespace(), "logs --prefix -l app.kubernetes.io/component=iam-server");
    let read_logs = || Fix::new("Their logs say why.", [logs]);
    let labels = model::iam::server_labels(&server);
    let add_nodes =
        || Fix::advice(format!("Label more trusted nodes {labels}, or change --iam-server-nodes."));
    let (severity, found, impact, fix) = match (ready, wanted) {
        (_, 0) => {
            (Critical, "No node has the labels to run a credentials server.".to_owned(), OUTAGE, add_nodes())
        }
        (0, _) => (Critical, "None of its credentials servers is ready.".to_owned(), OUTAGE, read_logs()),
        _ if ready < wanted => {
            let found = format!("Only {ready} of its {wanted} credentials servers are ready.");
            (Warning, found, "The others carry all agents, with less to spare.", read_logs())
        }
        (1, _) => (
            Note,
            "It has one credentials server.".to_owned(),
            "While that is down, new pods get no credentials.",
            add_nodes(),
        ),
        _ => return,
    };
    out.add(severity, found, impact, fix);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Outcome, check, daemon_set};

    fn check_ready(ready: u8, wanted: u8) -> Outcome {
        let agent = daemon_set("agent", "command: [nodegate, iam, --iam-server-namespace=kube-system]", "");
        let status =
            format!("{{observedGeneration: 1, numberReady: {ready}, desiredNumberScheduled: {wanted}}}");
        let metadata = "{name: nodegate-iam-server, namespace: kube-system}";
        check(
            "iam-server-down",
            &[&agent, &format!("{{kind: DaemonSet, metadata: {metadata}, status: {status}}}")],
        )
    }

    #[test]
    fn the_severity_follows_the_number_that_are_ready() {
        check_ready(0, 0).assert_finds(Critical, "No node has the labels");
        check_ready(0, 3).assert_finds(Critical, "None of its");
        check_ready(2, 3).assert_finds(Warning, "Only 2 of its 3");
        check_ready(1, 1).assert_finds(Note, "one credentials server");
        check_ready(3, 3).assert_passes();
    }

    #[test]
    fn an_agent_without_servers_passes() {
        check("iam-server-down", &[&daemon_set("agent", "command: [nodegate, iam]", "")]).assert_passes();
    }
}
