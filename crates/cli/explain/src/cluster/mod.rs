//! Where objects come from: an API server, or files.

mod files;
mod live;

use ops::Execution;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use files::Files;

/// A cluster, or what files say of one. An error is a message for the user.
pub trait Cluster: Sync {
    /// Hands over each object that matches.
    fn each(&self, query: &Query<'_>, take: &mut dyn FnMut(Value)) -> Result<(), String>;

    /// Runs `command` in a container.
    fn exec(
        &self,
        namespace: &str,
        pod: &str,
        container: &str,
        command: &[&str],
    ) -> Result<Execution, String>;

    /// The namespace of a Service that is named without one.
    fn namespace(&self) -> &str;

    /// Whether it is running, so that what it does not hold does not exist.
    fn is_live(&self) -> bool;
}

/// The kinds that are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Service,
    EndpointSlice,
    ServiceCidr,
    Node,
    Pod,
    DaemonSet,
    ConfigMap,
}

/// Which objects are wanted. Each field that is set narrows them.
#[derive(Clone, Debug)]
pub struct Query<'a> {
    kind: Kind,
    namespace: Option<&'a str>,
    name: Option<&'a str>,
    labels: Vec<(&'a str, &'a str)>,
    /// The node that a pod is on.
    node: Option<&'a str>,
    wants_only_one: bool,
}

impl Kind {
    pub(crate) fn all<'a>(self) -> Query<'a> {
        Query {
            kind: self,
            namespace: None,
            name: None,
            labels: Vec::new(),
            node: None,
            wants_only_one: false,
        }
    }

    pub(crate) fn within(self, namespace: &str) -> Query<'_> {
        Query { namespace: Some(namespace), ..self.all() }
    }
}

impl<'a> Query<'a> {
    pub(crate) fn named(self, name: &'a str) -> Self {
        Self { name: Some(name), ..self }
    }

    pub(crate) fn labelled(self, labels: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        Self { labels: labels.into_iter().collect(), ..self }
    }

    pub(crate) fn on_node(self, node: &'a str) -> Self {
        Self { node: Some(node), ..self }
    }

    pub(crate) fn list(&self, cluster: &dyn Cluster) -> Result<Vec<Value>, String> {
        self.filter(cluster, Some)
    }

    /// Keeps only what `reduce` makes of each object, since a cluster may have very many.
    pub(crate) fn filter<T>(
        &self,
        cluster: &dyn Cluster,
        mut reduce: impl FnMut(Value) -> Option<T>,
    ) -> Result<Vec<T>, String> {
        let mut kept = Vec::new();
        cluster.each(self, &mut |object| kept.extend(reduce(object)))?;
        Ok(kept)
    }

    pub(crate) fn first(self, cluster: &dyn Cluster) -> Result<Option<Value>, String> {
        Ok(Self { wants_only_one: true, ..self }.list(cluster)?.into_iter().next())
    }
}

/// The fields that the proxy reads. An API server's objects always have their shape, and [`Files`] checks its own.
pub(crate) fn typed<T: DeserializeOwned>(object: &Value) -> Option<T> {
    T::deserialize(object).ok()
}

/// An API server writes an empty list as null, which means the same as an absent field.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        Value::Object(fields) => {
            fields.retain(|key, field| !field.is_null() && key != "managedFields");
            fields.values_mut().for_each(drop_nulls);
        }
        _ => {}
    }
}
