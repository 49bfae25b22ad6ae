//! `uncovered-node`: the nodes on which a daemon does not run, grouped by cause.

use model::placement::{Node, OS_LABEL, Obstacle, obstacles, untolerated_effects};

use crate::input::Input;
use crate::prelude::*;
use crate::shared::overlap::{daemons_for, is_on_node};
use crate::shared::placement::{handover_requirement, is_in_handover};

const POD_SPEC: &str = "/spec/template/spec";

pub fn check(cluster: &Cluster, out: &mut Findings) {
    // Daemons that do the same job may divide the nodes between them, so they are judged as a group.
    let requested = cluster.daemons.iter().filter(|it| it.program == Program::Other).map(|it| vec![it]);
    for group in Component::ALL.map(|job| daemons_for(cluster, job)).into_iter().chain(requested) {
        match &cluster.nodes {
            Ok(nodes) => check_nodes(cluster, &group, nodes, out),
            Err(reason) => {
                group.iter().for_each(|daemon| out.about(&daemon.target).skip(reason));
                if let [daemon] = group[..] {
                    check_tolerations(daemon, out);
                }
            }
        }
    }
}

fn check_nodes(cluster: &Cluster, group: &[&NodeDaemon], nodes: &[Node], out: &mut Findings) {
    let mut by_cause = BTreeMap::<_, Vec<&str>>::new();
    let mut has_peers = group.len() > 1;
    for node in nodes.iter().filter(|node| !group.iter().any(|daemon| is_on_node(daemon, node))) {
        let Some((index, obstacles)) = closest(group, node) else { continue };
        let is_os_selector = |it: &Obstacle| matches!(it, Obstacle::Selector(key, _) if key == OS_LABEL);
        let is_other_os = match group[index].program {
            Program::Other => node.labels.contains_key(OS_LABEL) && obstacles.iter().any(is_os_selector),
            _ => !node.is_linux(),
        };
        let has_own_proxy = group[index].program.is_proxy() && node.has_own_proxy();
        has_peers |= has_own_proxy;
        if !is_other_os && !node.is_virtual() && !has_own_proxy {
            by_cause.entry((index, obstacles)).or_default().push(&node.name);
        }
    }
    let has_unread_daemons = cluster.unread.iter().any(|it| it.inputs.contains(&Input::Daemons));
    for ((index, obstacles), names) in by_cause {
        let daemon = group[index];
        let cause = match (obstacles.is_empty(), daemon.workload.is_pod()) {
            (true, true) => "no static pod is there".to_owned(),
            (true, false) => "the handover leaves them to a daemon that is not there".to_owned(),
            _ => Vec::from_iter(obstacles.iter().map(ToString::to_string)).join("; "),
        };
        let mut found = format!("It misses {}: {cause}.", counted(names.len(), "node"));
        if !obstacles.is_empty() && !obstacles.iter().any(Obstacle::evicts) {
            found += " A pod that is there already stays, but is not replaced.";
        }
        let may_be_covered = has_unread_daemons || daemon.workload.is_pod() && !cluster.is_live();
        let caveat = may_be_covered.then_some("a daemon that cannot be seen may run there");
        let ((severity, impact), fix) = (impact(daemon), extend(daemon, &obstacles, has_peers));
        out.about(&daemon.target).add(severity, found, impact, fix).unless(caveat).affecting("Nodes", names);
    }
}

/// The index of the daemon that comes closest to running on `node`, and what keeps it off. There are no obstacles for
/// a static pod, nor for a DaemonSet whose handover gives the node to another.
fn closest(group: &[&NodeDaemon], node: &Node) -> Option<(usize, Vec<Obstacle>)> {
    let candidates = group.iter().enumerate().map(|(index, daemon)| {
        let is_handed_over = handover_requirement(daemon.pod_spec()).is_some_and(|it| !node.meets(it));
        let is_static = daemon.workload.is_pod();
        let found = if is_static || is_handed_over { Vec::new() } else { obstacles(daemon.pod_spec(), node) };
        // A DaemonSet that was meant for the node fails only on taints.
        let selectors = found.iter().filter(|it| !matches!(it, Obstacle::Taint(_))).count();
        ((is_handed_over, is_static, selectors, found.len()), (index, found))
    });
    candidates.min().map(|(_, closest)| closest)
}

/// Without Nodes, all that can be said is that a tainted node would be missed.
fn check_tolerations(daemon: &NodeDaemon, out: &mut Findings) {
    let effects = untolerated_effects(daemon.pod_spec());
    if effects.is_empty() || daemon.workload.is_pod() {
        return;
    }
    let found = format!("It would miss any node with an unlisted {} taint.", effects.join(" or "));
    let patch = Fix::new("Tolerate every taint.", [daemon.json_patch(&[tolerate_all(daemon)])]);
    let severity = if daemon.program.is_iam_agent() { Warning } else { Note };
    out.add(severity, found, impact(daemon).1, fix_without_patch(daemon).unwrap_or(patch));
}

fn impact(daemon: &NodeDaemon) -> (Severity, &'static str) {
    match daemon.program.component() {
        Some(Component::Iam) => {
            (Critical, "Pods there reach the real metadata service, and get the node's role.")
        }
        Some(Component::Proxy) => (Warning, "No Service works there, cluster DNS included."),
        None => (Warning, "Its job is not done there."),
    }
}

