//! Refuses settings that the API server would, or that would leave pods unable to start.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::{Component, Settings, Style, placement, quoted, syntax};

pub(crate) const PULL_POLICIES: [&str; 3] = ["Always", "IfNotPresent", "Never"];
/// `kubectl apply` and a static pod both put the text in an annotation, and those may total 256 KiB.
const LARGEST_CONFIG: usize = 128 << 10;

pub(crate) fn names(settings: &Settings, problems: &mut Vec<String>) {
    if let Some(fault) = syntax::image_fault(&settings.image) {
        let image = quoted(&settings.image);
        problems
            .push(format!("--image: {image} is no image reference: {fault}; write it as REGISTRY/NAME:TAG"));
    }
    if !PULL_POLICIES.contains(&settings.image_pull_policy.as_str()) {
        problems.push(format!("--image-pull-policy must be one of {}", PULL_POLICIES.join(", ")));
    }
    let mut require = |is_valid: fn(&str) -> bool, flag: &str, text: &str, form: &str| {
        if !is_valid(text) {
            problems.push(format!("{flag}: {} is not valid; write {form}", quoted(text)));
        }
    };
    require(
        syntax::is_dns_label,
        "--namespace",
        &settings.namespace,
        "up to 63 lower-case letters, digits and '-'",
    );
    for name in &settings.image_pull_secrets {
        require(syntax::is_domain, "--image-pull-secret", name, "the Secret's name, in lower case");
    }
    if let Some(key) = &settings.startup_taint {
        let form = format!("the taint's key alone: {}", syntax::LABEL_KEY);
        require(syntax::is_label_key, "--startup-taint", key, &form);
    }
    for name in settings.env.iter().map(|variable| variable["name"].as_str().unwrap_or_default()) {
        require(
            syntax::is_variable_name,
            "--env",
            name,
            "a name of letters, digits and '_', not a digit first",
        );
    }
    let faults = settings.pod_labels.iter().filter_map(|(key, value)| placement::label_fault(key, value));
    problems.extend(faults.map(|fault| format!("a pod label: {fault}")));
}

pub(crate) fn combination(settings: &Settings, problems: &mut Vec<String>) {
    let (is_iam, is_static) = (settings.component == Component::Iam, settings.style == Style::StaticPod);
    let reads_the_api = |variable: &Value| {
        ["configMapKeyRef", "secretKeyRef"].iter().any(|source| !variable["valueFrom"][source].is_null())
    };
    let is_from_the_api = |volume: &Value| {
        ["configMap", "secret", "projected", "persistentVolumeClaim"].iter().any(|it| !volume[it].is_null())
    };
    let needs_the_api = !(settings.image_pull_secrets.is_empty() && settings.env_from.is_empty())
        || settings.env.iter().any(reads_the_api)
        || settings.volumes.iter().any(is_from_the_api);
    let rules = [
        (
            is_iam && is_static,
            "--style static-pod is for the proxy alone; to protect a node from its first pod on, see `nodegate iam \
             --init-only`",
        ),
        (
            is_iam && settings.config.is_some(),
            "--config is the proxy's; give the IAM agent its flags after --",
        ),
        (
            !is_iam && settings.startup_taint.is_some(),
            "--startup-taint is the IAM agent's; add --component iam",
        ),
        (
            is_static && needs_the_api,
            "a static pod cannot use a Secret or ConfigMap, not even to pull its image; put what it needs on the \
             node, or choose another --style",
        ),
        (
            settings.config.as_ref().is_some_and(|text| text.len() > LARGEST_CONFIG),
            "--config is larger than 128 KiB; give a file that holds the proxy's configuration alone",
        ),
    ];
    problems
        .extend(rules.iter().filter(|(is_broken, _)| *is_broken).map(|(_, problem)| (*problem).to_owned()));
}

/// Judges the finished pod, since the given volumes may clash with ours.
pub(crate) fn volumes(pod: &Value, problems: &mut Vec<String>) {
    fn each<'a>(list: &'a Value, key: &'a str) -> impl Iterator<Item = &'a str> {
        list.as_array().into_iter().flatten().map(move |item| item[key].as_str().unwrap_or_default())
    }
    let (mut names, mut paths) = (BTreeSet::new(), BTreeSet::new());
    let mounts = &pod["containers"][0]["volumeMounts"];
    for name in each(&pod["volumes"], "name").filter(|name| !names.insert(*name)) {
        problems.push(format!("two volumes are named {}; rename one", quoted(name)));
    }
    for path in each(mounts, "mountPath").filter(|path| !paths.insert(path.trim_end_matches('/'))) {
        problems.push(format!("two volumes are mounted at {}; move or drop one", quoted(path)));
    }
    for name in each(mounts, "name").filter(|name| !names.contains(name)) {
        problems.push(format!("no volume is named {}, which a mount asks for; add it", quoted(name)));
    }
}
