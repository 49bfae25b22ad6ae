//! `config-problem`: a daemon that takes itself for another node, or for none.

use ops::daemons::{Daemon, Program, is_unresolved};
use serde_json::json;

use crate::report::{Id, Severity};
use crate::subject::Subject;
use crate::{Report, Scene};

const ID: Id = Id::ConfigProblem;
pub const ONE_NAME: &str = "Every other node takes itself for that one.";

pub fn check(scene: &Scene<'_>, subject: &Subject<'_>, report: &mut Report) {
    let (daemon, mender) = (&subject.daemon, &scene.mender);
    let (flag, effect) = match daemon.program {
        _ if daemon.is_pod() || daemon.pod_spec["nodeName"].is_string() => return,
        Program::KubeProxy | Program::NodegateProxy => {
            ("hostname-override", "Its local endpoints count as remote")
        }
        Program::Kube2iam | Program::NodegateIam => ("node", "Its pods get no credentials"),
        _ => return,
    };
    let in_file = || subject.settings.loaded.as_ref()?.as_ref().ok()?.config.hostname_override();
    let (evidence, harm) = match daemon.flag(flag).filter(|name| !name.is_empty()) {
        Some(name) if has_undefined_variable(&subject.daemon, name) => (
            format!(
                "--{flag} is {name}, but the container has no such variable, so that text stays as it is."
            ),
            "It takes itself for a node that does not exist.",
        ),
        Some(name) if is_unresolved(name) => return,
        Some(name) => (format!("--{flag} gives every pod the name of one node, {name}."), ONE_NAME),
        None => match in_file() {
            Some(name) => (
                format!("hostnameOverride names one node, {name}, in a file that all nodes share."),
                ONE_NAME,
            ),
            None => return,
        },
    };
    let source = json!({"fieldRef": {"fieldPath": "spec.nodeName"}});
    let variable = json!({"env": [{"name": "NODE_NAME", "value": null, "valueFrom": source}]});
    let commands = [
        mender.merge_container(subject, variable),
        mender.flags(subject, &[flag], &[format!("--{flag}=$(NODE_NAME)")]),
    ];
    let mend = mender.change(subject, "Take the name from each pod's own node.", commands);
    report.add(subject.label.finding(ID, Severity::Critical, evidence).so(format!("{harm} {effect}."), mend));
}

/// The kubelet leaves such a `$(NAME)` as it is written. A shell or an `envFrom` may still give it a meaning.
fn has_undefined_variable(daemon: &Daemon<'_>, word: &str) -> bool {
    let mut names = word.split("$(").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
    !daemon.is_in_script
        && daemon.container["envFrom"][0].is_null()
        && names.any(|it| daemon.variable(it).is_none())
}
