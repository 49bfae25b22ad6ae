//! `uncovered-node`: the nodes that a daemon misses, grouped by cause.

use std::collections::{BTreeMap, HashSet};

use ops::daemons::Program;
use ops::placement::{Node, OS_LABEL, Obstacle, obstacles};
use ops::terminal::counted;
use serde_json::{Value, json};

use crate::mend::{Mend, POD_SPEC};
use crate::placement::{gate_excludes, is_foreign, is_gated, repelling_effects};
use crate::report::{Id, Severity};
use crate::subject::Subject;
use crate::{Report, Scene};

const ID: Id = Id::UncoveredNode;

/// Says which nodes a daemon is placed on.
pub struct Reach<'s> {
    pub subject: &'s Subject<'s>,
    static_nodes: HashSet<&'s str>,
}

impl<'s> Reach<'s> {
    pub fn of(subject: &'s Subject<'s>) -> Self {
        Self { subject, static_nodes: subject.static_nodes.iter().copied().collect() }
    }

    /// What keeps it off the node; `None` if it is there.
    pub fn misses(&self, node: &Node) -> Option<Vec<Obstacle>> {
        match self.subject.daemon.is_pod() {
            true => (!self.static_nodes.contains(node.name.as_str())).then(Vec::new),
            false => Some(obstacles(self.subject.daemon.pod_spec, node)).filter(|found| !found.is_empty()),
        }
    }
}

/// Daemons that do the same job may share the nodes between them.
pub fn check(scene: &Scene<'_>, report: &mut Report) {
    let doing = |job: fn(Program) -> bool| {
        let is_relevant =
            |it: &&Subject<'_>| it.daemon.program == Program::Other || !is_foreign(it.daemon.pod_spec);
        Vec::from_iter(scene.subjects.iter().filter(|it| job(it.daemon.program)).filter(is_relevant))
    };
    let others = doing(|program| program == Program::Other).into_iter().map(|other| vec![other]);
    for team in [doing(Program::is_proxy), doing(Program::is_iam_agent)].into_iter().chain(others) {
        match &scene.inventory.machines {
            Ok(machines) => check_team(scene, &team, machines.iter().map(|it| &it.node), report),
            Err(reason) => {
                team.iter().for_each(|subject| report.skip(&[ID], &subject.label, reason));
                if let [subject] = team[..] {
                    check_alone(scene, subject, report);
                }
            }
        }
    }
}

fn check_team<'n>(
    scene: &Scene<'_>,
    team: &[&Subject<'_>],
    nodes: impl Iterator<Item = &'n Node>,
    report: &mut Report,
) {
    let reaches: Vec<_> = team.iter().map(|subject| Reach::of(subject)).collect();
    let mut groups: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    let mut has_neighbours = team.len() > 1;
    for node in nodes {
        let Some(misses) = reaches.iter().map(|reach| reach.misses(node)).collect::<Option<Vec<_>>>() else {
            continue;
        };
        // Blame the DaemonSet that comes closest: one that was meant for the node fails only on taints.
        let is_gated_off = |index: usize| gate_excludes(team[index].daemon.pod_spec, node);
        let distance = |(index, found): &(usize, Vec<Obstacle>)| {
            (
                is_gated_off(*index),
                found.is_empty(),
                found.iter().filter(|it| !matches!(it, Obstacle::Taint(_))).count(),
                found.len(),
            )
        };
        let Some((index, found)) = misses.into_iter().enumerate().min_by_key(distance) else { continue };
        let is_for_other_system = match team[index].daemon.program {
            Program::Other => node.labels.contains_key(OS_LABEL) && found.iter().any(is_about_system),
            _ => node.is_foreign(),
        };
        let has_own = team[index].daemon.program.is_proxy() && node.has_own_proxy();
        has_neighbours |= has_own;
        if !is_for_other_system && !node.is_virtual() && !has_own {
            let found = if is_gated_off(index) { Vec::new() } else { found };
            groups.entry((index, found)).or_default().push(&node.name);
        }
    }
    for ((index, found), names) in groups {
        let subject = team[index];
        let causes = match (found.is_empty(), subject.daemon.is_pod()) {
            (true, true) => "no static pod is there".to_owned(),
            (true, false) => "the handover leaves them to a daemon that is not there".to_owned(),
            _ => Vec::from_iter(found.iter().map(ToString::to_string)).join("; "),
        };
        let is_lenient = !found.is_empty() && !found.iter().any(Obstacle::evicts);
        let stays = if is_lenient { " A pod that is there already stays, but is not replaced." } else { "" };
        let evidence = format!("It misses {}: {causes}.{stays}", counted(names.len(), "node"));
        let (severity, consequence) = harm(subject);
        let finding = subject.label.finding(ID, severity, evidence).affecting("Nodes", &names);
        report.add(finding.so(consequence, widen(scene, subject, &found, has_neighbours)));
    }
}

