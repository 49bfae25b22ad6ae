//! `config-problem`: flags, files and manifests that are invalid, or do not do what they seem to.

use std::path::Path;

use k8s_openapi::api::core::v1::ConfigMap;
use manifests::XTABLES_LOCK;
use model::daemon::{File, Mounted, Resolved, Unresolved, has_variable};
use model::{FileSet, Query, WorkloadKind};
use proxy_config::{Error, Loaded, WarningKind};

use crate::finding::reference_to;
use crate::prelude::*;

const CONFIG_KIND: &str = "KubeProxyConfiguration";
const EXITS: &str = "The daemon exits as it starts, so the next restart of a pod takes it off its node.";
const CORRECT_FLAGS: &str = "Correct the flags.";

pub fn check(cluster: &Cluster, out: &mut Findings) {
    for daemon in &cluster.daemons {
        out.about(&daemon.target);
        check_manifest(daemon, out);
        check_files(daemon, out);
        check_xtables_lock(daemon, out);
        check_node_name(daemon, out);
        check_flags(daemon, out);
        check_proxy_config(daemon, out);
    }
    if let Some(files) = cluster.source.files() {
        check_daemon_set_types(files, out);
        check_config_files(files, out);
        check_unmounted_config_maps(cluster, files, out);
    }
}

fn check_manifest(daemon: &NodeDaemon, out: &mut Findings) {
    let (workload, version) = (&daemon.workload, &daemon.workload.reference.api_version);
    if workload.is_pod() {
        return;
    }
    if version.contains("beta") {
        let found = format!("Its apiVersion is {version}.");
        let advice = "Write apiVersion: apps/v1, which needs a spec.selector that matches the pod's labels.";
        out.add(Warning, found, "Kubernetes has refused that since 1.16.", Fix::advice(advice));
    }
    let is_annotation =
        |it: &&str| workload.pod_annotations.contains_key(&format!("scheduler.alpha.kubernetes.io/{it}"));
    let fields = Vec::from_iter(["tolerations", "affinity"].into_iter().filter(is_annotation)).join(" and ");
    if !fields.is_empty() {
        let found = format!("It gives its {fields} in scheduler.alpha.kubernetes.io annotations.");
        let impact = "Kubernetes no longer reads those, so they do not decide where it runs.";
        out.add(Warning, found, impact, Fix::advice("Move them into the pod's spec, under the same names."));
    }
}

fn check_files(daemon: &NodeDaemon, out: &mut Findings) {
    let Resolved { config_file, kubeconfig, kubeconfig_error, .. } = &daemon.resolved;
    for (what, file) in [("configuration file", config_file), ("kubeconfig", kubeconfig)] {
        if let Some(Err(Unresolved::Missing(cause))) = file {
            let fix = daemon.fix_by_editing("Create it, or correct the path or the volume.");
            out.add(Critical, format!("Its {what} is missing: {cause}."), "A new pod cannot start.", fix);
        } else if let Some(Err(cause)) = file {
            out.skip(cause);
        }
    }
    if let (Some(Ok(file)), Some(error)) = (kubeconfig, kubeconfig_error) {
        out.add(Critical, sentences([error]), EXITS, correct_file(daemon, file));
    }
}

fn check_xtables_lock(daemon: &NodeDaemon, out: &mut Findings) {
    // The path on the node may start with /var/run.
    let is_mounted =
        matches!(daemon.mounted_at(XTABLES_LOCK), Some(Mounted::Host(it)) if it.ends_with(XTABLES_LOCK));
    if daemon.program != Program::NodegateProxy || is_mounted {
        return;
    }
    let name = "nodegate-xtables-lock";
    let patch = daemon.patch_pod_spec(json!({
        "volumes": [{"name": name, "hostPath": {"path": XTABLES_LOCK, "type": "FileOrCreate"}}],
        "containers": [{"name": daemon.container.name, "volumeMounts": [{"name": name, "mountPath": XTABLES_LOCK}]}],
    }));
    let impact = "With iptables-legacy, it and the CNI may undo each other's changes to the rules.";
    let fix = daemon.fix("Mount it, as kube-proxy does.", [patch]);
    out.add(Note, format!("It does not mount the node's {XTABLES_LOCK}."), impact, fix);
}