fn tolerate_all(daemon: &NodeDaemon) -> Value {
    let toleration = json!({"operator": "Exists"});
    match daemon.pod_spec().tolerations {
        Some(_) => json!({"op": "add", "path": format!("{POD_SPEC}/tolerations/-"), "value": toleration}),
        None => json!({"op": "add", "path": format!("{POD_SPEC}/tolerations"), "value": [toleration]}),
    }
}

/// The fix for a daemon that a patch must not put on more nodes.
fn fix_without_patch(daemon: &NodeDaemon) -> Option<Fix> {
    if is_in_handover(daemon.pod_spec()) {
        let advice = "A handover is under way, so let `nodegate install` take those nodes, with a wider \
                      --node-selector or --toleration, or with --all-nodes.";
        return Some(daemon.fix_by_install(advice));
    }
    let advice = "Let it run on every node but those of kiam's servers: there it would intercept the server's own \
                  calls to the metadata service, and no pod would get a role. Keep other pods off those nodes.";
    let list_pods = daemon.commands.kubectl(daemon.namespace(), "get pods -o wide");
    (daemon.program == Program::Kiam).then(|| Fix::new(advice, [list_pods]))
}

/// Removes the obstacles. With `has_peers`, other nodes have another daemon for the job, and a patch could put this
/// one on them too.
fn extend(daemon: &NodeDaemon, obstacles: &[Obstacle], has_peers: bool) -> Fix {
    const ADVICE: &str = "Unless they are left out on purpose, let it run there.";
    if let Some(fix) = fix_without_patch(daemon) {
        return fix;
    } else if obstacles.is_empty() {
        return Fix::advice("Copy the static pod's file to those nodes, or run the daemon as a DaemonSet.");
    } else if has_peers {
        return daemon.fix_by_editing(format!("{ADVICE} Keep it off the nodes that another daemon serves."));
    }
    let remove = |path: &str| json!({"op": "remove", "path": format!("{POD_SPEC}/{path}")});
    let escaped = |key: &str| key.replace('~', "~0").replace('/', "~1");
    let (mut operations, mut commands) = (Vec::new(), Vec::new());
    for obstacle in obstacles {
        match obstacle {
            Obstacle::NodeName(_) => operations.push(remove("nodeName")),
            // Without this selector the pod would go to Windows nodes too, so label the nodes instead.
            Obstacle::Selector(key, value) if key == OS_LABEL && value == "linux" => {
                let label = format!("label nodes --selector=!{OS_LABEL} {OS_LABEL}=linux");
                commands.push(daemon.commands.kubectl("", &label));
            }
            Obstacle::Selector(key, _) if key != OS_LABEL => {
                operations.push(remove(&format!("nodeSelector/{}", escaped(key))));
            }
            // The same requirement may keep the daemon off nodes where it would do harm.
            Obstacle::Affinity(_) | Obstacle::Selector(..) => return daemon.fix_by_editing(ADVICE),
            Obstacle::Taint(_) => operations.push(tolerate_all(daemon)),
        }
    }

    // One toleration covers all the taints.
    operations.dedup();
    commands.extend((!operations.is_empty()).then(|| daemon.json_patch(&operations)));
    Fix::new(ADVICE, commands)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{check, daemon_set};

    const ID: &str = "uncovered-node";
    const AGENT: &str = "command: [kube2iam]";
    const TAINTED: &str =
        "{kind: Node, metadata: {name: gpu}, spec: {taints: [{key: gpu, effect: NoSchedule}]}}";

    #[test]
    fn a_node_without_an_agent_is_critical() {
        let outcome = check(ID, &[&daemon_set("agent", AGENT, ""), TAINTED]);
        assert_eq!(outcome.assert_finds(Critical, "the taint gpu:NoSchedule").affected, ["gpu"]);
    }

    #[test]
    fn a_node_without_a_proxy_is_a_warning() {
        check(ID, &[&daemon_set("proxy", "command: [kube-proxy]", ""), TAINTED])
            .assert_finds(Warning, "1 node");
    }

    #[test]
    fn a_second_daemon_may_cover_the_node() {
        let second = daemon_set("second", AGENT, "tolerations: [{key: gpu}]");
        check(ID, &[&daemon_set("agent", AGENT, ""), &second, TAINTED]).assert_passes();
    }

    #[test]
    fn without_nodes_a_missing_toleration_is_a_warning() {
        check(ID, &[&daemon_set("agent", AGENT, "")])
            .assert_skips("no Node")
            .assert_finds(Warning, "would miss");
    }

    #[test]
    fn an_invalid_daemon_set_may_cover_the_node() {
        let invalid = daemon_set("second", AGENT, "hostNetwork: 7");
        check(ID, &[&daemon_set("agent", AGENT, ""), &invalid, TAINTED])
            .assert_finds(Warning, "cannot be seen");
    }

    #[test]
    fn an_invalid_node_hides_no_other() {
        let invalid = "{kind: Node, metadata: {name: odd}, spec: {taints: 7}}";
        let outcome = check(ID, &[invalid, TAINTED, &daemon_set("agent", AGENT, "")]);
        outcome.assert_skips("spec.taints").assert_finds(Critical, "1 node");
    }
}
