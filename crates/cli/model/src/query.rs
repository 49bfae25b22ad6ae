//! Which objects to read, and as which type.

use std::marker::PhantomData;

use kube::core::Selector;
use yaml::tree::Node;

use crate::ObjectRef;

/// Asks for the objects of one kind, each read as a `T`. The methods narrow the selection.
#[derive(Debug)]
pub struct Query<T> {
    /// The kind. An empty namespace or name matches any.
    pub(crate) target: ObjectRef,
    pub(crate) labels: Selector,
    pub(crate) fields: Option<FieldSelector>,
    output: PhantomData<fn() -> T>,
}

#[derive(Clone, Debug)]
pub(crate) enum FieldSelector {
    /// Pods on this node.
    NodeName(String),
    /// Events of type `Warning` about an object of this name.
    WarningsAbout(String),
}

impl<K: k8s_openapi::Resource> Query<K> {
    /// All objects of kind `K`.
    pub fn all() -> Self {
        Self::new(ObjectRef::of::<K>("", ""))
    }

    /// The objects of kind `K` in one namespace.
    pub fn within(namespace: &str) -> Self {
        Self::new(ObjectRef::of::<K>(namespace, ""))
    }

    /// One object of kind `K`. `namespace` is empty if the kind has none.
    pub fn named(namespace: &str, name: &str) -> Self {
        Self::new(ObjectRef::of::<K>(namespace, name))
    }
}

impl<T> Query<T> {
    /// The objects of `target`'s kind, in its namespace and of its name unless those are empty.
    pub fn new(target: ObjectRef) -> Self {
        Self { target, labels: Selector::default(), fields: None, output: PhantomData }
    }

    /// Reads the same objects as another type, such as one that has only the fields that are needed.
    pub fn read_as<U>(self) -> Query<U> {
        Query { target: self.target, labels: self.labels, fields: self.fields, output: PhantomData }
    }

    /// Only objects that have all these labels.
    pub fn labelled(self, labels: impl IntoIterator<Item = (impl ToString, impl ToString)>) -> Self {
        self.selecting(labels.into_iter().map(|(key, value)| (key.to_string(), value.to_string())).collect())
    }

    /// Only objects whose labels match `selector`.
    pub fn selecting(mut self, selector: Selector) -> Self {
        self.labels.extend(selector);
        self
    }

    /// Only pods that are bound to this node.
    pub fn on_node(self, node: &str) -> Self {
        Self { fields: Some(FieldSelector::NodeName(node.to_owned())), ..self }
    }

    /// Only Events of type `Warning` about an object of this name.
    pub fn warnings_about(self, name: &str) -> Self {
        Self { fields: Some(FieldSelector::WarningsAbout(name.to_owned())), ..self }
    }
}

/// Sets an object's `apiVersion` and `kind`, which the items of a list lack.
pub(crate) fn set_type(object: &mut Node, to: &ObjectRef) {
    object.set(&["kind"], &to.kind);
    object.set(&["apiVersion"], &to.api_version);
}
