//! The few fields of Kubernetes objects that nodegate reads, from protobuf or from YAML and JSON.
//!
//! Every other field is skipped without being copied. Names follow the Kubernetes API reference, which
//! documents them.
#![allow(missing_docs)]

/// Declares structs that can be decoded from the API server's protobuf, and deserialized from JSON or YAML.
macro_rules! messages {
    ($($(#[$meta:meta])* pub struct $name:ident $fields:tt)*) => {$(
        $(#[$meta])*
        #[derive(Clone, PartialEq, prost::Message, serde::Deserialize)]
        #[prost(prost_path = "crate::lossy")]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name $fields
    )*};
}

mod address;
mod config_map;
mod endpoint_slice;
mod lossy;
mod meta;
mod node;
mod pod;
mod service;

pub use address::*;
pub use config_map::*;
pub use endpoint_slice::*;
pub use meta::*;
pub use node::*;
pub use pod::*;
pub use service::*;

/// A kind of object that can be listed and watched.
pub trait Object: prost::Message + serde::de::DeserializeOwned + Default + Send + 'static {
    /// The path of its group and version, such as `/api/v1`.
    const API_PATH: &'static str;
    /// The resource name, such as `services`.
    const PLURAL: &'static str;
    const IS_NAMESPACED: bool;

    fn metadata(&self) -> &ObjectMeta;
}

macro_rules! objects {
    ($($kind:ty: $path:literal $plural:literal namespaced: $namespaced:literal,)*) => {$(
        impl Object for $kind {
            const API_PATH: &'static str = $path;
            const PLURAL: &'static str = $plural;
            const IS_NAMESPACED: bool = $namespaced;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }
        }
    )*};
}

objects! {
    ConfigMap: "/api/v1" "configmaps" namespaced: true,
    EndpointSlice: "/apis/discovery.k8s.io/v1" "endpointslices" namespaced: true,
    Namespace: "/api/v1" "namespaces" namespaced: false,
    Node: "/api/v1" "nodes" namespaced: false,
    Pod: "/api/v1" "pods" namespaced: true,
    Service: "/api/v1" "services" namespaced: true,
    ServiceAccount: "/api/v1" "serviceaccounts" namespaced: true,
    ServiceCidr: "/apis/networking.k8s.io/v1" "servicecidrs" namespaced: false,
}
