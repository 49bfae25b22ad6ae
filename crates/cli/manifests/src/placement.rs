//! Which nodes a daemon runs on.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::syntax::{LABEL_KEY, LABEL_VALUE, is_label_key, is_label_value};
use crate::{Component, Settings, Style, quoted};

const OS_LABEL: &str = "kubernetes.io/os";
/// A new node keeps these until its network plugin and its cloud controller run, and both may need a Service.
const STARTING_TAINTS: [&str; 2] =
    ["node.kubernetes.io/not-ready", "node.cloudprovider.kubernetes.io/uninitialized"];

pub(crate) fn node_selector(settings: &Settings) -> BTreeMap<String, String> {
    let mut selector = settings.node_selector.clone();
    selector.insert(OS_LABEL.to_owned(), "linux".to_owned());
    selector
}

pub(crate) fn tolerations(settings: &Settings) -> Vec<Value> {
    let mut tolerations = settings.tolerations.clone();
    if tolerations.is_empty() {
        tolerations.push(json!({"operator": "Exists"}));
    } else if !tolerates_all(settings) {
        let keys = STARTING_TAINTS.into_iter().chain(settings.startup_taint.as_deref());
        let needed = keys.map(|key| json!({"key": key, "operator": "Exists"}));
        tolerations.extend(needed.filter(|toleration| !settings.tolerations.contains(toleration)));
    }
    tolerations
}

fn field<'a>(toleration: &'a Value, name: &str) -> &'a str {
    toleration[name].as_str().unwrap_or_default()
}

fn tolerates_all(settings: &Settings) -> bool {
    let covers = |effect| {
        let is_blanket = |it: &&Value| field(it, "key").is_empty() && it["tolerationSeconds"].is_null();
        settings.tolerations.iter().filter(is_blanket).any(|it| ["", effect].contains(&field(it, "effect")))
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
    let faults = settings.tolerations.iter().filter_map(toleration_fault);
    problems.extend(faults.map(|fault| format!("--toleration: {fault}")));

    let narrowings = [
        (node_selector(settings).len() > 1, "--node-selector"),
        (!tolerates_all(settings), "--toleration"),
        (
            !settings.affinity["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"].is_null(),
            "the affinity",
        ),
    ];
    for (_, cause) in narrowings.into_iter().filter(|(narrows, _)| *narrows) {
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

pub(crate) fn label_fault(key: &str, value: &str) -> Option<String> {
    if !is_label_key(key) {
        return Some(format!("{} is not a valid key; write {LABEL_KEY}", quoted(key)));
    }
    (!is_label_value(value)).then(|| format!("{} is not a valid value; write {LABEL_VALUE}", quoted(value)))
}

fn toleration_fault(toleration: &Value) -> Option<String> {
    let [key, operator, value, effect] =
        ["key", "operator", "value", "effect"].map(|it| field(toleration, it));
    if !["", "NoSchedule", "PreferNoSchedule", "NoExecute"].contains(&effect) {
        return Some(format!(
            "{} is no effect; write NoSchedule, PreferNoSchedule or NoExecute",
            quoted(effect)
        ));
    }
    if key.is_empty() && operator == "Exists" { None } else { label_fault(key, value) }
}
