//! `config-problem`: flags, files and manifests that do not do what they seem to.

use clap::Parser;
use manifests::XTABLES_LOCK;
use ops::daemons::{Program, Source};
use ops::json::text;
use proxy_config::{Error, Loaded, WarningKind};
use serde_json::json;

use super::node_name::{self, ONE_NAME};
use crate::inventory::{Kind, same_namespace};
use crate::mend::Mend;
use crate::report::{Id, Label, Severity};
use crate::subject::Subject;
use crate::subject::files::{Absence, File};
use crate::subject::settings::known_words;
use crate::{Report, Scene};

const ID: Id = Id::ConfigProblem;
const KIND: &str = "KubeProxyConfiguration";
const EXITS: &str = "The daemon exits as it starts, so the next restart of a pod takes it off its node.";

pub fn check(scene: &Scene<'_>, subject: &Subject<'_>, report: &mut Report) {
    check_manifest(subject, report);
    check_files(scene, subject, report);
    check_lock(scene, subject, report);
    node_name::check(scene, subject, report);
    let (label, settings, mender) = (&subject.label, &subject.settings, &scene.mender);
    let is_ours = subject.daemon.program.is_nodegate();
    if let Some(error) = settings.usage_error.as_ref().map(sentences).or_else(|| agent_error(subject)) {
        let (severity, consequence) = match is_ours {
            true => (Severity::Critical, EXITS),
            false => {
                (Severity::Warning, "Unless its release differs in this, kube-proxy exits as it starts.")
            }
        };
        report.add(
            label.finding(ID, severity, error).so(consequence, mender.edit(subject, "Correct the flags.")),
        );
    }
    let Some(loaded) = &settings.loaded else { return };
    let file = settings.file.as_ref().and_then(|file| file.as_ref().ok());
    let correct = |is_flag: bool| match file.filter(|_| !is_flag) {
        Some(file) => edit_file(scene, subject, file),
        None => mender.edit(subject, "Correct the flags."),
    };
    judge(label, loaded, is_ours, &correct, report);
    let overridden =
        loaded.iter().flat_map(|it| &it.warnings).filter(|it| it.kind == WarningKind::Overridden);
    let mut messages: Vec<_> = overridden.map(|warning| warning.message.clone()).collect();
    if !is_ours
        && subject.daemon.flag("kubeconfig").is_some()
        && settings.kubeconfig(&subject.daemon) == Ok(None)
    {
        messages.push(
            "--kubeconfig is ignored because of --config; set clientConnection.kubeconfig instead".into(),
        );
    }
    if !messages.is_empty() {
        let names: Vec<_> =
            messages.iter().filter_map(|it| it.strip_prefix("--")?.split(' ').next()).collect();
        let advice = "Put what you meant into the file. Removing the flags changes nothing.";
        report.add(label.finding(ID, Severity::Warning, sentences(messages.join("\n"))).so(
            "The file wins, even where it says nothing, so these settings are not in effect.",
            mender.change(subject, advice, [mender.flags(subject, &names, &[])]),
        ));
    }
}

/// Configuration files that no daemon among the files mounts. In a cluster, those are just left over.
pub fn check_loose_files(scene: &Scene<'_>, report: &mut Report) {
    for entry in scene.inventory.file_objects() {
        let label = entry.label();
        if let (KIND, Some((file, _))) = (entry.kind(), &entry.source) {
            // Reading it again keeps its line numbers, but a pipe can be read only once.
            let loaded = match std::path::Path::new(file).is_file() {
                true => proxy_config::check(file.as_ref()),
                false => proxy_config::check_bytes(yaml::to_yaml(&entry.value).as_bytes(), file),
            };
            judge_loose(&label, &loaded, &|_| Mend::advice("Correct the file."), report);
        }
        let is_mounted = |key: &str| {
            scene.subjects.iter().any(|it| {
                let is_it = |file: &File| file.holder.1 == entry.name() && file.key == key;
                same_namespace(it.daemon.namespace(), entry.namespace())
                    && it.settings.file.iter().flatten().any(is_it)
            })
        };
        let data = entry.value["data"].as_object().filter(|_| entry.kind() == Kind::CONFIG_MAP.name);
        for (key, content) in
            data.into_iter().flatten().filter(|(key, it)| text(it).contains(KIND) && !is_mounted(key))
        {
            let edit = || scene.mender.on("edit", "configmap", entry.namespace(), entry.name());
            let mend = |_| Mend::new(format!("Correct {key}, and then restart the proxy."), [edit()]);
            judge_loose(&label, &proxy_config::check_bytes(text(content).as_bytes(), key), &mend, report);
        }
    }
}