/// Finds a DaemonSet whose pods all take the name of one node, or of none.
fn check_node_name(daemon: &NodeDaemon, out: &mut Findings) {
    let (flag, effect) = match daemon.program.component() {
        _ if daemon.workload.is_pod() || daemon.pod_spec().node_name.is_some() => return,
        Some(Component::Proxy) => ("hostname-override", "local endpoints count as remote"),
        Some(Component::Iam) if daemon.program != Program::Kiam => ("node", "pods get no credentials"),
        _ => return,
    };
    let in_file = daemon.resolved.config().and_then(|config| config.hostname_override());
    let (found, caveat) = match (daemon.flag(flag), in_file) {
        (Some(name), _) if has_undefined_variable(daemon, name) => {
            (format!("--{flag} is {name}, but the container has no such variable."), daemon.hidden_settings())
        }
        (Some(name), _) if has_variable(name) => return,
        (Some(name), _) => (format!("--{flag} gives every pod the name of one node, {name}."), None),
        (None, Some(name)) => (name_in_shared_file(name), daemon.hidden_flags()),
        (None, None) => return,
    };
    let source = json!({"fieldRef": {"fieldPath": "spec.nodeName"}});
    let env = json!([{"name": "NODE_NAME", "value": null, "valueFrom": source}]);
    let set_flag = daemon.patch_flags(&[flag], &[format!("--{flag}=$(NODE_NAME)")]);
    let fix = daemon.fix("Use each pod's own node's name.", [daemon.patch_container("env", env), set_flag]);
    out.add(Critical, found, &format!("On every node that has another name, {effect}."), fix).unless(caveat);
}

fn name_in_shared_file(name: String) -> String {
    format!("hostnameOverride names one node, {name}, in a file that all nodes share.")
}

/// Whether `word` has a `$(NAME)` that the kubelet will leave as it is, and that no shell or `envFrom` could define.
fn has_undefined_variable(daemon: &NodeDaemon, word: &str) -> bool {
    let mut names = word.split("$(").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
    let pod = daemon.admitted.as_ref().unwrap_or(daemon);
    daemon.launch != Launch::Script
        && pod.container.env_from.iter().all(Vec::is_empty)
        && names.any(|name| daemon.variable(name).or(pod.variable(name)).is_none())
}

fn check_flags(daemon: &NodeDaemon, out: &mut Findings) {
    let fix = daemon.fix_by_editing(CORRECT_FLAGS);
    if let Some(error) = &daemon.resolved.usage_error {
        let (severity, impact) = match daemon.program.is_nodegate() {
            true => (Critical, EXITS),
            false => (Warning, "Unless its release differs in this, kube-proxy exits as it starts."),
        };
        out.add(severity, sentences([error]), impact, fix);
    } else if daemon.program == Program::NodegateIam
        && let Err(error) = iam_config::parse(&daemon.resolved.arguments.words)
    {
        let caveat = unknown_values(daemon).filter(|_| matches!(error, iam_config::Error::Invalid { .. }));
        out.add(Critical, sentences([error]), EXITS, fix).unless(caveat);
    }
}

/// Flags are validated without those whose values are unknown, which can make the rest look incomplete.
fn unknown_values(daemon: &NodeDaemon) -> Option<&'static str> {
    let has_unknown = !daemon.resolved.arguments.unknown.is_empty();
    has_unknown.then_some("some of its flags are only known inside the pod").or(daemon.hidden_flags())
}

