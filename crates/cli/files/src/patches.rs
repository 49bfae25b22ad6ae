//! Tells kustomize patches from complete objects. A patch has the name of the object that it patches, so
//! it would otherwise replace that object.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::IgnoredAny;
use yaml::tree::Node;

use crate::error::Error;
use crate::object::{Object, Place, text_at};

/// Whether a file has one of the names that kustomize looks for.
pub(crate) fn is_kustomization_file(path: &Path) -> bool {
    path.file_name().is_some_and(|name| {
        ["kustomization.yaml", "kustomization.yml", "Kustomization"].iter().any(|it| name == *it)
    })
}

/// Whether a document is kustomize's own. Flux has a real kind `Kustomization`, in another group.
pub(crate) fn is_kustomization(kind: &str, api_version: &str) -> bool {
    api_version.starts_with("kustomize.config.k8s.io/") || (kind == "Kustomization" && api_version.is_empty())
}

/// The canonical paths of the patches that the kustomizations among `paths` name.
pub(crate) fn named_by_kustomizations<'a>(
    paths: impl Iterator<Item = &'a PathBuf>,
) -> Result<HashSet<PathBuf>, Error> {
    let mut patches = HashSet::new();
    for path in paths.filter(|path| is_kustomization_file(path)) {
        for document in yaml::Source::new(&yaml::read_file(path)?, &path.to_string_lossy()).documents()? {
            let lists = ["patches", "patchesStrategicMerge", "patchesJson6902"].map(|key| document.get(key));
            let entries = lists.into_iter().flatten().flat_map(Node::items);
            // An entry is a path or has one. It may also be the patch itself, which matches no file.
            let names = entries.filter_map(|entry| entry.get("path").unwrap_or(entry).as_str());
            patches.extend(names.filter_map(|name| path.with_file_name("").join(name).canonicalize().ok()));
        }
    }
    Ok(patches)
}

/// Whether an object has a directive of a strategic merge patch, such as `$patch: delete`.
pub(crate) fn has_directive(object: &Node) -> bool {
    fn search(node: &Node) -> bool {
        let is_directive = |key: &str| {
            matches!(
                key.split('/').next(),
                Some("$patch" | "$retainKeys" | "$setElementOrder" | "$deleteFromPrimitiveList")
            )
        };
        node.entries().iter().any(|it| is_directive(&it.key) || search(&it.value))
            || node.items().iter().any(search)
    }
    // An object with a uid came from an API server. Some, such as ControllerRevisions, hold a patch as data.
    text_at(object, &["metadata", "uid"]).is_empty() && search(object)
}

/// Of the objects with one group, kind, namespace and name, keeps the one with the highest [`Completeness`], or the
/// last on a tie. A lower one is probably a patch, so its file and line are added to `patches`.
pub(crate) fn deduplicate(mut objects: Vec<Object>, patches: &mut Vec<Place>) -> Vec<Object> {
    let mut is_kept = vec![true; objects.len()];
    let (mut kept_by_name, mut repeated) = (HashMap::new(), Vec::new());
    for (index, object) in objects.iter().enumerate().filter(|(_, object)| !object.name.is_empty()) {
        let group = match object.api_version.split_once('/').map_or("", |(group, _)| group) {
            // Workloads have moved from the one group to the other.
            "extensions" => "apps",
            group => group,
        };
        let kept =
            kept_by_name.entry((group, &object.kind, &object.namespace, &object.name)).or_insert(index);
        if *kept != index {
            let order = completeness(object).cmp(&completeness(&objects[*kept]));
            let dropped = if order.is_lt() { index } else { std::mem::replace(kept, index) };
            is_kept[dropped] = false;
            repeated.push(index);
            if order.is_ne() {
                patches.push(objects[dropped].place.clone());
            }
        }
    }
    repeated.into_iter().for_each(|index| objects[index].is_repeated = true);
    objects.into_iter().zip(is_kept).filter_map(|(object, is_kept)| is_kept.then_some(object)).collect()
}

/// Whether a workload has the fields that a patch usually lacks.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Completeness {
    NoImage,
    /// Old API versions need no selector, so this ranks above [`Self::NoImage`].
    NoSelector,
    Complete,
}

fn completeness(object: &Object) -> Completeness {
    #[derive(Deserialize)]
    struct WithSpec<T> {
        spec: T,
    }
    #[derive(Deserialize)]
    struct WorkloadSpec {
        selector: Option<IgnoredAny>,
        template: WithSpec<PodSpec>,
    }
    #[derive(Deserialize)]
    struct PodSpec {
        containers: Vec<Container>,
    }
    #[derive(Deserialize)]
    struct Container {
        image: Option<IgnoredAny>,
    }
    if !matches!(object.kind.as_str(), "DaemonSet" | "Deployment" | "ReplicaSet" | "StatefulSet") {
        return Completeness::Complete;
    }
    match serde_json::from_str::<WithSpec<WorkloadSpec>>(object.json()) {
        Ok(WithSpec { spec }) if spec.template.spec.containers.iter().all(|it| it.image.is_some()) => {
            spec.selector.map_or(Completeness::NoSelector, |_| Completeness::Complete)
        }
        _ => Completeness::NoImage,
    }
}
