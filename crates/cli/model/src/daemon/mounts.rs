//! Follows a path in a container to the volume that holds it.

use k8s_openapi::api::core::v1::{Container, KeyToPath, PodSpec, Volume, VolumeMount};

/// Where a file in a container comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Mounted {
    /// A key of a ConfigMap. The key is empty if the path is the volume's own folder.
    ConfigMap { name: String, key: String },
    /// A key of a Secret. The key is empty if the path is the volume's own folder.
    Secret { name: String, key: String },
    /// The pod's own annotation of this key, which is how a static pod carries a file.
    Annotation(String),
    /// This path on the node.
    Host(String),
    /// A projected token of the pod's ServiceAccount.
    Token,
    /// The volume lists its files in `items`, and this path is not among them.
    Unlisted { volume: String },
    /// A volume whose content is not in the API, such as an emptyDir.
    Other { volume: String },
}

/// A ConfigMap or Secret in a volume.
struct Projection<'a> {
    is_secret: bool,
    name: &'a str,
    /// Which keys become which files. If it is empty, every key becomes a file of its own name.
    items: &'a [KeyToPath],
}

pub fn mounted_at(pod: &PodSpec, container: &Container, path: &str) -> Option<Mounted> {
    let folder = container.working_dir.as_deref().filter(|_| !path.starts_with('/')).unwrap_or_default();
    let path = components([folder, path]);
    let mounts = container.volume_mounts.iter().flatten();
    let (mount, rest) = mounts
        .filter_map(|mount| Some((mount, path.strip_prefix(&components([&mount.mount_path])[..])?)))
        .min_by_key(|(_, rest)| rest.len())?;
    let inner = components([sub_path(mount), &rest.join("/")]).join("/");
    let volume = find_volume(pod, mount).filter(|_| mount.sub_path_expr.is_none());
    Some(
        volume
            .and_then(|volume| in_volume(volume, &inner))
            .unwrap_or(Mounted::Other { volume: mount.name.clone() }),
    )
}

pub fn host_mounts<'a>(pod: &'a PodSpec, container: &'a Container) -> Vec<(&'a str, String)> {
    let on_host =
        |mount: &'a VolumeMount| Some((&*mount.name, host_path(find_volume(pod, mount)?, sub_path(mount))?));
    container.volume_mounts.iter().flatten().filter_map(on_host).collect()
}

/// What a volume has at `path`. `None` if the manifest does not tell.
fn in_volume(volume: &Volume, path: &str) -> Option<Mounted> {
    if let Some(path) = host_path(volume, path) {
        return Some(Mounted::Host(path));
    }
    let is_path = |other: &str| components([other]).join("/") == path;
    let mut own_fields = volume.downward_api.iter().flat_map(|it| it.items.iter().flatten());
    if let Some(field) = own_fields.find(|it| is_path(&it.path)).and_then(|it| it.field_ref.as_ref()) {
        let key = field.field_path.strip_prefix("metadata.annotations['")?.strip_suffix("']")?;
        return Some(Mounted::Annotation(key.to_owned()));
    }
    let sources = volume.projected.iter().flat_map(|it| it.sources.as_deref().unwrap_or_default());
    if sources.clone().filter_map(|it| it.service_account_token.as_ref()).any(|token| is_path(&token.path)) {
        return Some(Mounted::Token);
    }
    let projections = projections(volume);
    let file = |Projection { is_secret, name, .. }: &Projection<'_>, key: &str| match is_secret {
        true => Mounted::Secret { name: (*name).to_owned(), key: key.to_owned() },
        false => Mounted::ConfigMap { name: (*name).to_owned(), key: key.to_owned() },
    };
    let listed = projections
        .iter()
        .find_map(|it| Some(file(it, &it.items.iter().find(|item| is_path(&item.path))?.key)));
    let with_all_keys: Vec<_> =
        projections.iter().filter(|it| it.items.is_empty() || path.is_empty()).collect();
    listed.or_else(|| match with_all_keys[..] {
        [only] => Some(file(only, path)),
        [] if projections.len() == sources.count().max(1) => {
            Some(Mounted::Unlisted { volume: volume.name.clone() })
        }
        _ => None,
    })
}

fn projections<'a>(volume: &'a Volume) -> Vec<Projection<'a>> {
    let new = |is_secret, name: &'a str, items: &'a Option<Vec<_>>| Projection {
        is_secret,
        name,
        items: items.as_deref().unwrap_or_default(),
    };
    let mut all = Vec::from_iter(volume.config_map.as_ref().map(|it| new(false, &it.name, &it.items)));
    all.extend(volume.secret.as_ref().and_then(|it| Some(new(true, it.secret_name.as_deref()?, &it.items))));
    for source in volume.projected.iter().flat_map(|it| it.sources.as_deref().unwrap_or_default()) {
        all.extend(source.config_map.as_ref().map(|it| new(false, &it.name, &it.items)));
        all.extend(source.secret.as_ref().map(|it| new(true, &it.name, &it.items)));
    }
    all
}

/// The names of the ConfigMaps in the pod's volumes.
pub fn config_maps(pod: &PodSpec) -> impl Iterator<Item = &str> {
    pod.volumes.iter().flatten().flat_map(projections).filter(|it| !it.is_secret).map(|it| it.name)
}

fn find_volume<'a>(pod: &'a PodSpec, mount: &VolumeMount) -> Option<&'a Volume> {
    pod.volumes.iter().flatten().find(|volume| volume.name == mount.name)
}

fn host_path(volume: &Volume, inner: &str) -> Option<String> {
    Some(format!("/{}", components([&volume.host_path.as_ref()?.path, inner]).join("/")))
}

fn sub_path(mount: &VolumeMount) -> &str {
    mount.sub_path.as_deref().unwrap_or_default()
}

/// The components of the joined paths, with `.` and `..` resolved.
fn components<const N: usize>(paths: [&str; N]) -> Vec<&str> {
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
