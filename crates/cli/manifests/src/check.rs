//! Refuses settings that the API server would, or that would leave pods unable to start.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{EnvVar, PodSpec, Volume};
use model::Component;

use crate::{Settings, Style, placement, quoted, syntax};

pub(crate) const PULL_POLICIES: [&str; 3] = ["Always", "IfNotPresent", "Never"];
/// `kubectl apply` and a static pod both put the text in an annotation, and those may total 256 KiB.
const MAX_CONFIG_LEN: usize = 128 << 10;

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
        model::is_dns_label,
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
    for name in settings.env.iter().map(|variable| &variable.name) {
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
    let needs_the_api = !(settings.image_pull_secrets.is_empty() && settings.env_from.is_empty())
        || settings.env.iter().any(|variable| is_variable_from_api(variable))
        || settings
            .volumes
            .iter()
            .any(|volume| is_volume_from_api(volume) || volume.persistent_volume_claim.is_some());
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
        (!is_iam && settings.iam_server.is_some(), "--iam-server is the IAM agent's; add --component iam"),
        (
            is_static && needs_the_api,
            "a static pod cannot use a Secret or ConfigMap, not even to pull its image; put what it needs on the \
             node, or choose another --style",
        ),
        (
            settings.config.as_ref().is_some_and(|text| text.len() > MAX_CONFIG_LEN),
            "--config is larger than 128 KiB; give a file that holds the proxy's configuration alone",
        ),
    ];
    problems
        .extend(rules.iter().filter(|(is_broken, _)| *is_broken).map(|(_, problem)| (*problem).to_owned()));
}

/// Whether a variable's value comes from a ConfigMap or a Secret.
pub fn is_variable_from_api(variable: &EnvVar) -> bool {
    variable
        .value_from
        .as_ref()
        .is_some_and(|it| it.config_map_key_ref.is_some() || it.secret_key_ref.is_some())
}

/// Whether a volume's files come from ConfigMaps, Secrets or tokens.
pub fn is_volume_from_api(volume: &Volume) -> bool {
    volume.config_map.is_some() || volume.secret.is_some() || volume.projected.is_some()
}

/// Checks the finished pod, since the given volumes may clash with nodegate's own.
pub(crate) fn volumes(pod: &PodSpec, problems: &mut Vec<String>) {
    let (mut names, mut paths) = (BTreeSet::new(), BTreeSet::new());
    let mounts = || pod.containers.iter().flat_map(|it| it.volume_mounts.iter().flatten());
    for name in pod.volumes.iter().flatten().map(|it| &it.name).filter(|name| !names.insert(*name)) {
        problems.push(format!("two volumes are named {}; rename one", quoted(name)));
    }
    for path in mounts().map(|it| &it.mount_path).filter(|path| !paths.insert(path.trim_end_matches('/'))) {
        problems.push(format!("two volumes are mounted at {}; move or drop one", quoted(path)));
    }
    for name in mounts().map(|it| &it.name).filter(|name| !names.contains(name)) {
        problems.push(format!("no volume is named {}, which a mount asks for; add it", quoted(name)));
    }
}
