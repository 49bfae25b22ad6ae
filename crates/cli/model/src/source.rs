//! Where objects come from.

use crate::{Api, Error, FileSet, ObjectRef, Query, Typed};

/// A live cluster, or files that hold part of one.
pub enum Source {
    /// A cluster. An object that it lacks does not exist.
    Cluster(Api),
    /// Files. An object that they lack may still exist.
    Files(FileSet),
}

impl Source {
    /// The API, if this is a live cluster.
    pub fn api(&self) -> Option<&Api> {
        if let Self::Cluster(api) = self { Some(api) } else { None }
    }

    /// The files, if this is not a live cluster.
    pub fn files(&self) -> Option<&FileSet> {
        if let Self::Files(files) = self { Some(files) } else { None }
    }

    /// Calls `take` with each object that matches. Fails at the first object in a file that is invalid.
    pub fn for_each<T: Typed>(&self, query: &Query<T>, mut take: impl FnMut(T)) -> Result<(), Error> {
        match self {
            Self::Cluster(api) => api.for_each(query, take),
            Self::Files(files) => files.select(query).try_for_each(|(_, object)| object.map(&mut take)),
        }
    }

    /// What `reduce` makes of each object that matches. Use it to keep little of a kind that may have many objects.
    pub fn filter_map<T: Typed, U>(
        &self,
        query: &Query<T>,
        mut reduce: impl FnMut(T) -> Option<U>,
    ) -> Result<Vec<U>, Error> {
        let mut kept = Vec::new();
        self.for_each(query, |object| kept.extend(reduce(object))).map(|()| kept)
    }

    /// All objects that match.
    pub fn list<T: Typed>(&self, query: &Query<T>) -> Result<Vec<T>, Error> {
        self.filter_map(query, Some)
    }

    /// The first object that matches.
    pub fn first<T: Typed>(&self, query: &Query<T>) -> Result<Option<T>, Error> {
        match self {
            Self::Cluster(api) => api.first(query),
            Self::Files(files) => files.select(query).next().map(|(_, object)| object).transpose(),
        }
    }

    /// One object. If it is absent, the error is [`Error::NotInCluster`] or [`Error::NotInFiles`].
    pub fn require<T: Typed>(&self, object: &ObjectRef) -> Result<T, Error> {
        let found = if object.name().is_empty() { None } else { self.first(&Query::new(object.clone()))? };
        found.ok_or_else(|| match self {
            Self::Cluster(_) => Error::NotInCluster(object.to_string()),
            Self::Files(_) => Error::NotInFiles(object.to_string()),
        })
    }
}

#[cfg(test)]
impl Source {
    pub(crate) fn from_yaml(yaml: &str) -> Self {
        Self::Files(FileSet::new(files::parse(yaml.as_bytes(), "input").unwrap(), None))
    }
}