fn is_about_system(obstacle: &Obstacle) -> bool {
    matches!(obstacle, Obstacle::Selector(key, _) if key == OS_LABEL)
}

/// With no nodes to go by, only what would miss a node that is tainted one day.
fn check_alone(scene: &Scene<'_>, subject: &Subject<'_>, report: &mut Report) {
    let effects = repelling_effects(subject.daemon.pod_spec);
    if effects.is_empty() || subject.daemon.is_pod() {
        return;
    }
    let (severity, consequence) = harm(subject);
    let severity = if subject.daemon.program.is_iam_agent() { severity } else { Severity::Note };
    let evidence =
        format!("It would miss any node with a {} taint that it does not list.", effects.join(" or "));
    let patch = scene.mender.patch(subject, vec![tolerate_all(subject)]);
    let mend = withheld(scene, subject).unwrap_or_else(|| Mend::new("Tolerate every taint.", [patch]));
    report.add(subject.label.finding(ID, severity, evidence).so(consequence, mend));
}

fn harm(subject: &Subject<'_>) -> (Severity, &'static str) {
    match subject.daemon.program {
        program if program.is_iam_agent() => (
            Severity::Critical,
            "Every pod there reaches the real metadata service, and gets the node's own role.",
        ),
        program if program.is_proxy() => (Severity::Warning, "No Service works there, cluster DNS included."),
        _ => (Severity::Warning, "Its job is not done there."),
    }
}

fn tolerate_all(subject: &Subject<'_>) -> Value {
    let toleration = json!({"operator": "Exists"});
    match subject.daemon.pod_spec["tolerations"].is_array() {
        true => json!({"op": "add", "path": format!("{POD_SPEC}/tolerations/-"), "value": toleration}),
        false => json!({"op": "add", "path": format!("{POD_SPEC}/tolerations"), "value": [toleration]}),
    }
}

/// The mend for a daemon that no patch may spread.
fn withheld(scene: &Scene<'_>, subject: &Subject<'_>) -> Option<Mend> {
    if is_gated(subject.daemon.pod_spec) {
        let advice = "A handover is under way, so let `nodegate install` take those nodes, with a wider \
                      --node-selector or --toleration, or with --all-nodes.";
        return Some(scene.mender.install(subject, advice));
    }
    let advice = "Let it run on every node but those of kiam's servers: there it would intercept the server's \
                  own calls to the metadata service, and no pod would get a role. Keep other pods off those.";
    (subject.daemon.program == Program::Kiam)
        .then(|| Mend::new(advice, [scene.mender.kubectl(subject.home(), "get pods -o wide")]))
}

/// With `has_neighbours`, something else does its job on other nodes, which a patch could spread it to as well.
fn widen(scene: &Scene<'_>, subject: &Subject<'_>, found: &[Obstacle], has_neighbours: bool) -> Mend {
    const ADVICE: &str = "Unless they are left out on purpose, let it run there.";
    let mender = &scene.mender;
    if let Some(mend) = withheld(scene, subject) {
        return mend;
    } else if found.is_empty() {
        return Mend::advice("Copy the static pod's file to those nodes, or run the daemon as a DaemonSet.");
    } else if has_neighbours {
        return mender.edit(subject, format!("{ADVICE} Keep it off the nodes that another daemon serves."));
    }
    let remove = |path: &str| json!({"op": "remove", "path": format!("{POD_SPEC}/{path}")});
    let (mut operations, mut commands) = (Vec::new(), Vec::new());
    for obstacle in found {
        match obstacle {
            Obstacle::NodeName(_) => operations.push(remove("nodeName")),
            // Without this selector the pod would go to Windows nodes too.
            Obstacle::Selector(key, value) if key == OS_LABEL && value == "linux" => {
                let unlabelled = mender.kubectl("", "label nodes").word(format!("--selector=!{key}"));
                commands.push(unlabelled.word(format!("{key}={value}")));
            }
            Obstacle::Selector(key, _) if key != OS_LABEL => {
                operations
                    .push(remove(&format!("nodeSelector/{}", key.replace('~', "~0").replace('/', "~1"))));
            }
            // The same requirement may keep it off nodes where it would do harm.
            Obstacle::Affinity(_) | Obstacle::Selector(..) => return mender.edit(subject, ADVICE),
            Obstacle::Taint(_) => {}
        }
    }
    if found.iter().any(|it| matches!(it, Obstacle::Taint(_))) {
        operations.push(tolerate_all(subject));
    }
    commands.extend((!operations.is_empty()).then(|| mender.patch(subject, operations)));
    Mend::new(ADVICE, commands)
}