fn check_proxy_config(daemon: &NodeDaemon, out: &mut Findings) {
    let resolved = &daemon.resolved;
    let file = resolved.config_file.iter().flatten().next();
    let fix = |is_in_flags: bool| match file.filter(|_| !is_in_flags) {
        Some(file) => correct_file(daemon, file),
        None => daemon.fix_by_editing(CORRECT_FLAGS),
    };
    let loaded = match &resolved.loaded {
        Some(Ok(loaded)) => loaded,
        Some(Err(error)) => {
            let caveat = unknown_values(daemon).filter(|_| file.is_none());
            out.add(Critical, sentences([error]), EXITS, fix(error.is_in_flags())).unless(caveat);
            return;
        }
        None => return,
    };
    report_warnings(loaded, daemon.program.is_nodegate(), fix, out);

    let overridden = loaded.warnings.iter().filter(|warning| warning.kind == WarningKind::Overridden);
    let (mut flags, mut messages): (Vec<_>, Vec<_>) =
        overridden.map(|it| (it.flag.as_deref().unwrap_or_default(), it.message.as_str())).unzip();
    if daemon.flag("kubeconfig").is_some() && resolved.kubeconfig.is_none() {
        flags.push("kubeconfig");
        messages.push("--kubeconfig is ignored because of --config; set clientConnection.kubeconfig instead");
    }
    if !flags.is_empty() {
        let advice = "Put what you meant into the file. Removing the flags changes nothing.";
        let impact = "The file wins, even where it says nothing, so these settings are not in effect.";
        out.add(Warning, sentences(messages), impact, daemon.fix(advice, [daemon.patch_flags(&flags, &[])]));
    }
}

/// Reports a configuration's warnings by class. `fix` is told whether the flags are at fault, or the file.
fn report_warnings(loaded: &Loaded, is_for_nodegate: bool, fix: impl Fn(bool) -> Fix, out: &mut Findings) {
    use WarningKind::{Duplicate, OldShape, Retired, Typo, Unhonoured, Unknown, UnknownGate};
    let mut classes = BTreeMap::<_, Vec<_>>::new();
    for warning in &loaded.warnings {
        let (severity, impact) = match warning.kind {
            Retired | Typo | Duplicate => (Warning, "The setting is not in effect."),
            OldShape | Unknown => (Note, "Another release may read it differently."),
            UnknownGate | Unhonoured if is_for_nodegate => (Note, "It has no effect."),
            _ => continue,
        };
        classes.entry((severity, impact, warning.flag.is_some())).or_default().push(warning);
    }
    for ((severity, impact, is_in_flags), warnings) in classes {
        out.add(severity, sentences(warnings), impact, fix(is_in_flags));
    }
}

fn check_daemon_set_types(files: &FileSet, out: &mut Findings) {
    for (object, parsed) in files.select(&WorkloadKind::DaemonSet.within("")) {
        let Err(error) = parsed else { continue };
        let impact = "The API server refuses this manifest, and doctor cannot check the rest of it.";
        let fix = Fix::advice("Correct the field.");
        out.about(&Target::in_file(object)).add(Warning, sentences([error]), impact, fix);
    }
}

/// Checks each KubeProxyConfiguration that is a document of its own.
fn check_config_files(files: &FileSet, out: &mut Findings) {
    for object in files.objects().filter(|object| object.kind == CONFIG_KIND) {
        let file = &*object.place.file;
        // Reading the file again keeps its line numbers, but a pipe can be read only once.
        let text = yaml::to_yaml(&object.tree().deserialize::<Value>().unwrap_or_default());
        let loaded = match Path::new(file).is_file() {
            true => proxy_config::check(file.as_ref()),
            false => proxy_config::check_bytes(text.as_bytes(), file),
        };
        report_unmounted(&loaded, &Fix::advice("Correct the file."), out.about(&Target::in_file(object)));
    }
}

