//! The one way in which an object gets its type, whether it comes from a cluster or from a file.
//!
//! Each `k8s_openapi` type is compiled once for each deserializer that reads it, and a `PodSpec` is large. So
//! everything is read from a [`Node`], whose errors also name the field and never quote its value.

use serde::de::DeserializeOwned;
use yaml::FieldError;
use yaml::tree::Node;

/// A type that an object can be read as.
pub trait Typed: Sized {
    /// Reads the object in `tree`.
    fn from_tree(tree: &Node) -> Result<Self, FieldError>;

    /// Reads the object in `json`.
    fn from_json(json: serde_json::Value) -> Result<Self, FieldError> {
        Self::from_tree(&json.into())
    }
}

impl<T: DeserializeOwned> Typed for T {
    fn from_tree(tree: &Node) -> Result<Self, FieldError> {
        tree.deserialize()
    }
}