fn judge_loose(
    label: &Label,
    loaded: &Result<Loaded, Error>,
    mend: &dyn Fn(bool) -> Mend,
    report: &mut Report,
) {
    // Nothing says that it is meant for a proxy: it may be a script that mentions one.
    if !matches!(loaded, Err(Error::WrongKind { .. })) {
        judge(label, loaded, false, mend, report);
    }
    let name = loaded.as_ref().ok().and_then(|it| it.config.hostname_override());
    if let Some(name) = name.filter(|_| label.object != KIND) {
        let evidence = format!("hostnameOverride names one node, {name}, in a file that all nodes share.");
        let consequence =
            format!("Unless the proxy is given --hostname-override: {}", ONE_NAME.to_lowercase());
        report.add(label.finding(ID, Severity::Warning, evidence).so(consequence, mend(false)));
    }
}

/// `mend` is told whether the fault is in a flag.
fn judge(
    label: &Label,
    loaded: &Result<Loaded, Error>,
    is_ours: bool,
    mend: &dyn Fn(bool) -> Mend,
    report: &mut Report,
) {
    let warnings = match loaded {
        Ok(loaded) => &loaded.warnings,
        Err(error) => {
            let finding = label.finding(ID, Severity::Critical, sentences(error));
            return report.add(finding.so(EXITS, mend(error.to_string().starts_with("--"))));
        }
    };
    let class = |kind| match kind {
        WarningKind::Retired | WarningKind::Typo | WarningKind::Duplicate => {
            Some((Severity::Warning, "The setting is not in effect, whatever it seems to say."))
        }
        WarningKind::OldShape | WarningKind::Unknown => {
            Some((Severity::Note, "Another release may read it differently."))
        }
        WarningKind::UnknownGate | WarningKind::Unhonoured if is_ours => {
            Some((Severity::Note, "It has no effect."))
        }
        _ => None,
    };
    let mut classes = std::collections::BTreeMap::<_, Vec<_>>::new();
    for (warning, class) in warnings.iter().filter_map(|warning| Some((warning, class(warning.kind)?))) {
        classes.entry((class, warning.message.starts_with("--"))).or_default().push(warning.message.as_str());
    }
    for (((severity, consequence), is_flag), messages) in classes {
        report
            .add(label.finding(ID, severity, sentences(messages.join("\n"))).so(consequence, mend(is_flag)));
    }
}

/// One problem a line becomes one sentence each.
fn sentences(problems: impl ToString) -> String {
    const MOST: usize = 12;
    let problems = problems.to_string();
    let mut sentences: Vec<_> =
        problems.lines().map(|it| if it.ends_with('?') { it.to_owned() } else { format!("{it}.") }).collect();
    if sentences.len() > MOST {
        let more = format!("And {} more.", sentences.len() - MOST);
        sentences.splice(MOST.., [more]);
    }
    sentences.join(" ")
}

fn agent_error(subject: &Subject<'_>) -> Option<String> {
    if subject.daemon.program != Program::NodegateIam {
        return None;
    }
    Some(sentences(
        match iam::Options::try_parse_from([String::new()].into_iter().chain(known_words(&subject.daemon))) {
            Ok(options) => iam::Settings::try_from(options).err()?.to_string(),
            Err(error) => error.to_string().lines().next()?.trim_start_matches("error: ").to_owned(),
        },
    ))
}