/// Checks the configurations in ConfigMaps that no daemon in the files mounts. In a cluster, those are just unused.
fn check_unmounted_config_maps(cluster: &Cluster, files: &FileSet, out: &mut Findings) {
    let mounted = cluster.daemons.iter().flat_map(|it| it.resolved.config_file.iter().flatten());
    for (object, config_map) in files.select(&Query::<ConfigMap>::all()) {
        let files = mounted.clone().filter(|it| is_same_namespace(it.object.namespace(), &object.namespace));
        let is_mounted = |key: &str| files.clone().any(|it| it.key == key && it.object.name() == object.name);
        let data = config_map.ok().and_then(|it| it.data).unwrap_or_default();
        for (key, text) in data.iter().filter(|(key, text)| text.contains(CONFIG_KIND) && !is_mounted(key)) {
            let edit = cluster.commands.on("edit", &reference_to(object));
            let fix = Fix::new(format!("Correct {key}, and then restart the proxy."), [edit]);
            let loaded = proxy_config::check_bytes(text.as_bytes(), key);
            report_unmounted(&loaded, &fix, out.about(&Target::in_file(object)));
            if let Some(name) = loaded.iter().find_map(|it| it.config.hostname_override()) {
                let impact = "Unless the proxy has --hostname-override, every node takes that name.";
                out.add(Warning, name_in_shared_file(name), impact, fix);
            }
        }
    }
}

fn report_unmounted(loaded: &Result<Loaded, Error>, fix: &Fix, out: &mut Findings) {
    match loaded {
        Ok(loaded) => report_warnings(loaded, false, |_| fix.clone(), out),
        // The text only mentions the kind, as a script may.
        Err(Error::WrongKind { .. }) => {}
        Err(error) => {
            let caveat = matches!(error, Error::Unreadable(_))
                .then_some("no proxy mounts it, and it may be a template");
            out.add(Critical, sentences([error]), EXITS, fix.clone()).unless(caveat);
        }
    }
}

fn correct_file(daemon: &NodeDaemon, file: &File) -> Fix {
    let commands = [daemon.commands.on("edit", &daemon.holder_of(file)), daemon.kubectl("rollout restart")];
    daemon.fix(format!("Correct {}, and then restart the daemon.", file.key), commands)
}

