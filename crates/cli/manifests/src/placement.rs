//! Which nodes a daemon runs on.

use k8s_openapi::api::core::v1::Toleration;
use model::placement::OS_LABEL;
use model::{Component, Lossless, StringMap};

use crate::syntax::{LABEL_KEY, LABEL_VALUE, is_label_key, is_label_value};
use crate::{Settings, Style, quoted};

/// A new node keeps these taints until its network plugin and its cloud controller run, and both may need a Service.
const STARTING_TAINTS: [&str; 2] =
    ["node.kubernetes.io/not-ready", "node.cloudprovider.kubernetes.io/uninitialized"];

pub(crate) fn node_selector(settings: &Settings) -> StringMap {
    let mut selector = settings.node_selector.clone();
    selector.insert(OS_LABEL.to_owned(), "linux".to_owned());
    selector
}

/// A toleration of every taint.
pub fn tolerate_all() -> Toleration {
    Toleration { operator: Some("Exists".to_owned()), ..Toleration::default() }
}

pub(crate) fn tolerations(settings: &Settings) -> Vec<Lossless<Toleration>> {
    let mut tolerations = settings.tolerations.clone();
    if tolerations.is_empty() {
        tolerations.push(tolerate_all().into());
    } else if !tolerates_all(settings) {
        let keys = STARTING_TAINTS.into_iter().chain(settings.startup_taint.as_deref());
        let needed = keys.map(|key| Toleration { key: Some(key.to_owned()), ..tolerate_all() }.into());
        tolerations.extend(needed.filter(|toleration| !settings.tolerations.contains(toleration)));
    }
    tolerations
}

fn text(field: &Option<String>) -> &str {
    field.as_deref().unwrap_or_default()
}

fn tolerates_all(settings: &Settings) -> bool {
    let covers = |effect| {
        let mut for_ever = settings.tolerations.iter().filter(|it| it.toleration_seconds.is_none());
        for_ever.any(|it| text(&it.key).is_empty() && ["", effect].contains(&text(&it.effect)))
    };
    settings.tolerations.is_empty() || (covers("NoSchedule") && covers("NoExecute"))
}

pub(crate) fn check(settings: &Settings, problems: &mut Vec<String>) {
    for (key, value) in &settings.node_selector {
        problems.extend(label_fault(key, value).map(|fault| format!("--node-selector: {fault}")));
        if key == OS_LABEL && value != "linux" {
            problems.push(format!("--node-selector: nodegate runs on Linux alone; leave {OS_LABEL} out"));
        }
    }
    let faults = settings.tolerations.iter().filter_map(|it| toleration_fault(it));
    problems.extend(faults.map(|fault| format!("--toleration: {fault}")));

    for cause in narrowings(settings) {
        if settings.style == Style::StaticPod {
            problems.push(format!(
                "{cause} cannot place a static pod, which runs wherever its file is; leave it out"
            ));
        } else if settings.component == Component::Iam && !settings.allow_uncovered_nodes {
            problems.push(format!(
                "{cause} keeps the IAM agent off some nodes, where every pod then gets the node's own role; leave \
                 it out, or accept that with --allow-uncovered-nodes"
            ));
        }
    }
}

/// The settings that keep the daemon off some nodes.
pub(crate) fn narrowings(settings: &Settings) -> Vec<&'static str> {
    let node_affinity = settings.affinity.as_ref().and_then(|it| it.node_affinity.as_ref());
    let narrowings = [
        (node_selector(settings).len() > 1, "--node-selector"),
        (!tolerates_all(settings), "--toleration"),
        (
            node_affinity.is_some_and(|it| it.required_during_scheduling_ignored_during_execution.is_some()),
            "the affinity",
        ),
    ];
    narrowings.into_iter().filter(|(narrows, _)| *narrows).map(|(_, cause)| cause).collect()
}

pub(crate) fn label_fault(key: &str, value: &str) -> Option<String> {
    if !is_label_key(key) {
        return Some(format!("{} is not a valid key; write {LABEL_KEY}", quoted(key)));
    }
    (!is_label_value(value)).then(|| format!("{} is not a valid value; write {LABEL_VALUE}", quoted(value)))
}

fn toleration_fault(Toleration { key, operator, value, effect, .. }: &Toleration) -> Option<String> {
    let [key, operator, value, effect] = [key, operator, value, effect].map(text);
    if !["", "NoSchedule", "PreferNoSchedule", "NoExecute"].contains(&effect) {
        return Some(format!(
            "{} is not an effect; write NoSchedule, PreferNoSchedule or NoExecute",
            quoted(effect)
        ));
    }
    if key.is_empty() && operator == "Exists" { None } else { label_fault(key, value) }
}