fn edit_file(scene: &Scene<'_>, subject: &Subject<'_>, file: &File) -> Mend {
    let edit = scene.mender.on("edit", file.holder.0.name, subject.home(), &file.holder.1);
    let restart = scene.mender.on_daemon("rollout restart", subject);
    scene.mender.change(
        subject,
        format!("Correct {}, and then restart the daemon.", file.key),
        [edit, restart],
    )
}

fn check_files(scene: &Scene<'_>, subject: &Subject<'_>, report: &mut Report) {
    let label = &subject.label;
    let kubeconfig = subject.access.kubeconfig.iter().flatten().map(|file| ("kubeconfig", file));
    for (role, file) in
        subject.settings.file.iter().map(|file| ("configuration file", file)).chain(kubeconfig)
    {
        match (file, &subject.access.server) {
            (Err(Absence::Missing(reason)), _) => {
                let finding =
                    label.finding(ID, Severity::Critical, format!("Its {role} is missing: {reason}."));
                let mend = scene.mender.edit(subject, "Create it, or correct the path or the volume.");
                report.add(finding.so("A new pod cannot start.", mend));
            }
            (Err(absence), _) => report.skip(&[ID], label, absence.reason()),
            (Ok(file), Some(Err(problem))) if role == "kubeconfig" => {
                let finding = label.finding(ID, Severity::Critical, sentences(problem));
                report.add(finding.so(EXITS, edit_file(scene, subject, file)));
            }
            _ => {}
        }
    }
}

fn check_lock(scene: &Scene<'_>, subject: &Subject<'_>, report: &mut Report) {
    let (daemon, mender) = (&subject.daemon, &scene.mender);
    // On the node it may be named through /var/run.
    let is_shared =
        matches!(daemon.source(XTABLES_LOCK), Some(Source::Host(path)) if path.ends_with(XTABLES_LOCK));
    if daemon.program != Program::NodegateProxy || is_shared {
        return;
    }
    let name = "nodegate-xtables-lock";
    let patch = json!({
        "volumes": [{"name": name, "hostPath": {"path": XTABLES_LOCK, "type": "FileOrCreate"}}],
        "containers": [{"name": daemon.container["name"], "volumeMounts": [{"name": name, "mountPath": XTABLES_LOCK}]}],
    });
    let evidence = format!("It does not mount the node's {XTABLES_LOCK}.");
    report.add(subject.label.finding(ID, Severity::Note, evidence).so(
        "On a node that uses iptables-legacy, it and the CNI may undo each other's changes to the rules.",
        mender.change(subject, "Mount it, as kube-proxy does.", [mender.merge(subject, patch)]),
    ));
}

fn check_manifest(subject: &Subject<'_>, report: &mut Report) {
    let (object, label) = (subject.daemon.object, &subject.label);
    let version = text(&object["apiVersion"]);
    if !subject.daemon.is_pod() && version.contains("beta") {
        report.add(label.finding(ID, Severity::Warning, format!("Its apiVersion is {version}.")).so(
            "Kubernetes has refused that since 1.16.",
            Mend::advice(
                "Write apiVersion: apps/v1, which needs a spec.selector that matches the pod's labels.",
            ),
        ));
    }
    let annotations = &object["spec"]["template"]["metadata"]["annotations"];
    let is_annotated =
        |field: &&str| !annotations[format!("scheduler.alpha.kubernetes.io/{field}")].is_null();
    let fields = Vec::from_iter(["tolerations", "affinity"].into_iter().filter(is_annotated)).join(" and ");
    if !fields.is_empty() {
        let evidence = format!("It gives its {fields} in scheduler.alpha.kubernetes.io annotations.");
        report.add(label.finding(ID, Severity::Warning, evidence).so(
            "Kubernetes no longer reads those, so they do not decide where it runs.",
            Mend::advice("Move them into the pod's spec, under the same names."),
        ));
    }
}
