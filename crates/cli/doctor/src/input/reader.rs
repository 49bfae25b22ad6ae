//! Reads objects, and records those that cannot be read so that the report lists them under "Not checked".

use std::fmt::Display;

use files::Place;
use k8s_openapi::Resource;
use model::{Error, Query, Source, Typed};

use crate::finding::Target;

/// The groups of objects that a check can depend on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Input {
    /// The DaemonSets and Pods that may run a node daemon.
    Daemons,
    /// Everything that runs pods.
    Workloads,
    Nodes,
    Namespaces,
    /// ConfigMaps and Secrets.
    Configs,
    /// ClusterRoles and their bindings.
    Rbac,
    /// The Service and the EndpointSlice `default/kubernetes`.
    Servers,
}

pub type Inputs = &'static [Input];

/// Objects that are invalid, or that doctor may not list.
pub struct Unread {
    pub inputs: Inputs,
    pub target: Target,
    pub reason: String,
}

pub struct Reader<'a> {
    pub source: &'a Source,
    pub unread: Vec<Unread>,
}

impl<'a> Reader<'a> {
    pub fn new(source: &'a Source) -> Self {
        Self { source, unread: Vec::new() }
    }

    pub fn skip(&mut self, inputs: Inputs, target: Target, reason: impl Display) {
        self.unread.push(Unread { inputs, target, reason: reason.to_string() });
    }

    /// Calls `take` with each object that matches. An invalid one in a file is recorded, and hides no other.
    pub fn for_each<T: Typed>(
        &mut self,
        query: &Query<T>,
        inputs: Inputs,
        mut take: impl FnMut(T, Option<&Place>),
    ) -> Result<(), Error> {
        let Some(files) = self.source.files() else {
            return self.source.for_each(query, |it| take(it, None));
        };
        for (object, parsed) in files.select(query) {
            match parsed {
                Ok(parsed) => take(parsed, Some(&object.place)),
                Err(error) => self.skip(inputs, Target::in_file(object), error),
            }
        }
        Ok(())
    }

    /// All objects of kind `K`, each read as a `T`. It is an error if files hold none, since every cluster has some.
    pub fn list<K: Resource, T: Typed>(&mut self, inputs: Inputs) -> Result<Vec<T>, Error> {
        let mut objects = Vec::new();
        self.for_each(&Query::<K>::all().read_as(), inputs, |object, _| objects.push(object))?;
        let is_absent = objects.is_empty() && self.source.files().is_some();
        if is_absent { Err(Error::NotInFiles(K::KIND.to_owned())) } else { Ok(objects) }
    }

    /// Records the invalid objects in files, for a kind that checks look up later.
    pub fn validate<T: Typed>(&mut self, query: &Query<T>, inputs: Inputs) {
        if self.source.files().is_some() {
            // Only a request to a cluster can fail as a whole.
            let _ = self.for_each(query, inputs, |_, _| {});
        }
    }
}
