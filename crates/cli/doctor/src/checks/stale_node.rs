//! `stale-node`: nodegate pods that have old data, have rules that the kernel refuses, or are not ready.

use crate::prelude::*;

pub fn check(cluster: &Cluster, daemon: &NodeDaemon, out: &mut Findings) {
    if !daemon.program.is_nodegate() {
        return;
    }
    let Some(pods) = daemon.require_pods(out) else { return };
    let (mut by_fault, mut without_state) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, usize>::new());
    for pod in pods {
        match (pod.staleness(cluster.options.max_data_age), &pod.state) {
            (Some(fault), _) => by_fault.entry(fault).or_default().push(pod),
            (None, Err(cause)) => *without_state.entry(cause).or_default() += 1,
            (None, Ok(_)) => {}
        }
    }
    for (cause, count) in without_state {
        out.skip(format!("{count} of {} gave no state: {cause}", counted(pods.len(), "pod")));
    }
    let impact = match daemon.program.is_proxy() {
        true => "Connections from there may go to pods that are gone, and miss new ones.",
        false => "Pods there may be refused their credentials.",
    };
    for (fault, pods) in by_fault {
        let found = format!("On {}, {fault}.", counted(pods.len(), "node"));
        let logs = cluster.commands.on("logs --tail=50", &pods[0].reference);
        let fix = Fix::new("Its log names the cause and the fix.", [logs]);
        out.add(Critical, found, impact, fix).affecting("Nodes", pods.iter().map(|pod| &pod.node));
    }
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::fixtures::{Outcome, check_cluster, daemon_set, with_pod};

    const READY: &str = "conditions: [{type: Ready, status: 'True'}]";
    const LONG_UNREADY: &str =
        "conditions: [{type: Ready, status: 'False', lastTransitionTime: '2020-01-01T00:00:00Z'}]";

    fn just_started() -> String {
        format!(
            "conditions: [{{type: Ready, status: 'False', lastTransitionTime: '{}'}}]",
            jiff::Timestamp::now()
        )
    }

    fn check_pod(status: &str, state: Option<Value>) -> Outcome {
        let proxy = daemon_set("proxy", "command: [nodegate, proxy]", "");
        check_cluster("stale-node", &with_pod(&proxy, &format!("{{kind: Pod, status: {{{status}}}}}"), state))
    }

    #[test]
    fn fresh_data_passes() {
        check_pod(READY, Some(json!({"dataAgeSeconds": 29}))).assert_passes();
    }

    #[test]
    fn old_data_is_critical() {
        check_pod(READY, Some(json!({"dataAgeSeconds": 31}))).assert_finds(Critical, "out of touch");
    }

    #[test]
    fn refused_rules_are_critical_even_during_start_up() {
        let state = json!({"dataAgeSeconds": 0, "servicesSetAside": 1});
        check_pod(&just_started(), Some(state)).assert_finds(Critical, "refuses");
    }

    #[test]
    fn a_pod_that_is_starting_passes() {
        check_pod(&just_started(), Some(json!({"dataAgeSeconds": 0, "pending": ["the kernel"]})))
            .assert_passes();
    }

    #[test]
    fn a_pod_that_stays_pending_is_critical() {
        let state = json!({"dataAgeSeconds": 0, "pending": ["the kernel"]});
        check_pod(LONG_UNREADY, Some(state)).assert_finds(Critical, "pending: the kernel");
    }

    #[test]
    fn a_crashing_pod_is_critical_at_once() {
        let status = format!(
            "{}, containerStatuses: [{{state: {{waiting: {{reason: CrashLoopBackOff}}}}}}]",
            just_started()
        );
        check_pod(&status, None).assert_finds(Critical, "not ready (CrashLoopBackOff)");
    }

    #[test]
    fn a_ready_pod_without_state_is_not_checked() {
        check_pod(READY, None).assert_no_finding().assert_skips("1 of 1 pod gave no state");
    }
}
