//! Objects from files, which can be queried like a cluster's.

use std::collections::BTreeMap;

use files::{Files, Place};
use kube::core::SelectorExt;
use serde::Deserialize;
use yaml::FieldError;

use crate::query::{FieldSelector, set_type};
use crate::{Error, ObjectRef, Query, StringMap, Typed};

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
    pub fn new(mut files: Files, default_namespace: Option<&str>) -> Self {
        default_namespace.inspect(|namespace| files.default_to(namespace));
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

    /// Orders the objects of each kind as a cluster lists them.
    pub fn sorted_by_name(mut self) -> Self {
        for objects in self.by_kind.values_mut() {
            objects.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
        }
        self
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
    pub fn select<T: Typed>(
        &self,
        query: &Query<T>,
    ) -> impl Iterator<Item = (&files::Object, Result<T, Error>)> {
        let candidates = self.by_kind.get(&query.target.kind).into_iter().flatten();
        candidates.filter(|object| is_named_by(&query.target, object)).filter_map(|object| {
            let parsed =
                is_selected_by(query, object).and_then(|it| it.then(|| parse(object, query)).transpose());
            Some((object, parsed.transpose()?.map_err(|cause| object.error(cause).into())))
        })
    }
}

fn is_named_by(target: &ObjectRef, object: &files::Object) -> bool {
    // Other groups reuse the names of core kinds, such as Knative's Service. Other kinds have changed their group.
    let is_same_group = target.api_version.contains('/') || !object.api_version.contains('/');
    let is_in_namespace =
        object.namespace.is_empty() || ["", &object.namespace].contains(&target.namespace());
    is_same_group && is_in_namespace && ["", &object.name].contains(&target.name())
}

/// Fails if the labels or the node cannot be read, as the object may then be one that is asked for.
fn is_selected_by<T>(query: &Query<T>, object: &files::Object) -> Result<bool, FieldError> {
    if query.labels.selects_all() && query.fields.is_none() {
        return Ok(true);
    }
    // serde_json is quicker than a tree, but its errors quote the value.
    let Selectable { metadata, spec } =
        serde_json::from_str(object.json()).or_else(|_| object.tree().deserialize())?;
    let is_elsewhere =
        matches!(&query.fields, Some(FieldSelector::NodeName(node)) if *node != spec.node_name);
    Ok(query.labels.matches(&metadata.labels) && !is_elsewhere)
}

fn parse<T: Typed>(object: &files::Object, query: &Query<T>) -> Result<T, FieldError> {
    let mut tree = object.tree();
    T::from_tree(&tree).or_else(|_| {
        // k8s_openapi refuses any apiVersion but its own. The fields that we read are the same in older ones.
        set_type(&mut tree, &query.target);
        T::from_tree(&tree)
    })
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::apps::v1::DaemonSet;
    use k8s_openapi::api::core::v1::{Pod, Service};
    use kube::ResourceExt;

    use super::*;

    fn names<K: kube::Resource + Typed>(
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

    fn first_error<T: Typed>(yaml: &str, query: &Query<T>) -> String {
        let files = FileSet::new(files::parse(yaml.as_bytes(), "input").unwrap(), None);
        files.select(query).find_map(|(_, it)| it.err()).expect("an object is invalid").to_string()
    }

    #[test]
    fn a_label_that_is_no_string_is_an_error_and_not_a_mismatch() {
        let pod = "kind: Pod\nmetadata:\n  labels: {app: web, version: 1}";
        assert_eq!(
            first_error(pod, &Query::<Pod>::all().labelled([("app", "web")])),
            "input: line 3: metadata.labels.version: expected a string, found a number; put it in quotes"
        );
    }

    #[test]
    fn an_error_in_an_old_api_version_names_the_field_and_not_the_version() {
        let old = "{apiVersion: extensions/v1beta1, kind: DaemonSet, spec: {minReadySeconds: x}}";
        let error = first_error(old, &Query::<DaemonSet>::all());
        assert!(error.contains("spec.minReadySeconds"), "{error}");
    }

    #[test]
    fn a_copy_in_the_default_namespace_replaces_one_that_names_it() {
        let pods = "[{kind: Pod, metadata: {name: a, namespace: shop}}, {kind: Pod, metadata: {name: a}}]";
        assert_eq!(names(pods, Some("shop"), &Query::<Pod>::all()), ["a"]);
    }
}
