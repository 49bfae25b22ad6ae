//! EndpointSlices.

use crate::ObjectMeta;

/// The label by which a slice names its Service.
pub const SERVICE_LABEL: &str = "kubernetes.io/service-name";

messages! {
    pub struct EndpointSlice {
        #[prost(message, required, tag = "1")]
        pub metadata: ObjectMeta,
        #[prost(message, repeated, tag = "2")]
        pub endpoints: Vec<Endpoint>,
        #[prost(message, repeated, tag = "3")]
        pub ports: Vec<EndpointPort>,
        #[prost(string, tag = "4")]
        pub address_type: String,
    }

    pub struct Endpoint {
        #[prost(string, repeated, tag = "1")]
        pub addresses: Vec<String>,
        #[prost(message, required, tag = "2")]
        pub conditions: EndpointConditions,
        #[prost(string, tag = "6")]
        pub node_name: String,
        #[prost(message, required, tag = "8")]
        pub hints: EndpointHints,
    }

    pub struct EndpointConditions {
        #[prost(bool, optional, tag = "1")]
        pub ready: Option<bool>,
        #[prost(bool, optional, tag = "2")]
        pub serving: Option<bool>,
        #[prost(bool, optional, tag = "3")]
        pub terminating: Option<bool>,
    }

    pub struct EndpointHints {
        #[prost(message, repeated, tag = "1")]
        pub for_zones: Vec<Hint>,
        #[prost(message, repeated, tag = "2")]
        pub for_nodes: Vec<Hint>,
    }

    /// A zone or a node that should use an endpoint.
    pub struct Hint {
        #[prost(string, tag = "1")]
        pub name: String,
    }

    pub struct EndpointPort {
        #[prost(string, tag = "1")]
        pub name: String,
        #[prost(string, tag = "2")]
        pub protocol: String,
        #[prost(int32, tag = "3")]
        pub port: i32,
    }
}
