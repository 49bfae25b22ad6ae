//! Objects from files, which can be queried like a cluster's.

use std::collections::BTreeMap;

use files::{Files, Place};
use kube::core::SelectorExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::query::{FieldSelector, set_type};
use crate::{Error, Query, StringMap};

/// The objects that `-f` named. Each is kept as compact JSON, and parsed when a query selects it.
pub struct FileSet {
    by_kind: BTreeMap<String, Vec<files::Object>>,
    default_namespace: Option<String>,
    /// The kustomize patches, which were not applied.
    pub skipped_patches: Vec<Place>,
}

/// The fields that label and field selectors look at.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Selectable {
    metadata: SelectableMetadata,
    spec: SelectableSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SelectableMetadata {
    labels: StringMap,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SelectableSpec {
    node_name: String,
}

impl FileSet {
    /// An object that names no namespace is put in `default_namespace`. Without one, it matches every namespace.
    pub fn new(files: Files, default_namespace: Option<&str>) -> Self {
        let mut by_kind = BTreeMap::<_, Vec<_>>::new();
        for object in files.objects {
            by_kind.entry(object.kind.clone()).or_default().push(object);
        }
        Self {
            by_kind,
            default_namespace: default_namespace.map(str::to_owned),
            skipped_patches: files.skipped_patches,
        }
    }

    /// Every object, by kind and then in the order of the input.
    pub fn objects(&self) -> impl Iterator<Item = &files::Object> {
        self.by_kind.values().flatten()
    }

    /// The namespace of objects that name none.
    pub fn default_namespace(&self) -> Option<&str> {
        self.default_namespace.as_deref()
    }

    /// Each object that matches, with its result of parsing. An invalid object does not hide the others.
    pub fn select<T: DeserializeOwned>(
        &self,
        query: &Query<T>,
    ) -> impl Iterator<Item = (&files::Object, Result<T, Error>)> {
        let candidates = self.by_kind.get(&query.target.kind).into_iter().flatten();
        candidates
            .filter(|object| self.matches(object, query))
            .map(|object| (object, self.parse(object, query)))
    }

    fn matches<T>(&self, object: &files::Object, query: &Query<T>) -> bool {
        let target = &query.target;
        let namespace = Some(&*object.namespace).filter(|it| !it.is_empty()).or(self.default_namespace());
        // Other groups reuse the names of core kinds, such as Knative's Service. Other kinds have changed their group.
        let is_same_group = target.api_version.contains('/') || !object.api_version.contains('/');
        let is_selected = || {
            let Selectable { metadata, spec } = serde_json::from_str(object.json()).unwrap_or_default();
            query.labels.matches(&metadata.labels)
                && !matches!(&query.fields, Some(FieldSelector::NodeName(node)) if *node != spec.node_name)
        };
        is_same_group
            && (target.namespace().is_empty() || namespace.is_none_or(|it| it == target.namespace()))
            && (target.name().is_empty() || object.name == target.name())
            && (query.labels.selects_all() && query.fields.is_none() || is_selected())
    }

    fn parse<T: DeserializeOwned>(&self, object: &files::Object, query: &Query<T>) -> Result<T, Error> {
        let mut json: Value = serde_json::from_str(object.json()).unwrap_or_default();
        if let Some(namespace) = self.default_namespace().filter(|_| object.namespace.is_empty())
            && let Some(metadata) = json.get_mut("metadata").and_then(Value::as_object_mut)
        {
            metadata.insert("namespace".into(), namespace.into());
        }
        let as_current_version = |_| {
            // k8s_openapi refuses any apiVersion but its own. The fields that we read are the same in older ones.
            let mut json = json.clone();
            set_type(&mut json, &query.target);
            T::deserialize(&json)
        };
        // The last attempt fails like the first, but with the line and the field.
        Ok(T::deserialize(&json).or_else(as_current_version).or_else(|_| object.parse())?)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::apps::v1::DaemonSet;
    use k8s_openapi::api::core::v1::{Pod, Service};
    use kube::ResourceExt;

    use super::*;

    fn names<K: kube::Resource + DeserializeOwned>(
        yaml: &str,
        namespace: Option<&str>,
        query: &Query<K>,
    ) -> Vec<String> {
        let files = FileSet::new(files::parse(yaml.as_bytes(), "input").unwrap(), namespace);
        files.select(query).map(|(_, it)| it.map_or_else(|_| "invalid".into(), |it| it.name_any())).collect()
    }

    const PODS: &str = "[
        {apiVersion: v1, kind: Pod, metadata: {name: a, namespace: shop, labels: {app: web}}, spec: {nodeName: n1}},
        {apiVersion: v1, kind: Pod, metadata: {name: b, labels: {app: web}}, spec: {nodeName: n2}},
        {apiVersion: v1, kind: Pod, metadata: {name: c, namespace: other}}]";

    #[test]
    fn labels_and_the_node_narrow_a_query() {
        assert_eq!(names(PODS, None, &Query::<Pod>::all().labelled([("app", "web")])), ["a", "b"]);
        assert_eq!(names(PODS, None, &Query::<Pod>::all().on_node("n2")), ["b"]);
    }

    #[test]
    fn an_object_without_a_namespace_is_in_the_default_one_or_else_in_all() {
        assert_eq!(names(PODS, None, &Query::<Pod>::within("shop")), ["a", "b"]);
        assert_eq!(names(PODS, Some("other"), &Query::<Pod>::within("shop")), ["a"]);
    }

    #[test]
    fn an_old_api_version_is_read() {
        let old = "{apiVersion: extensions/v1beta1, kind: DaemonSet, metadata: {name: old}}";
        assert_eq!(names(old, None, &Query::<DaemonSet>::all()), ["old"]);
    }

    #[test]
    fn another_groups_service_is_no_service() {
        let knative = "{apiVersion: serving.knative.dev/v1, kind: Service, metadata: {name: web}}";
        assert_eq!(names(knative, None, &Query::<Service>::all()), [""; 0]);
    }

    #[test]
    fn an_invalid_object_does_not_hide_the_next() {
        let pods =
            "[{kind: Pod, metadata: {name: a}, spec: {hostNetwork: 7}}, {kind: Pod, metadata: {name: b}}]";
        assert_eq!(names(pods, None, &Query::<Pod>::all()), ["invalid", "b"]);
    }
}
