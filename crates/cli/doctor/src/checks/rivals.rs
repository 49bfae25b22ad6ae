//! `rival-proxy` and `rival-agent`: two daemons for one job.

use std::collections::BTreeMap;

use ops::daemons::Program;
use ops::terminal::counted;

use super::coverage::Reach;
use crate::mend::Mend;
use crate::placement::{is_foreign, is_gated, lies_within, selects_within};
use crate::report::{Id, Severity};
use crate::subject::Subject;
use crate::{Report, Scene};

const PROXIES_CLASH: &str = "They want the same ports, and whichever hooks in first decides where traffic \
                             goes, also when its rules are stale.";
const AGENTS_CLASH: &str = "Whichever redirect comes first decides a pod's role, by its own restrictions.";

/// `sightings` has, for each subject, the nodes on which it says that it sees a rival.
pub fn check(scene: &Scene<'_>, sightings: &[Vec<String>], report: &mut Report) {
    check_job(scene, Id::RivalProxy, Program::is_proxy, PROXIES_CLASH, report);
    check_job(scene, Id::RivalAgent, Program::is_iam_agent, AGENTS_CLASH, report);
    let explained =
        report.findings.iter().filter(|it| it.id == Id::RivalProxy).flat_map(|it| it.affected.1.clone());
    let explained: std::collections::HashSet<_> = explained.collect();
    for (subject, nodes) in scene.subjects.iter().zip(sightings) {
        let nodes: Vec<_> = nodes.iter().filter(|node| !explained.contains(*node)).collect();
        if !nodes.is_empty() {
            let evidence =
                format!("On {} it sees a kube-proxy that is no pod.", counted(nodes.len(), "node"));
            let mend = Mend::new(
                "Stop it on each of them. It may be a service, or part of k3s (--disable-kube-proxy).",
                [crate::shell::Command::new("systemctl disable --now kube-proxy")],
            );
            let finding = subject.label.finding(Id::RivalProxy, Severity::Critical, evidence);
            report.add(finding.affecting("Nodes", nodes).so(PROXIES_CLASH, mend));
        }
    }
}

fn check_job(scene: &Scene<'_>, id: Id, job: fn(Program) -> bool, consequence: &str, report: &mut Report) {
    let does_it = |it: &&Subject<'_>| job(it.daemon.program) && !is_foreign(it.daemon.pod_spec);
    let mut team: Vec<_> = scene.subjects.iter().filter(does_it).map(Reach::of).collect();
    // The one to keep comes first.
    team.sort_by_key(|reach| !reach.subject.daemon.program.is_nodegate());
    let mut shared: BTreeMap<(usize, usize), Vec<&str>> = BTreeMap::new();
    let mut sole = vec![0; team.len()];
    match &scene.inventory.machines {
        Ok(machines) => {
            for node in machines.iter().map(|machine| &machine.node) {
                let mut present = (0..team.len()).filter(|index| team[*index].misses(node).is_none());
                let Some(keeper) = present.next() else { continue };
                present.for_each(|rival| shared.entry((rival, keeper)).or_default().push(&node.name));
                sole[keeper] += 1;
            }
        }
        Err(reason) => {
            for (rival, reach) in team.iter().enumerate().skip(1) {
                report.skip(&[id], &reach.subject.label, reason);
                let keeper =
                    team[..rival].iter().position(|other| must_overlap(other.subject, reach.subject));
                shared.extend(keeper.map(|keeper| ((rival, keeper), Vec::new())));
            }
        }
    }
    for ((rival, keeper), nodes) in shared {
        let (is_needed, rival, keeper) = (sole[rival] > 0, team[rival].subject, team[keeper].subject);
        let place = if nodes.is_empty() { "the same nodes".to_owned() } else { counted(nodes.len(), "node") };
        let evidence = format!("It shares {place} with the {} ({}).", keeper.label.object, keeper.program());
        let mend = part(scene, rival, keeper, is_needed);
        report.add(
            rival
                .label
                .finding(id, Severity::Critical, evidence)
                .affecting("Nodes", nodes)
                .so(consequence, mend),
        );
    }
}

/// `is_needed` says that some node is known to have only the rival.
fn part(scene: &Scene<'_>, rival: &Subject<'_>, keeper: &Subject<'_>, is_needed: bool) -> Mend {
    let (mender, old, new) = (&scene.mender, &rival.daemon, &keeper.daemon);
    let is_replaceable =
        new.program.is_nodegate() && [Program::KubeProxy, Program::Kube2iam].contains(&old.program);
    if old.is_pod() {
        Mend::advice("Move its file out of the kubelet's manifests folder on each of them.")
    } else if is_gated(old.pod_spec) || is_gated(new.pod_spec) || is_replaceable && !new.is_pod() {
        mender
            .install(rival, "Let `nodegate install` hand its nodes over, which leaves none without a daemon.")
    } else if !is_needed && !new.is_pod() && lies_within(old.pod_spec, new.pod_spec) {
        Mend::new("Delete it, once the other is ready.", [mender.on_daemon("delete", rival)])
    } else {
        mender
            .edit(rival, "Other nodes may depend on it, so keep it off the shared ones with a node affinity.")
    }
}

/// Whether every node that one DaemonSet selects is also selected by the other.
fn must_overlap(one: &Subject<'_>, other: &Subject<'_>) -> bool {
    let (one, other) = (&one.daemon, &other.daemon);
    let is_nested =
        selects_within(one.pod_spec, other.pod_spec) || selects_within(other.pod_spec, one.pod_spec);
    is_nested && !one.is_pod() && !other.is_pod()
}
