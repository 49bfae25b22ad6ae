//! `node-role-as-default`, `host-network-role` and `misplaced-role`: pods that do not get the role that was meant.

use std::collections::BTreeSet;

use ops::daemons::{Daemon, Program};
use ops::json::{items, text};
use ops::terminal::counted;
use serde_json::{Value, json};

use crate::mend::Mend;
use crate::report::{Id, Severity};
use crate::subject::Subject;
use crate::workloads::Workload;
use crate::{Report, Scene};

const ROLE_KEY: &str = "iam.amazonaws.com/role";
const DISCOVERY: &str = "auto-discover-default-role";
/// In an image, an argument or a variable. Whether a pod calls AWS cannot be known from its manifest.
const SIGNS_OF_AWS: [&str; 8] = [
    "aws",
    "s3://",
    "route53",
    "cluster-autoscaler",
    "external-dns",
    "autosave",
    "node-drainer",
    "cloudwatch",
];

fn role_key<'s>(subject: &'s Subject<'_>) -> &'s str {
    subject.daemon.flag("iam-role-key").unwrap_or(ROLE_KEY)
}

pub fn check_default(
    scene: &Scene<'_>,
    subject: &Subject<'_>,
    workloads: &[Workload<'_>],
    report: &mut Report,
) {
    let daemon = &subject.daemon;
    if !daemon.program.is_iam_agent() || !daemon.switch(DISCOVERY) {
        return;
    }
    let key = role_key(subject);
    let unnamed = workloads.iter().filter(|it| it.annotation(key).is_none() && !it.is_on_host_network());
    let (likely, others): (Vec<_>, Vec<_>) = unnamed.partition(|workload| seems_to_use_aws(workload));
    let dependants = match (likely.len(), likely.len() + others.len()) {
        (_, 0) => "No workload in sight leans on it yet.".to_owned(),
        (0, all) => {
            format!("That goes for {}, though none shows a sign of using AWS.", counted(all, "workload"))
        }
        (some, all) => {
            format!("That goes for {}, of which the first {some} may use AWS.", counted(all, "workload"))
        }
    };
    let evidence = format!("With --{DISCOVERY}, a pod that names no role gets the node's. {dependants}");
    // The flag also discovers the base of short role names.
    let base = (!daemon.switch("auto-discover-base-arn")).then(|| "--auto-discover-base-arn".to_owned());
    let advice = format!(
        "First give each workload that uses AWS a role of its own, in its pods' annotation {key}. Then drop \
         the flag."
    );
    let mend = scene.mender.change(
        subject,
        advice,
        [scene.mender.flags(subject, &[DISCOVERY, "base-role-arn"], base.as_slice())],
    );
    let finding = subject.label.finding(Id::NodeRoleAsDefault, Severity::Warning, evidence);
    report.add(finding.affecting("Workloads", likely.into_iter().chain(others).map(Workload::name)).so(
        "Such a pod can assume every role that the node can, and its rights change with the node that it \
         lands on.",
        mend,
    ));
}

fn seems_to_use_aws(workload: &Workload<'_>) -> bool {
    items(&workload.pod["spec"]["containers"]).iter().any(|container| {
        // The registry's name says only where the image is kept.
        let image = text(&container["image"]).rsplit('/').next().unwrap_or_default();
        let words = format!("{image} {} {} {}", container["command"], container["args"], container["env"]);
        let words = words.to_lowercase();
        SIGNS_OF_AWS.iter().any(|sign| words.contains(sign))
    })
}

pub fn check_annotations(scene: &Scene<'_>, workloads: &[Workload<'_>], report: &mut Report) {
    let agents = scene.subjects.iter().filter(|subject| subject.daemon.program.is_iam_agent());
    let keys = BTreeSet::from_iter(agents.map(role_key));
    let keys = if keys.is_empty() { [ROLE_KEY].into() } else { keys };
    for (workload, key) in workloads.iter().flat_map(|workload| keys.iter().map(move |key| (workload, *key)))
    {
        let entry = workload.entry;
        let change = |advice: &str, patch: Value| {
            // The specs of a Pod and of a Job are fixed.
            if ["Pod", "Job"].contains(&entry.kind()) {
                return Mend::advice(format!("{advice} Then create it again."));
            }
            // A node's daemon may depend on the host's network, and every node on the daemon.
            if entry.kind() == "DaemonSet" {
                let show = scene.mender.on("get", entry.kind(), entry.namespace(), entry.name());
                return Mend::new(advice, [show.then("-o yaml")]);
            }
            let patch = workload
                .pointer
                .rsplit('/')
                .filter(|it| !it.is_empty())
                .fold(patch, |inner, key| json!({key: inner}));
            let command = scene.mender.on("patch", entry.kind(), entry.namespace(), entry.name());
            Mend::new(advice, [command.word("-p").json(&patch)])
        };
        match (workload.annotation(key), entry.value["metadata"]["annotations"][key].as_str()) {
            (Some(role), _)
                if workload.is_on_host_network() && Daemon::any(workload.pod).program != Program::Kiam =>
            {
                let evidence = format!("Its pods ask for the role {role}, but are on the host's network.");
                let advice = "Take it off the host's network, if it does not need that. Otherwise drop the \
                              annotation, and give it credentials through its ServiceAccount's web identity.";
                report.add(entry.label().finding(Id::HostNetworkRole, Severity::Warning, evidence).so(
                    "Their requests bypass the IAM agent, so they get the node's own role instead.",
                    change(advice, json!({"spec": {"hostNetwork": false}})),
                ));
            }
            (None, Some(role)) => {
                let evidence =
                    format!("The annotation {key} is on the {} itself, not on its pods.", entry.kind());
                report.add(entry.label().finding(Id::MisplacedRole, Severity::Warning, evidence).so(
                    format!("They get the default role or none, instead of {role}."),
                    change("Put it in the pod template.", json!({"metadata": {"annotations": {key: role}}})),
                ));
            }
            _ => {}
        }
    }
}
