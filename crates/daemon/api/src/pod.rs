//! Pods, Namespaces and ServiceAccounts.

use crate::{ObjectMeta, Time};

messages! {
    pub struct Pod {
        #[prost(message, required, tag = "1")]
        pub metadata: ObjectMeta,
        #[prost(message, required, tag = "2")]
        pub spec: PodSpec,
        #[prost(message, required, tag = "3")]
        pub status: PodStatus,
    }

    pub struct PodSpec {
        #[prost(message, repeated, tag = "1")]
        pub volumes: Vec<Volume>,
        #[prost(string, tag = "8")]
        pub service_account_name: String,
        #[prost(string, tag = "10")]
        pub node_name: String,
        #[prost(bool, tag = "11")]
        pub host_network: bool,
    }

    pub struct Volume {
        #[prost(string, tag = "1")]
        pub name: String,
    }

    pub struct PodStatus {
        #[prost(string, tag = "1")]
        pub phase: String,
        #[prost(string, tag = "6")]
        #[serde(rename = "podIP")]
        pub pod_ip: String,
        #[prost(message, repeated, tag = "12")]
        #[serde(rename = "podIPs")]
        pub pod_ips: Vec<PodIp>,
        #[prost(message, repeated, tag = "2")]
        pub conditions: Vec<PodCondition>,
        #[prost(message, repeated, tag = "8")]
        pub container_statuses: Vec<ContainerStatus>,
        #[prost(message, repeated, tag = "10")]
        pub init_container_statuses: Vec<ContainerStatus>,
    }

    pub struct PodCondition {
        #[prost(string, tag = "1")]
        pub r#type: String,
        #[prost(string, tag = "2")]
        pub status: String,
        #[prost(message, optional, tag = "4")]
        pub last_transition_time: Option<Time>,
    }

    pub struct ContainerStatus {
        #[prost(message, required, tag = "2")]
        pub state: ContainerState,
        #[prost(message, required, tag = "3")]
        pub last_state: ContainerState,
    }

    pub struct ContainerState {
        #[prost(message, required, tag = "2")]
        pub running: ContainerStateRunning,
        #[prost(message, required, tag = "3")]
        pub terminated: ContainerStateTerminated,
    }

    pub struct ContainerStateRunning {
        #[prost(message, optional, tag = "1")]
        pub started_at: Option<Time>,
    }

    pub struct ContainerStateTerminated {
        #[prost(message, optional, tag = "5")]
        pub started_at: Option<Time>,
    }

    pub struct PodIp {
        #[prost(string, tag = "1")]
        pub ip: String,
    }

    pub struct ServiceAccount {
        #[prost(message, required, tag = "1")]
        pub metadata: ObjectMeta,
    }

    pub struct Namespace {
        #[prost(message, required, tag = "1")]
        pub metadata: ObjectMeta,
    }
}