/// Makes a sentence of each line of each problem.
fn sentences(problems: impl IntoIterator<Item = impl ToString>) -> String {
    const MAX_SHOWN: usize = 12;
    let text = Vec::from_iter(problems.into_iter().map(|it| it.to_string())).join("\n");
    let sentence = |line: &str| if line.ends_with('?') { line.to_owned() } else { format!("{line}.") };
    let mut sentences = Vec::from_iter(text.lines().take(MAX_SHOWN).map(sentence));
    if let more @ 1.. = text.lines().skip(MAX_SHOWN).count() {
        sentences.push(format!("And {more} more."));
    }
    sentences.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Outcome, check, daemon_set, pod_of};

    const ID: &str = "config-problem";
    const BY_VARIABLE: &str = "command: [kube2iam, '--node=$(NODE)']";

    fn config_map(fields: &str) -> String {
        let config =
            format!("{{apiVersion: kubeproxy.config.k8s.io/v1alpha1, kind: {CONFIG_KIND}, {fields}}}");
        format!("{{kind: ConfigMap, metadata: {{name: own}}, data: {{config: '{config}'}}}}")
    }

    fn check_mounted(start: &str, fields: &str) -> Outcome {
        let container =
            format!("{start}, args: [--config=/own/config], volumeMounts: [{{name: v, mountPath: /own}}]");
        let proxy = daemon_set("proxy", &container, "volumes: [{name: v, configMap: {name: own}}]");
        check(ID, &[&proxy, &config_map(fields)])
    }

    #[test]
    fn a_valid_configuration_passes() {
        check_mounted("command: [kube-proxy]", "mode: nftables").assert_passes();
    }

    #[test]
    fn an_invalid_value_is_critical_and_reported_once() {
        check_mounted("command: [kube-proxy]", "mode: fast").assert_finds(Critical, "mode");
    }

    #[test]
    fn a_flag_that_the_file_overrides_is_a_warning() {
        check_mounted("command: [kube-proxy, --masquerade-all]", "")
            .assert_finds(Warning, "--masquerade-all is ignored");
    }

    #[test]
    fn kube_proxy_ignores_the_kubeconfig_flag_beside_a_file() {
        check_mounted("command: [kube-proxy, --kubeconfig=/k]", "")
            .assert_finds(Warning, "--kubeconfig is ignored");
    }

    #[test]
    fn one_nodes_name_in_the_file_is_critical() {
        check_mounted("command: [kube-proxy]", "hostnameOverride: one")
            .assert_finds(Critical, "one node, one");
    }

    #[test]
    fn an_entry_point_may_override_the_nodes_name() {
        check_mounted("image: kube-proxy", "hostnameOverride: one")
            .assert_finds(Warning, "a script in its image");
    }

    #[test]
    fn an_undefined_variable_in_a_pod_is_critical() {
        let outcome = check(ID, &[&daemon_set("agent", BY_VARIABLE, ""), &pod_of("agent", BY_VARIABLE, "")]);
        outcome.assert_finds(Critical, "no such variable");
    }

    #[test]
    fn an_undefined_variable_in_a_bare_manifest_is_a_warning() {
        check(ID, &[&daemon_set("agent", BY_VARIABLE, "")]).assert_finds(Warning, "a webhook may add");
    }

    #[test]
    fn a_variable_from_a_webhook_passes() {
        let pod = pod_of("agent", &format!("{BY_VARIABLE}, env: [{{name: NODE, value: one}}]"), "");
        check(ID, &[&daemon_set("agent", BY_VARIABLE, ""), &pod]).assert_passes();
    }

    #[test]
    fn flags_that_the_agent_refuses_are_critical() {
        let agent = daemon_set("agent", "command: [nodegate, iam, --iptables]", "");
        check(ID, &[&agent]).assert_finds(Critical, "--host-ip");
    }

    #[test]
    fn unknown_flags_may_complete_the_others() {
        let container =
            "command: [nodegate, iam, --iptables=true, '$(MORE)'], envFrom: [{secretRef: {name: more}}]";
        check(ID, &[&daemon_set("agent", container, "")]).assert_finds(Warning, "only known inside the pod");
    }

    #[test]
    fn an_unmounted_config_map_is_checked() {
        check(ID, &[&config_map("mode: fast")]).assert_finds(Critical, "mode");
    }

    #[test]
    fn an_unmounted_config_map_that_is_not_yaml_may_be_a_template() {
        check(ID, &[&config_map("mode: [")]).assert_finds(Warning, "may be a template");
    }

    #[test]
    fn a_daemon_set_with_a_field_of_the_wrong_type_is_a_warning() {
        check(ID, &[&daemon_set("proxy", "image: any", "hostNetwork: 'yes'")])
            .assert_finds(Warning, "hostNetwork");
    }

    #[test]
    fn the_configuration_in_a_static_pods_annotation_is_read() {
        let pod = r#"{kind: Pod, metadata: {name: proxy, annotations: {config: "kind: KubeProxyConfiguration\nclusterCidr: x"}},
            spec: {containers: [{command: [kube-proxy, --config=/etc/c], volumeMounts: [{name: v, mountPath: /etc}]}],
            volumes: [{name: v, downwardAPI: {items: [{path: c, fieldRef: {fieldPath: "metadata.annotations['config']"}}]}}]}}"#;
        let pod =
            pod.replace("kind: KubeProxy", "apiVersion: kubeproxy.config.k8s.io/v1alpha1\\nkind: KubeProxy");
        check("config-problem", &[&pod]).assert_finds(Warning, "clusterCidr");
    }
}
