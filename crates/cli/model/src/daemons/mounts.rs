//! Follows a path in a container to the volume that holds it.

use serde_json::Value;

use crate::json::{items, text};

/// Where a file in a container comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Source {
    /// A key of a ConfigMap. The key is empty if the path is the volume's own folder.
    ConfigMap { name: String, key: String },
    /// A key of a Secret, likewise.
    Secret { name: String, key: String },
    /// This path on the node.
    Host(String),
    /// A projected token of the pod's ServiceAccount.
    Token,
    /// The volume lists its files, and this is none of them.
    Unlisted { volume: String },
    /// A volume whose content the API does not hold, such as an emptyDir.
    Other { volume: String },
}

pub fn source(pod_spec: &Value, container: &Value, path: &str) -> Option<Source> {
    let folder = if path.starts_with('/') { "" } else { text(&container["workingDir"]) };
    let path = parts([folder, path]);
    let (mount, rest) = items(&container["volumeMounts"])
        .iter()
        .filter_map(|mount| Some((mount, path.strip_prefix(&parts([text(&mount["mountPath"])])[..])?)))
        .min_by_key(|(_, rest)| rest.len())?;
    let inner = parts([text(&mount["subPath"]), &rest.join("/")]).join("/");
    let (volume, name) = (volume(pod_spec, mount), text(&mount["name"]).to_owned());
    if mount["subPathExpr"].is_string() {
        return Some(Source::Other { volume: name });
    }
    if let Some(root) = volume["hostPath"]["path"].as_str() {
        return Some(Source::Host(format!("/{}", parts([root, &inner]).join("/"))));
    }
    let projected = items(&volume["projected"]["sources"]);
    let holders = if projected.is_empty() { std::slice::from_ref(volume) } else { projected };
    let mut candidates: Vec<_> = holders.iter().filter_map(|holder| held(holder, &inner)).collect();
    let lists_files = holders.iter().all(|it| it["configMap"].is_object() || it["secret"].is_object());
    Some(match candidates.iter().position(|(_, is_listed)| *is_listed) {
        Some(listed) => candidates.swap_remove(listed).0,
        None if candidates.len() == 1 => candidates.swap_remove(0).0,
        None if candidates.is_empty() && lists_files => Source::Unlisted { volume: name },
        None => Source::Other { volume: name },
    })
}

pub fn host_mounts<'a>(pod_spec: &'a Value, container: &'a Value) -> Vec<(&'a str, String)> {
    let on_host = |mount: &'a Value| {
        let root = volume(pod_spec, mount)["hostPath"]["path"].as_str()?;
        Some((text(&mount["name"]), format!("/{}", parts([root, text(&mount["subPath"])]).join("/"))))
    };
    items(&container["volumeMounts"]).iter().filter_map(on_host).collect()
}

fn volume<'a>(pod_spec: &'a Value, mount: &Value) -> &'a Value {
    items(&pod_spec["volumes"]).iter().find(|volume| volume["name"] == mount["name"]).unwrap_or(&Value::Null)
}

/// What a volume, or one source of a projected one, may have at `path`, and whether it lists that path.
fn held(holder: &Value, path: &str) -> Option<(Source, bool)> {
    let is_at_path = |item: &Value| parts([text(&item["path"])]).join("/") == path;
    if holder["serviceAccountToken"].is_object() {
        return is_at_path(&holder["serviceAccountToken"]).then_some((Source::Token, true));
    }
    let is_secret = holder["secret"].is_object();
    let reference = holder[if is_secret { "secret" } else { "configMap" }].as_object()?;
    let name = text(reference.get("secretName").or(reference.get("name"))?).to_owned();
    let listed = reference.get("items").map_or(&[][..], items);
    let is_listed = !listed.is_empty() && !path.is_empty();
    let key =
        if is_listed { text(&listed.iter().find(|it| is_at_path(it))?["key"]) } else { path }.to_owned();
    Some((if is_secret { Source::Secret { name, key } } else { Source::ConfigMap { name, key } }, is_listed))
}

/// The components of the joined paths, with `.` and `..` resolved.
fn parts<const N: usize>(paths: [&str; N]) -> Vec<&str> {
    let mut parts = Vec::new();
    for part in paths.into_iter().flat_map(|path| path.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts
}
