//! What the API shows of rules that a nodegate, which is gone, may have left on nodes.
//!
//! There are two signs. `uninstall` and the chart leave a ConfigMap as a marker. And a kube-proxy or kube2iam whose
//! image was swapped for nodegate's, and back, has that in its history.

use k8s_openapi::api::core::v1::ConfigMap;
use model::{Component, Error, Image, KUBE_SYSTEM, Object, ObjectRef, Query, Source, Workload, revisions};
use serde_json::json;

/// Marks such a ConfigMap. Its value is the component.
const LABEL: &str = "nodegate/leftovers";
/// On a swapped DaemonSet: the number of the last revision whose rules have been removed.
pub(crate) const CLEANED_ANNOTATION: &str = "nodegate/cleaned-revision";

/// Why nodes may have rules of a nodegate that no longer runs.
#[derive(Clone, Debug)]
pub struct Leftovers {
    /// The image that wrote them, and can remove them.
    pub image: Image,
    /// The nodes that may have them. If it is empty, any may.
    pub nodes: Vec<String>,
    /// A clause that says how they came about.
    pub history: &'static str,
    /// The ConfigMaps that tell of them.
    pub markers: Vec<ObjectRef>,
    /// The DaemonSet that had nodegate's image, and the number of the last such revision.
    pub swapped: Option<(ObjectRef, i64)>,
}

impl Leftovers {
    /// Looks for signs of them. `others` are the DaemonSets that do the job of `component` now.
    pub fn find(source: &Source, component: Component, others: &[&Workload]) -> Result<Vec<Self>, Error> {
        let markers = source.list(&Query::<ConfigMap>::all().labelled([(LABEL, component.name())]))?;
        let mut found = Vec::from_iter(markers.iter().map(Self::of_marker));
        for daemon_set in others {
            let cleaned = daemon_set
                .metadata
                .annotations
                .as_ref()
                .and_then(|it| it.get(CLEANED_ANNOTATION)?.parse().ok());
            let mut history = revisions::list(source, daemon_set)?.into_iter();
            let Some(last) =
                history.rfind(|it| Some(it.number) > cleaned && it.daemon().program.is_nodegate())
            else {
                continue;
            };
            found.push(Self {
                image: Image { namespace: daemon_set.namespace().to_owned(), ..Image::of(&last.daemon()) },
                nodes: Vec::new(),
                history: "a swap to nodegate's image was undone",
                markers: Vec::new(),
                swapped: Some((daemon_set.reference.clone(), last.number)),
            });
        }
        Ok(found)
    }

    /// The namespace that `uninstall` must be given to act on them. Anyone may write a marker in a namespace of their
    /// own, and it names an image to run on every node, so only those in kube-system count by themselves.
    pub fn namespace_to_confirm(&self) -> Option<&str> {
        self.markers.iter().map(ObjectRef::namespace).find(|namespace| *namespace != KUBE_SYSTEM)
    }

    /// All of `found` that need no confirmation but `namespace`, as one.
    pub(crate) fn combine(found: &[Self], namespace: Option<&str>) -> Option<Self> {
        let counts = |it: &&Self| it.namespace_to_confirm().is_none_or(|it| Some(it) == namespace);
        found.iter().filter(counts).cloned().reduce(Self::merge)
    }

    /// The marker that says that `nodes` still have the rules of `image`.
    pub(crate) fn marker(component: Component, image: &Image, nodes: &[&str]) -> Object {
        let name = format!("{}-leftovers", component.object_name());
        Object::from_json(json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name, "namespace": KUBE_SYSTEM, "labels": {LABEL: component.name()}},
            "data": {
                "image": image.name,
                "imagePullSecrets": image.pull_secrets.join(" "),
                "namespace": image.namespace,
                "nodes": nodes.join(" "),
            },
        }))
    }

    fn of_marker(map: &ConfigMap) -> Self {
        let text = |key| map.data.as_ref().and_then(|it| it.get(key)).map_or("", String::as_str);
        let words = |key| Vec::from_iter(text(key).split_whitespace().map(str::to_owned));
        let (reference, nodes) = (ObjectRef::to(map), words("nodes"));
        let named = words("namespace").pop().filter(|_| reference.namespace() == KUBE_SYSTEM);
        let (namespace, pull_secrets) =
            (named.unwrap_or(reference.namespace().to_owned()), words("imagePullSecrets"));
        Self {
            image: Image { namespace, pull_secrets, ..Image::named(text("image")) },
            history: if nodes.is_empty() {
                "its Helm release was removed"
            } else {
                "uninstall did not clean every node"
            },
            nodes,
            markers: vec![reference],
            swapped: None,
        }
    }

    fn merge(mut self, other: Self) -> Self {
        if self.nodes.is_empty() || other.nodes.is_empty() {
            self.nodes.clear()
        } else {
            self.nodes.extend(other.nodes)
        }
        self.markers.extend(other.markers);
        Self { swapped: self.swapped.or(other.swapped), ..self }
    }
}
