//! Nodes.

use crate::ObjectMeta;

messages! {
    pub struct Node {
        #[prost(message, required, tag = "1")]
        pub metadata: ObjectMeta,
        #[prost(message, required, tag = "2")]
        pub spec: NodeSpec,
        #[prost(message, required, tag = "3")]
        pub status: NodeStatus,
    }

    pub struct NodeSpec {
        #[prost(message, repeated, tag = "5")]
        pub taints: Vec<Taint>,
        #[prost(string, repeated, tag = "7")]
        #[serde(rename = "podCIDRs")]
        pub pod_cidrs: Vec<String>,
    }

    pub struct Taint {
        #[prost(string, tag = "1")]
        pub key: String,
    }

    pub struct NodeStatus {
        #[prost(message, repeated, tag = "5")]
        pub addresses: Vec<NodeAddress>,
    }

    pub struct NodeAddress {
        #[prost(string, tag = "1")]
        pub r#type: String,
        #[prost(string, tag = "2")]
        pub address: String,
    }
}
