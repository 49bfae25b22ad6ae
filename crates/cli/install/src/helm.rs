//! `nodegate to-helm`: hands the objects that `install` made to a Helm release, without touching a pod.

use manifests::Settings;
use model::{Api, Object, ObjectRef, Source};
use serde_json::{Value, json};
use terminal::{Command, Page, Style};

use crate::error::{Error, Result};
use crate::objects::{self, Common};
use crate::options::HelmOptions;
use crate::plan;
use crate::snapshot::Snapshot;

/// Returns the chart's values for what is installed, as YAML.
pub fn to_helm(options: &HelmOptions) -> Result<String> {
    let (api, component) = (options.access.connect()?, options.component);
    let release = options.release.as_deref().unwrap_or(component.object_name());
    if !model::is_dns_label(release) {
        return Err(Error::Usage("--release takes lower-case letters, digits and hyphens"));
    }
    let mut snapshot = Snapshot::read(&Source::Cluster(api.clone()), api.version(), component)?;
    let settings = with_guards(plan::current_settings(&snapshot)?);
    let values = yaml::to_yaml(&values(&settings)?);
    if options.dry_run {
        return Ok(values);
    }
    // The record comes first, so that `install` keeps off objects that are only partly handed over.
    if let Some(mut record) = snapshot.record.take() {
        (record.is_helm_release, record.previous) = (true, None);
        snapshot.store.save(&api, &record)?;
    }
    let generated = settings.objects()?;
    for reference in generated.iter().map(|it| &**it).chain(&snapshot.config_maps) {
        hand_over(&api, reference, release, &settings.namespace)?;
    }
    let install = Command::new("helm install")
        .arg(release)
        .args("charts/nodegate --namespace")
        .arg(&settings.namespace);
    Page::of(|page| {
        page.styled(
            0,
            Style::Good,
            "Helm may now take the objects over. Run this, with the values that were printed:",
        );
        page.verbatim(2, install.args("--values values.yaml"));
    })
    .eprint();
    Ok(values)
}

/// `install` turns off two of the chart's checks, since it makes better ones. Only those that would refuse stay off.
fn with_guards(settings: Settings) -> Settings {
    let guards: [fn(&mut Settings); 2] =
        [|it| it.not_cluster_ip = false, |it| it.allow_uncovered_nodes = false];
    guards.into_iter().fold(settings, |settings, turn_on| {
        let mut guarded = settings.clone();
        turn_on(&mut guarded);
        if guarded.objects().is_ok() { guarded } else { settings }
    })
}

/// The configuration is given as nested fields. As one text, `--set config.FIELD=VALUE` would replace all of it.
fn values(settings: &Settings) -> Result<Value> {
    let mut values = settings.helm_values();
    if let Some(text) = &settings.config {
        values["config"] = yaml::documents(text.as_bytes(), "config")?.pop().unwrap_or_default();
    }
    Ok(values)
}

fn hand_over(api: &Api, at: &ObjectRef, release: &str, namespace: &str) -> Result<()> {
    let Some(mut object) = api.get::<Object>(at)?.map(objects::without_server_fields) else { return Ok(()) };
    object.edit_as(|Common { metadata, .. }| {
        metadata.labels.get_or_insert_default().insert("app.kubernetes.io/managed-by".into(), "Helm".into());
        let owner = [("meta.helm.sh/release-name", release), ("meta.helm.sh/release-namespace", namespace)];
        metadata
            .annotations
            .get_or_insert_default()
            .extend(owner.map(|(key, value)| (key.into(), value.into())));
    });
    // Helm 4 uses server-side apply, and would refuse to change a field that another manager owns too. So Helm's manager
    // gets every field, and an apply without any then gives up those of `install`.
    api.apply_as("helm", at, &object)?;
    api.apply(at, &Object::from_json(json!(at)))?;
    Ok(())
}
